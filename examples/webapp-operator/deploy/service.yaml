# API servers reach the webhook through this.
apiVersion: v1
kind: Service
metadata:
  name: webapp-operator
  namespace: webapp-operator
spec:
  selector:
    app.kubernetes.io/name: webapp-operator
  ports:
    - {name: webhook, port: 443, targetPort: webhook}
