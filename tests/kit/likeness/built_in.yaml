# The built-in kinds that the server in memory models. Each is the least valid object, with the fields of `Sample`.
apiVersion: v1
kind: ConfigMap
parts:
  - data: {a: "1"}
  - data: {a: "2", b: "2"}
  - binaryData: {c: YQ==}
  - unheardOf: 1
---
apiVersion: v1
kind: Secret
parts:
  - data: {a: YQ==}
  - data: {a: Yg==, b: Yg==}
  - stringData: {c: plain}
  - stringData: {a: other}
---
apiVersion: v1
kind: Service
spec:
  ports: [{name: http, port: 80}]
parts:
  - spec: {ports: [{name: dns, port: 53, protocol: UDP}]}
  - spec: {ports: [{name: dns-tcp, port: 53}]}
  - spec: {ports: [{name: http, appProtocol: http}]}
  - spec: {selector: {app: a}}
  - spec: {selector: {tier: b}}
statuses:
  - conditions: [{type: One, status: "True", reason: R, message: m, lastTransitionTime: "2026-01-01T00:00:00Z"}]
  - conditions: [{type: Two, status: "False", reason: R, message: m, lastTransitionTime: "2026-01-01T00:00:00Z"}]
---
apiVersion: v1
kind: ServiceAccount
parts:
  - secrets: [{name: a}]
  - secrets: [{name: b}]
  - imagePullSecrets: [{name: c}]
  - automountServiceAccountToken: false
---
apiVersion: v1
kind: Pod
spec:
  containers: [{name: a, image: "one:1"}]
parts:
  - spec: {containers: [{name: a, image: "one:2"}]}
statuses:
  - message: starting
  - conditions: [{type: Ready, status: "True"}]
  - conditions: [{type: Initialized, status: "True"}]
---
apiVersion: v1
kind: PersistentVolumeClaim
lingers: true
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 1Gi}}
statuses:
  - capacity: {storage: 1Gi}
  - accessModes: [ReadWriteOnce]
---
apiVersion: v1
kind: Namespace
lingers: true
---
apiVersion: apps/v1
kind: Deployment
spec:
  selector: {matchLabels: {app: a}}
  template:
    metadata: {labels: {app: a}}
    spec:
      containers: [{name: a, image: "one:1"}]
parts:
  - spec: {replicas: 2}
  - spec: {replicas: 3, minReadySeconds: 5}
  - spec: {template: {metadata: {annotations: {digest: "1"}}}}
  - spec: {template: {spec: {containers: [{name: a, image: "one:2", args: [x]}]}}}
  - spec: {template: {spec: {containers: [{name: a, env: [{name: A, value: "1"}, {name: B, value: "1"}]}]}}}
  - spec: {template: {spec: {containers: [{name: a, env: [{name: C, value: "2"}, {name: B, value: "2"}]}]}}}
  - spec: {template: {spec: {containers: [{name: a, ports: [{containerPort: 80}], resources: {limits: {cpu: "1"}}}]}}}
  - spec: {template: {spec: {containers: [{name: b, image: "two:1"}]}}}
  - spec: {template: {spec: {volumes: [{name: v, emptyDir: {}}], nodeSelector: {zone: a}}}}
  - spec: {template: {spec: {tolerations: [{key: k, operator: Exists}], nodeSelector: {disk: b}}}}
  - spec: {template: {spec: {tolerations: [], hostAliases: []}}}
statuses:
  - {observedGeneration: 1, replicas: 2}
  - conditions: [{type: Available, status: "True"}]
  - conditions: [{type: Progressing, status: "True"}]
---
apiVersion: apps/v1
kind: StatefulSet
spec:
  selector: {matchLabels: {app: a}}
  template:
    metadata: {labels: {app: a}}
    spec:
      containers: [{name: a, image: "one:1"}]
parts:
  - spec: {replicas: 2}
  - spec: {template: {spec: {containers: [{name: b, image: "two:1"}]}}}
  - spec: {template: {spec: {containers: [{name: a, env: [{name: A, value: "1"}]}]}}}
statuses:
  - {observedGeneration: 1, replicas: 2}
  - {currentRevision: a, replicas: 1}
---
apiVersion: apps/v1
kind: DaemonSet
# A real server would fill these in, as it would the labels of a Job.
metadata: {annotations: {kept: "1"}}
spec:
  selector: {matchLabels: {app: a}}
  template:
    metadata: {labels: {app: a}}
    spec:
      containers: [{name: a, image: "one:1"}]
