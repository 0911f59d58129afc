# Scrape each pod behind this Service. An unready one has the most to tell, so it is listed too.
apiVersion: v1
kind: Service
metadata:
  name: bundle-controller-metrics
  namespace: bundle-system
  labels: {app: bundle-controller}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: bundle-controller}
  ports:
  - {name: https, port: 8443, targetPort: metrics}
---
# Bind this to the service account of your Prometheus.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: bundle-controller-metrics-reader
rules:
- {nonResourceURLs: [/metrics], verbs: [get]}
