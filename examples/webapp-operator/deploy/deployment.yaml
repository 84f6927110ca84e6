apiVersion: apps/v1
kind: Deployment
metadata:
  name: webapp-operator
  namespace: webapp-operator
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: webapp-operator
  template:
    metadata:
      labels:
        app.kubernetes.io/name: webapp-operator
    spec:
      serviceAccountName: webapp-operator
      # Longer than preStop, the manager's 30 s of grace and the webhook's 10 s, so that there is time to release the Lease.
      terminationGracePeriodSeconds: 60
      containers:
        - name: operator
          # Replace this with the image that you built and pushed.
          image: example.com/webapp-operator:0.2.0
          args: [run, --leader-elect, --listen, "0.0.0.0:8080", --webhook, "0.0.0.0:9443", --webhook-service, webapp-operator]
          ports:
            - {name: http, containerPort: 8080}
            - {name: webhook, containerPort: 9443}
          lifecycle:
            # The Service sends requests for a moment after a Pod is told to stop.
            preStop:
              exec: {command: [sleep, "5"]}
          livenessProbe:
            httpGet: {path: /healthz, port: http}
          readinessProbe:
            httpGet: {path: /readyz, port: http}
          resources:
            requests: {cpu: 10m, memory: 32Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            runAsNonRoot: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
