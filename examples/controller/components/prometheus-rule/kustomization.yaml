# Gives the Prometheus Operator the alerts.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
- prometheus-rule.yaml