parts:
  - spec: {minReadySeconds: 5}
  - spec: {template: {spec: {containers: [{name: b, image: "two:1"}]}}}
statuses:
  - {numberReady: 1}
  - {observedGeneration: 1}
---
apiVersion: apps/v1
kind: ReplicaSet
spec:
  selector: {matchLabels: {app: a}}
  template:
    metadata: {labels: {app: a}}
    spec:
      containers: [{name: a, image: "one:1"}]
parts:
  - spec: {replicas: 2}
  - spec: {template: {spec: {containers: [{name: b, image: "two:1"}]}}}
statuses:
  - {observedGeneration: 1, replicas: 2}
---
apiVersion: batch/v1
kind: Job
metadata: {labels: {kept: "1"}}
spec:
  template:
    spec:
      restartPolicy: Never
      containers: [{name: a, image: "one:1"}]
parts:
  - spec: {activeDeadlineSeconds: 60}
  - spec: {activeDeadlineSeconds: 90, ttlSecondsAfterFinished: 5}
statuses:
  - {active: 1}
  - {active: 2, ready: 1}
---
apiVersion: batch/v1
kind: CronJob
spec:
  schedule: "0 * * * *"
  jobTemplate:
    spec:
      template:
        spec:
          restartPolicy: Never
          containers: [{name: a, image: "one:1"}]
parts:
  - spec: {schedule: "1 * * * *"}
  - spec: {jobTemplate: {spec: {template: {spec: {containers: [{name: b, image: "two:1"}]}}}}}
statuses:
  - lastScheduleTime: "2026-01-01T00:00:00Z"
---
apiVersion: networking.k8s.io/v1
kind: Ingress
spec:
  rules: [{host: a.test}]
parts:
  - spec: {rules: [{host: b.test}]}
  - spec: {tls: [{hosts: [a.test], secretName: a}]}
  - spec: {ingressClassName: one}
statuses:
  - loadBalancer: {ingress: [{hostname: lb.test}]}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
spec:
  policyTypes: [Ingress]
parts:
  - spec: {podSelector: {matchLabels: {app: a}}}
  - spec: {podSelector: {matchLabels: {tier: b}}}
  - spec: {ingress: [{ports: [{port: 80, protocol: TCP}]}]}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
spec:
  minAvailable: 1
parts:
  - spec: {minAvailable: 50%}
  - spec: {selector: {matchLabels: {app: a}}}
statuses:
  - {currentHealthy: 1}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
spec:
  maxReplicas: 3
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: a}
parts:
  - spec: {maxReplicas: 5}
  - spec: {scaleTargetRef: {name: b}}
statuses:
  - {currentReplicas: 1, desiredReplicas: 2}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
parts:
  - rules: [{apiGroups: [""], resources: [pods], verbs: [get]}]
  - rules: [{apiGroups: [apps], resources: [deployments], verbs: [list]}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
parts:
  - rules: [{apiGroups: [""], resources: [pods], verbs: [get]}]
  - rules: [{apiGroups: [apps], resources: [deployments], verbs: [list]}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: none}
parts:
  - subjects: [{kind: ServiceAccount, namespace: none, name: a}]
  - subjects: [{kind: ServiceAccount, namespace: none, name: b}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: none}
parts:
  - subjects: [{kind: ServiceAccount, namespace: none, name: a}]
  - subjects: [{kind: ServiceAccount, namespace: none, name: b}]
---
apiVersion: coordination.k8s.io/v1
kind: Lease
parts:
  - spec: {holderIdentity: a}
  - spec: {holderIdentity: b, leaseDurationSeconds: 15}
---
apiVersion: events.k8s.io/v1
kind: Event
eventTime: "2026-01-01T00:00:00.000000Z"
type: Normal
reason: Tested
action: Tested
reportingController: a.test/a
reportingInstance: a
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
lingers: true
spec:
  names: {kind: Gizmo, plural: gizmos}
  scope: Namespaced
  versions:
    - {name: v1, served: true, storage: true, schema: {openAPIV3Schema: {type: object}}}
parts:
  - spec: {versions: [{name: v2, served: true, storage: false, schema: {openAPIV3Schema: {type: object}}}]}
  - spec: {versions: [{name: v1, subresources: {status: {}}}]}
  - spec: {versions: [{name: v3, served: true, storage: true, schema: {openAPIV3Schema: {type: object}}}]}
