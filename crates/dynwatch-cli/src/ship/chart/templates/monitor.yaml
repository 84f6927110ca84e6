{{- if include "dynwatch.isMonitored" . }}
{{- $data := include "dynwatch.data" . | fromJson }}
{{- $monitor := $data.monitor.serviceMonitor }}
{{- $endpoint := first $monitor.spec.endpoints }}
{{- $_ := set $monitor.metadata "labels" (merge $monitor.metadata.labels (.Values.serviceMonitor.labels | default dict)) }}
{{- with .Values.serviceMonitor.interval }}{{ $_ := set $endpoint "interval" . }}{{ end }}
{{- $host := printf "%s.%s.svc" $monitor.metadata.name .Release.Namespace }}
{{- $trusted := dict "name" (include "dynwatch.certSecret" .) "key" "ca.crt" }}
{{- $_ := set $endpoint "tlsConfig" (dict "serverName" $host "ca" (dict "secret" $trusted)) }}
{{- $objects := append $data.monitor.access $monitor }}

{{- if not .Values.metrics.certSecret }}
  {{- /* Prometheus and the replicas would not see a new one at the same moment, so an upgrade keeps it, and it lasts. */}}
  {{- $files := lookup "v1" "Secret" .Release.Namespace $trusted.name | dig "data" dict }}
  {{- if not $files }}
    {{- $days := 36500 }}
    {{- $ca := genCA "metrics CA" $days }}
    {{- $leaf := genSignedCert "metrics" nil (list $host) $days $ca }}
    {{- $files = dict "ca.crt" (b64enc $ca.Cert) "tls.crt" (b64enc $leaf.Cert) "tls.key" (b64enc $leaf.Key) }}
  {{- end }}
  {{- $objects = append $objects (set $data.monitor.certificate "data" $files) }}
{{- end }}
{{- include "dynwatch.print" $objects }}
{{- end }}
