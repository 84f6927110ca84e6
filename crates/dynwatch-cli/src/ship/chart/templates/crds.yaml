{{- /*
A CRD can belong to only one release. So Helm writes it while it is missing or this release's alone, and the step is a
plain one forwards. Otherwise the operator does, as it starts: it never goes back, and mends what a dropped version leaves.
*/}}
{{- if .Values.crds.enabled }}
{{- $data := include "dynwatch.data" . | fromJson }}
{{- range $crd := $data.crds }}
  {{- $stored := lookup $crd.apiVersion $crd.kind "" $crd.metadata.name }}
  {{- $isHelms := true }}
  {{- if $stored }}
    {{- $notes := $stored.metadata.annotations | default dict }}
    {{- $isOurs := and (eq (get $notes "meta.helm.sh/release-name") $.Release.Name) (eq (get $notes "meta.helm.sh/release-namespace") $.Release.Namespace) }}
    {{- $storedRelease := get $notes "dynwatch/release" | default "0.0.0" | semver }}
    {{- $isForwards := le ($storedRelease.Compare (semver $.Chart.AppVersion)) 0 }}
    {{- $isHelms = and $isOurs $isForwards }}
    {{- range $stored.metadata.managedFields }}
      {{- if and (ne .manager "helm") (hasKey (.fieldsV1 | default dict) "f:spec") }}{{ $isHelms = false }}{{ end }}
    {{- end }}
    {{- $versions := list }}
    {{- range $crd.spec.versions }}{{ $versions = append $versions .name }}{{ end }}
    {{- range $stored.spec.versions }}
      {{- if not (has .name $versions) }}{{ $isHelms = false }}{{ end }}
    {{- end }}

    {{- /* Helm deletes what an upgrade leaves out, unless the stored object says otherwise. */}}
    {{- if and $.Release.IsUpgrade (not $isHelms) (ne (get $notes "helm.sh/resource-policy") "keep") }}
      {{- fail (printf "this upgrade could delete a CRD and its objects; first run: kubectl annotate --overwrite crd %s helm.sh/resource-policy=keep" $crd.metadata.name) }}
    {{- end }}
    {{- range $stored.status.storedVersions }}
      {{- if and $isForwards (not (has . $versions)) }}
        {{- fail (printf "objects of %s may still be stored as %s, which this release lacks; first run a release that has that version and stores a later one, until status.storedVersions no longer names it" $crd.metadata.name .) }}
      {{- end }}
    {{- end }}
    {{- $converter := dig "spec" "conversion" "webhook" "clientConfig" "service" dict $stored }}
    {{- if and $converter (ne $converter.namespace $.Release.Namespace) (lookup "v1" "Service" $converter.namespace $converter.name) }}
      {{- fail (printf "the install in the namespace %s converts the versions of %s, and only one can; set crds.enabled=false to rely on it" $converter.namespace $crd.metadata.name) }}
    {{- end }}
  {{- end }}
  {{- if $isHelms }}{{ include "dynwatch.print" (list $crd) }}{{ end }}
{{- end }}
{{- end }}
