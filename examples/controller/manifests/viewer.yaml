# For those who use `kubectl shard`. It allows every command but drain and undrain, which patch a Lease.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: bundle-shard-viewer
rules:
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [list]}
- {apiGroups: [""], resources: [events], verbs: [list, watch]}
- {apiGroups: [""], resources: [namespaces], verbs: [list]} # `check` tries a list where the server advertises no sharding.
- {apiGroups: [example.kubeshard.io], resources: [bundles], verbs: [get, list, watch]}
