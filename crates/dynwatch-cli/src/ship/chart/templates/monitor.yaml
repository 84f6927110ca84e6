{{- if and .Values.serviceMonitor.enabled (.Capabilities.APIVersions.Has "monitoring.coreos.com/v1/ServiceMonitor") }}
{{- $data := include "dynwatch.data" . | fromJson }}
{{- $monitor := $data.monitor.serviceMonitor }}
{{- $endpoint := first $monitor.spec.endpoints }}
{{- $_ := set $monitor.metadata "labels" (merge $monitor.metadata.labels (.Values.serviceMonitor.labels | default dict)) }}
{{- with .Values.serviceMonitor.interval }}{{ $_ := set $endpoint "interval" . }}{{ end }}
{{- with .Values.metrics.certSecret }}
  {{- $name := printf "%s.%s.svc" $monitor.metadata.name $.Release.Namespace }}
  {{- $_ := set $endpoint "tlsConfig" (dict "serverName" $name "ca" (dict "secret" (dict "name" . "key" "ca.crt"))) }}
{{- end }}
{{- include "dynwatch.print" (append $data.monitor.access $monitor) }}
{{- end }}
