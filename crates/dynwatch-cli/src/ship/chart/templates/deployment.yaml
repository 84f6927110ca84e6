{{- $data := include "dynwatch.data" . | fromJson }}
{{- $template := $data.deployment.spec.template }}
{{- $pod := $template.spec }}
{{- $container := first $pod.containers }}

{{- $_ := set $data.deployment.spec "replicas" .Values.replicaCount }}
{{- $_ := set $template.metadata "labels" (merge $template.metadata.labels (.Values.podLabels | default dict)) }}
{{- with .Values.podAnnotations }}{{ $_ := set $template.metadata "annotations" . }}{{ end }}
{{- range $field := list "imagePullSecrets" "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" "priorityClassName" }}
  {{- with get $.Values $field }}{{ $_ := set $pod $field . }}{{ end }}
{{- end }}

{{- $image := .Values.image.repository }}
{{- with .Values.image.tag }}{{ $image = printf "%s:%s" $image . }}{{ end }}
{{- with .Values.image.digest }}{{ $image = printf "%s@%s" $image . }}{{ end }}
{{- $_ := set $container "image" $image }}
{{- with .Values.image.pullPolicy }}{{ $_ := set $container "imagePullPolicy" . }}{{ end }}
{{- $_ := set $container "resources" (.Values.resources | default dict) }}

{{- $watched := dict "name" "WATCH_NAMESPACE" "value" (join "," .Values.watchNamespaces) }}
{{- $_ := set $container "env" (prepend (.Values.extraEnv | default list) $watched) }}
{{- with .Values.extraEnvFrom }}{{ $_ := set $container "envFrom" . }}{{ end }}

{{- $args := $container.args }}
{{- $volumes := .Values.extraVolumes | default list }}
{{- $mounts := .Values.extraVolumeMounts | default list }}
{{- if and .Values.crds.enabled $data.crds }}{{ $args = append $args "--install-crd" }}{{ end }}
{{- with include "dynwatch.certSecret" . }}
  {{- $args = append $args "--metrics-cert-dir=/var/run/secrets/metrics" }}
  {{- $volumes = append $volumes (dict "name" "metrics-cert" "secret" (dict "secretName" .)) }}
  {{- $mounts = append $mounts (dict "name" "metrics-cert" "mountPath" "/var/run/secrets/metrics" "readOnly" true) }}
{{- end }}
{{- $_ := set $container "args" (concat $args (.Values.extraArgs | default list)) }}
{{- with $volumes }}{{ $_ := set $pod "volumes" . }}{{ end }}
{{- with $mounts }}{{ $_ := set $container "volumeMounts" . }}{{ end }}

{{- include "dynwatch.print" (list $data.deployment) }}
