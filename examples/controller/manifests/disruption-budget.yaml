# One at a time, so that the others never have to take more than one share.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: bundle-controller, namespace: bundle-system}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow # A replica that cannot work has given its share up.
  selector:
    matchLabels: {app: bundle-controller}
