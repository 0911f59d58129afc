# A replica's CPU and memory follow its share, so this needs nothing but metrics-server.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {name: bundle-controller, namespace: bundle-system}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: bundle-controller}
  minReplicas: 2
  maxReplicas: 10
  metrics:
  - type: Resource
    resource:
      name: cpu
      target: {type: Utilization, averageUtilization: 70}
  # A replica that has no room for more uses over 65% of its limit, which is 256Mi. Keep this at 55% of the limit.
  - type: Resource
    resource:
      name: memory
      target: {type: AverageValue, averageValue: 140Mi}
  # A replica that gains ranges lists and reconciles all their objects. The windows outlast
  # that burst, so that one change of the replicas does not cause the next.
  behavior:
    scaleUp:
      stabilizationWindowSeconds: 120
      policies:
      - {type: Percent, value: 100, periodSeconds: 120}
    scaleDown:
      stabilizationWindowSeconds: 300
      tolerance: "0.2"
      policies:
      - {type: Pods, value: 1, periodSeconds: 120}
