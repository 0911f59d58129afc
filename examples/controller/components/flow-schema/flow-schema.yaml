# By default all requests of a service account are one flow. When the API server is busy, a renewal then waits
# behind the reconciles' requests, and a replica that cannot renew stops all work.
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
metadata: {name: bundle-controller-leases}
spec:
  matchingPrecedence: 1000 # before service-accounts, which has 9000
  priorityLevelConfiguration: {name: bundle-controller-leases}
  rules:
  - subjects:
    - kind: ServiceAccount
      serviceAccount: {name: bundle-controller, namespace: bundle-system}
    resourceRules:
    - {apiGroups: [coordination.k8s.io], resources: [leases], namespaces: [bundle-system], verbs: ["*"]}
---
# A level of their own. In leader-election, a large group would compete with the cluster's own components.
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: PriorityLevelConfiguration
metadata: {name: bundle-controller-leases}
spec:
  type: Limited
  limited:
    nominalConcurrencyShares: 10
    lendablePercent: 0
    limitResponse:
      type: Queue
      queuing: {queues: 1, handSize: 1, queueLengthLimit: 1000}
