apiVersion: apps/v1
kind: Deployment
metadata: {name: bundle-controller, namespace: bundle-system}
spec:
  replicas: 1 # Any number.
  selector:
    matchLabels: {app: bundle-controller}
  template:
    metadata:
      labels: {app: bundle-controller}
    spec:
      serviceAccountName: bundle-controller
      containers:
      - name: controller
        image: kubeshard/example-controller:dev
        imagePullPolicy: Never # The image is built locally and loaded into the cluster.
        args: ["--probe-address=:8081"]
        env:
        - {name: REQUEUE_INTERVAL, value: 5m}
        readinessProbe:
          httpGet: {path: /readyz, port: 8081}
          periodSeconds: 2
        resources:
          requests: {cpu: 10m, memory: 32Mi}
        securityContext:
          runAsNonRoot: true
          runAsUser: 65532
          readOnlyRootFilesystem: true
          allowPrivilegeEscalation: false
          capabilities: {drop: [ALL]}
          seccompProfile: {type: RuntimeDefault}
