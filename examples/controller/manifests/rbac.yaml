apiVersion: v1
kind: ServiceAccount
metadata: {name: bundle-controller, namespace: bundle-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: bundle-controller
rules:
- {apiGroups: [example.kubeshard.io], resources: [bundles], verbs: [list, watch]}
- {apiGroups: [example.kubeshard.io], resources: [bundles/status], verbs: [patch]}
- {apiGroups: [""], resources: [configmaps], verbs: [list, watch, create, patch, delete]}
# These two let it check who asks for its metrics.
- {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
- {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: bundle-controller
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: bundle-controller}
subjects:
- {kind: ServiceAccount, name: bundle-controller, namespace: bundle-system}
---
# This is all that sharding adds.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: bundle-controller-leases, namespace: bundle-system}
rules:
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, watch, create, update, delete]}
- {apiGroups: [""], resources: [events], verbs: [create]} # optional
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: bundle-controller-leases, namespace: bundle-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: bundle-controller-leases}
subjects:
- {kind: ServiceAccount, name: bundle-controller, namespace: bundle-system}
