apiVersion: v1
kind: ServiceAccount
metadata: {name: site-controller, namespace: site-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: site-controller}
rules:
- {apiGroups: [sites.example.kubeshard.io], resources: [sites, authorities], verbs: [list, watch]}
- {apiGroups: [sites.example.kubeshard.io], resources: [sites/status, authorities/status], verbs: [patch]}
- {apiGroups: [""], resources: [secrets], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: site-controller}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: site-controller}
subjects:
- {kind: ServiceAccount, name: site-controller, namespace: site-system}
---
# This is all that sharding adds.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: site-controller-leases, namespace: site-system}
rules:
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, watch, create, update, delete]}
- {apiGroups: [""], resources: [events], verbs: [create]} # optional
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: site-controller-leases, namespace: site-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: site-controller-leases}
subjects:
- {kind: ServiceAccount, name: site-controller, namespace: site-system}
