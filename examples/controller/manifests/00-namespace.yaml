# The name of this file makes kubectl apply it first.
apiVersion: v1
kind: Namespace
metadata:
  name: bundle-system
  labels:
    pod-security.kubernetes.io/enforce: restricted
