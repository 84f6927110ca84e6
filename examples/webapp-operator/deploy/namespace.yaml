apiVersion: v1
kind: Namespace
metadata:
  name: webapp-operator
  labels:
    pod-security.kubernetes.io/enforce: restricted
