apiVersion: v1
kind: Namespace
metadata:
  labels:
    pod-security.kubernetes.io/enforce: restricted
  name: webapp-operator
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: webapp-operator
  namespace: webapp-operator
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: webapp-operator.webapp-operator
rules:
- apiGroups:
  - ""
  resources:
  - pods
  verbs:
  - list
  - watch
- apiGroups:
  - ""
  resources:
  - secrets
  verbs:
  - get
  - list
  - watch
- apiGroups:
  - ""
  resources:
  - services
  verbs:
  - create
  - delete
  - get
  - list
  - patch
  - watch
- apiGroups:
  - admissionregistration.k8s.io
  resourceNames:
  - webapp-operator.webapp-operator
  resources:
  - mutatingwebhookconfigurations
  verbs:
  - delete
  - get
- apiGroups:
  - admissionregistration.k8s.io
  resourceNames:
  - webapp-operator.webapp-operator
  resources:
  - validatingwebhookconfigurations
  verbs:
  - list
  - watch
- apiGroups:
  - apiextensions.k8s.io
  resources:
  - customresourcedefinitions
  verbs:
  - list
  - watch
- apiGroups:
  - apiextensions.k8s.io
  resourceNames:
  - webapps.demo.example.com
  resources:
  - customresourcedefinitions
  verbs:
  - create
  - get
  - patch
  - update
- apiGroups:
  - apiextensions.k8s.io
  resourceNames:
  - webapps.demo.example.com
  resources:
  - customresourcedefinitions/status
  verbs:
  - patch
- apiGroups:
  - apps
  resources:
  - deployments
  verbs:
  - create
  - delete
  - get
  - list
  - patch
  - watch
- apiGroups:
  - apps
  resources:
  - replicasets
  verbs:
  - list
  - watch
- apiGroups:
  - cert-manager.io
  resources:
  - certificates
  verbs:
  - create
  - delete
  - get
  - list
  - patch
  - watch
- apiGroups:
  - demo.example.com
  resources:
  - webapps
  verbs:
  - get
  - list
  - patch
  - watch
- apiGroups:
  - demo.example.com
  resources:
  - webapps/finalizers
  verbs:
  - update
- apiGroups:
  - demo.example.com
  resources:
  - webapps/status
  verbs:
  - patch
- apiGroups:
  - events.k8s.io
  resources:
  - events
  verbs:
  - create
  - patch
- apiGroups:
  - networking.k8s.io
  resources:
  - ingresses
  verbs:
  - create
  - delete
  - get
  - list
  - patch
  - watch
- apiGroups:
  - route.openshift.io
  resources:
  - routes
  verbs:
  - create
  - delete
  - get
  - list
  - patch
  - watch
- apiGroups:
  - route.openshift.io
  resources:
  - routes/custom-host
  verbs:
  - create
  - update
- apiGroups:
  - authentication.k8s.io
  resources:
  - tokenreviews
  verbs:
  - create
- apiGroups:
  - authorization.k8s.io
  resources:
  - subjectaccessreviews
  verbs:
  - create
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: webapp-operator.webapp-operator
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: webapp-operator.webapp-operator
subjects:
- kind: ServiceAccount
  name: webapp-operator
  namespace: webapp-operator
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: webapp-operator
  namespace: webapp-operator
rules:
- apiGroups:
  - ""
  resourceNames:
  - webapp-operator-webhook-ca
  resources:
  - secrets
  verbs:
  - create
  - get
  - list
  - patch
  - watch
- apiGroups:
  - coordination.k8s.io
  resources:
  - leases
  verbs:
  - create
- apiGroups:
  - coordination.k8s.io
  resourceNames:
  - webapp-operator
  resources:
  - leases
  verbs:
  - get
  - list
  - update
  - watch
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: webapp-operator
  namespace: webapp-operator
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: webapp-operator
subjects:
- kind: ServiceAccount
  name: webapp-operator
  namespace: webapp-operator
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: webapp-operator-webhooks.webapp-operator
rules:
- apiGroups:
  - ""
  resourceNames:
  - webapp-operator
  resources:
  - namespaces
  verbs:
  - get
- apiGroups:
  - admissionregistration.k8s.io
  resourceNames:
  - webapp-operator.webapp-operator
  resources:
  - validatingwebhookconfigurations
  verbs:
  - delete
  - get
  - patch
- apiGroups:
  - rbac.authorization.k8s.io
  resourceNames:
  - webapp-operator-webhooks.webapp-operator
  resources:
  - clusterroles
  verbs:
  - delete
  - get
  - patch
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: webapp-operator-webhooks.webapp-operator
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: webapp-operator-webhooks.webapp-operator
subjects:
- kind: ServiceAccount
  name: webapp-operator
  namespace: webapp-operator
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  labels:
    app.kubernetes.io/name: webapp-operator
  name: webapp-operator-metrics.webapp-operator
rules:
- nonResourceURLs:
  - /metrics
  verbs:
  - get
---
apiVersion: v1
kind: Service
metadata:
  labels:
    app.kubernetes.io/name: webapp-operator
  name: webapp-operator
  namespace: webapp-operator
spec:
  ports:
  - name: metrics
    port: 8443
    protocol: TCP
    targetPort: metrics
  - name: webhook
    port: 9443
    protocol: TCP
    targetPort: webhook
  selector:
    app.kubernetes.io/name: webapp-operator
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  labels:
    app.kubernetes.io/name: webapp-operator
  name: webapp-operator
  namespace: webapp-operator
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: webapp-operator
  unhealthyPodEvictionPolicy: AlwaysAllow
---
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata:
  labels:
    app.kubernetes.io/name: webapp-operator
  name: webapp-operator
  namespace: webapp-operator
---
apiVersion: v1
kind: Secret
metadata:
  labels:
    app.kubernetes.io/name: webapp-operator
  name: webapp-operator-webhook-ca
  namespace: webapp-operator
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  labels:
    app.kubernetes.io/name: webapp-operator
  name: webapp-operator.webapp-operator
---
apiVersion: apps/v1
kind: Deployment
metadata:
  labels:
    app.kubernetes.io/name: webapp-operator
  name: webapp-operator
  namespace: webapp-operator
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: webapp-operator
  strategy:
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
    type: RollingUpdate
  template:
    metadata:
      labels:
        app.kubernetes.io/name: webapp-operator
        app.kubernetes.io/version: "0.3.0"
    spec:
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
          - podAffinityTerm:
              labelSelector:
                matchLabels:
                  app.kubernetes.io/name: webapp-operator
              topologyKey: kubernetes.io/hostname
            weight: 100
      containers:
      - args:
        - run
        - --leader-elect
        - --listen=:8080
        - --metrics-listen=:8443
        - --webhook=:9443
        - --webhook-service=webapp-operator:9443
        - --shutdown-delay=5
        - --install-crd
        env:
        - name: WATCH_NAMESPACE
          value: ""
        image: example.com/webapp-operator:0.3.0
        livenessProbe:
          httpGet:
            path: /healthz
            port: http
          timeoutSeconds: 5
        name: operator
        ports:
        - containerPort: 8080
          name: http
          protocol: TCP
        - containerPort: 8443
          name: metrics
          protocol: TCP
        - containerPort: 9443
          name: webhook
          protocol: TCP
        readinessProbe:
          httpGet:
            path: /readyz
            port: http
          timeoutSeconds: 5
        resources:
          requests:
            cpu: 10m
            memory: 64Mi
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
          readOnlyRootFilesystem: true
        terminationMessagePolicy: FallbackToLogsOnError
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      serviceAccountName: webapp-operator
      terminationGracePeriodSeconds: 60
