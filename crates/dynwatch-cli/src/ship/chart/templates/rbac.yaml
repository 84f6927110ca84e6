{{- $data := include "dynwatch.data" . | fromJson }}
{{- with .Values.serviceAccount.annotations }}{{ $_ := set $data.serviceAccount.metadata "annotations" . }}{{ end }}
{{- include "dynwatch.print" (list $data.serviceAccount) }}

{{- if .Values.watchNamespaces }}
  {{- include "dynwatch.print" $data.roles.someNamespaces }}
  {{- range uniq .Values.watchNamespaces }}
    {{- include "dynwatch.print" (toJson $data.roles.eachNamespace | replace "dynwatch-watched-namespace" . | fromJsonArray) }}
  {{- end }}
{{- else }}
  {{- include "dynwatch.print" $data.roles.allNamespaces }}
{{- end }}

{{- if .Values.crds.enabled }}{{ include "dynwatch.print" $data.roles.crds }}{{ end }}
