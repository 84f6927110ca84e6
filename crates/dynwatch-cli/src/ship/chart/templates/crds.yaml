{{- /*
The operator writes its CRDs as it starts, and never goes back. Were they in the release, a rollback would restore an older
one, whose schema drops the newer fields from objects. So this only refuses an install that could not start, or would do harm.
*/}}
{{- $data := include "dynwatch.data" . | fromJson }}
{{- /* An earlier chart may have held one. Helm deletes what an upgrade leaves out, unless the stored object says otherwise. */}}
{{- if .Release.IsUpgrade }}
{{- range $crd := $data.crds }}
  {{- $notes := lookup "apiextensions.k8s.io/v1" "CustomResourceDefinition" "" $crd.name | dig "metadata" "annotations" dict }}
  {{- $isOurs := and (eq (get $notes "meta.helm.sh/release-name") $.Release.Name) (eq (get $notes "meta.helm.sh/release-namespace") $.Release.Namespace) }}
  {{- if and $isOurs (ne (get $notes "helm.sh/resource-policy") "keep") }}
    {{- fail (printf "this upgrade would delete a CRD and its objects; first run: kubectl annotate --overwrite crd %s helm.sh/resource-policy=keep" $crd.name) }}
  {{- end }}
{{- end }}
{{- end }}

{{- if .Values.crds.enabled }}
{{- range $crd := $data.crds }}
  {{- with $stored := lookup "apiextensions.k8s.io/v1" "CustomResourceDefinition" "" $crd.name }}
    {{- $storedRelease := dig "metadata" "annotations" "dynwatch/release" "" $stored | default "0.0.0" | semver }}
    {{- $isForwards := le ($storedRelease.Compare (semver $.Chart.AppVersion)) 0 }}
    {{- range $stored.status.storedVersions }}
      {{- if and $isForwards (not (has . $crd.versions)) }}
        {{- fail (printf "objects of %s may still be stored as %s, which this release lacks; first run a release that has that version and stores a later one, until status.storedVersions no longer names it" $crd.name .) }}
      {{- end }}
    {{- end }}
    {{- $converter := dig "spec" "conversion" "webhook" "clientConfig" "service" dict $stored }}
    {{- if and $converter (ne $converter.namespace $.Release.Namespace) (lookup "v1" "Service" $converter.namespace $converter.name) }}
      {{- fail (printf "the install in the namespace %s converts the versions of %s, and only one can; set crds.enabled=false to rely on it" $converter.namespace $crd.name) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- end }}
