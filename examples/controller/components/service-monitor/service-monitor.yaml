apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {name: bundle-controller, namespace: bundle-system}
spec:
  selector:
    matchLabels: {app: bundle-controller}
  endpoints:
  - port: https
    scheme: https
    # The token of an account that may do nothing but read metrics. Prometheus' own is not sent to a controller.
    authorization:
      credentials: {name: bundle-controller-scraper, key: token}
    # The certificate is self-signed. If you give the replicas one with --metrics-cert-dir, name its CA here instead.
    tlsConfig: {insecureSkipVerify: true}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: bundle-controller-scraper, namespace: bundle-system}
---
apiVersion: v1
kind: Secret
type: kubernetes.io/service-account-token
metadata:
  name: bundle-controller-scraper
  namespace: bundle-system
  annotations: {kubernetes.io/service-account.name: bundle-controller-scraper}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: bundle-controller-scraper}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: bundle-controller-metrics-reader}
subjects:
- {kind: ServiceAccount, name: bundle-controller-scraper, namespace: bundle-system}
