image:
  repository: "REPOSITORY"
  tag: "TAG"
  # If it is set, it decides and the tag does not.
  digest: "DIGEST"
  pullPolicy: ""
# As in [{name: my-registry}].
imagePullSecrets: []

# One replica leads. The others answer webhooks, and stand by.
replicaCount: 2
resources: "RESOURCES"

# Empty means all. Each must exist, and no two installs should watch the same one.
watchNamespaces: []

crds:
  # The operator installs and upgrades its CRDs as it starts. A rollback and an uninstall keep them.
  enabled: true

nodeSelector: {}
tolerations: []
# Empty means that replicas prefer different nodes.
affinity: {}
topologySpreadConstraints: []
priorityClassName: ""

podLabels: {}
podAnnotations: {}
serviceAccount:
  annotations: {}

# Further flags of `run`, as in ["--log-format=json"].
extraArgs: []
# As in [{name: RUST_LOG, value: debug}].
extraEnv: []
extraEnvFrom: []
extraVolumes: []
extraVolumeMounts: []

metrics:
  # A Secret with tls.crt, tls.key and ca.crt, for the name SERVICE.NAMESPACE.svc. If it is empty, the chart
  # makes one for the ServiceMonitor. Name your own under a tool that only renders the chart, such as Argo CD.
  certSecret: ""

serviceMonitor:
  # It is made only where that kind is served.
  enabled: true
  labels: {}
  interval: ""
