# Ordinary manifests, each with something that the server stores in another form.
apiVersion: apps/v1
kind: Deployment
metadata: {name: web, creationTimestamp: null, annotations: {}}
spec:
  paused: false
  minReadySeconds: 0
  selector: {matchLabels: {app: web}}
  template:
    metadata: {creationTimestamp: null, labels: {app: web}, annotations: {}}
    spec:
      nodeSelector: {}
      imagePullSecrets: []
      tolerations: [{key: spot, operator: Equal, value: "", effect: NoSchedule}]
      securityContext: {}
      containers:
        - name: web
          image: web:1
          args: []
          env:
            - {name: POD, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: CORES, valueFrom: {resourceFieldRef: {resource: limits.cpu}}}
            - {name: PROXY, value: ""}
          ports: [{containerPort: 8080}]
          resources: {limits: {cpu: 1, memory: 1024Mi}, requests: {cpu: 0.25, memory: 0.5Gi}}
          readinessProbe: {httpGet: {port: 8080}, initialDelaySeconds: 0}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {add: [], drop: [ALL]}}
          volumeMounts: [{name: scratch, mountPath: /tmp, readOnly: false}]
      volumes: [{name: scratch, emptyDir: {medium: "", sizeLimit: 2048Mi}}]
status: {}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: agent}
spec:
  selector: {matchLabels: {app: agent}}
  template:
    metadata: {labels: {app: agent}}
    spec:
      hostNetwork: true
      hostPID: false
      containers:
        - {name: agent, image: "agent:1", env: [], resources: {}, stdin: false, tty: false}
      volumes:
        - {name: labels, downwardAPI: {items: [{path: labels, fieldRef: {fieldPath: metadata.labels}}]}}
        - {name: token, projected: {sources: [{serviceAccountToken: {path: token}}]}}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: store}
spec:
  serviceName: store
  selector: {matchLabels: {app: store}}
  template:
    metadata: {labels: {app: store}}
    spec: {containers: [{name: store, image: "store:1"}]}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1024Gi}}}
---
apiVersion: batch/v1
kind: CronJob
metadata: {name: report}
spec:
  schedule: "0 3 * * *"
  suspend: false
  jobTemplate:
    metadata: {creationTimestamp: null}
    spec:
      template:
        spec:
          restartPolicy: Never
          containers: [{name: report, image: "report:1", resources: {requests: {cpu: 2000m}}}]
---
apiVersion: v1
kind: Service
metadata: {name: web}
spec: {externalIPs: [], publishNotReadyAddresses: false, ports: [{port: 80}]}
status: {loadBalancer: {}}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: empty}
data: {}
---
apiVersion: v1
kind: ResourceQuota
metadata: {name: quota}
spec: {hard: {requests.cpu: 4000m, requests.memory: 8192Mi, pods: 1000}}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: web}
spec: {podSelector: {}, policyTypes: [Ingress, Egress], ingress: [{ports: [{port: 8080}]}], egress: []}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: nothing}
rules: []
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: nothing}
roleRef: {kind: Role, name: nothing}
subjects: [{kind: Group, name: readers}, {kind: ServiceAccount, name: web, apiGroup: ""}]
