{{- include "dynwatch.print" (include "dynwatch.data" . | fromJson).others }}
