{{- /* What the operator's code declares, as JSON, for the namespace of this release. */}}
{{- define "dynwatch.data" }}
{{- .Files.Get "operator.json" | replace "dynwatch-release-namespace" .Release.Namespace }}
{{- end }}

{{- /* Prints a list of objects. JSON can escape a phrase that Helm would cut out, and a line break that toYaml would lose. */}}
{{- define "dynwatch.print" }}
{{- range . }}
---
{{ if regexMatch `<no value>|[\x7f-\x9f]` (toRawJson .) }}{{ toJson . | replace "\u0085" `\u0085` }}{{ else }}{{ toYaml . }}{{ end }}
{{- end }}
{{- end }}
