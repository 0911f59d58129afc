# Keeps the replicas' Lease renewals out of the queue in which their reconciles wait.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
- flow-schema.yaml
