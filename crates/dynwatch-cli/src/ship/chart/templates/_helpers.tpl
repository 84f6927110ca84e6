{{- /* What the operator's code declares, as JSON, for the namespace of this release. */}}
{{- define "dynwatch.data" }}
{{- .Files.Get "operator.json" | replace "dynwatch-release-namespace" .Release.Namespace }}
{{- end }}

{{- /* Empty unless the release has a ServiceMonitor. */}}
{{- define "dynwatch.isMonitored" }}
{{- if and .Values.serviceMonitor.enabled (.Capabilities.APIVersions.Has "monitoring.coreos.com/v1/ServiceMonitor") }}yes{{ end }}
{{- end }}

{{- /* The name of the Secret with the metrics' certificate. Empty if each replica is to sign its own. */}}
{{- define "dynwatch.certSecret" }}
{{- if .Values.metrics.certSecret }}{{ .Values.metrics.certSecret }}
{{- else if include "dynwatch.isMonitored" . }}{{ (include "dynwatch.data" . | fromJson).monitor.certificate.metadata.name }}
{{- end }}
{{- end }}

{{- /* Prints a list of objects. JSON can escape a phrase that Helm would cut out, and a line break that toYaml would lose. */}}
{{- define "dynwatch.print" }}
{{- range . }}
---
{{ if regexMatch `<no value>|[\x7f-\x9f]` (toRawJson .) }}{{ toJson . | replace "\u0085" `\u0085` }}{{ else }}{{ toYaml . }}{{ end }}
{{- end }}
{{- end }}
