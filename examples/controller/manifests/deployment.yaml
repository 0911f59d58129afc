apiVersion: apps/v1
kind: Deployment
metadata: {name: bundle-controller, namespace: bundle-system}
spec:
  replicas: 2 # Any number.
  selector:
    matchLabels: {app: bundle-controller}
  # An old pod stops only when its successor is ready, so each share moves once, and no replica caches more than its own.
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  minReadySeconds: 5
  template:
    metadata:
      labels: {app: bundle-controller}
    spec:
      serviceAccountName: bundle-controller
      # This must exceed ShutdownTimeout, 20 s, in which a stopping replica hands its share over.
      terminationGracePeriodSeconds: 30
      topologySpreadConstraints:
      - topologyKey: kubernetes.io/hostname
        maxSkew: 1
        whenUnsatisfiable: ScheduleAnyway
        labelSelector:
          matchLabels: {app: bundle-controller}
      containers:
      - name: controller
        image: kubeshard/example-controller:dev
        imagePullPolicy: Never # The image is built locally and loaded into the cluster.
        args: ["--probe-address=:8081", "--metrics-address=:8443", "--metrics-secure"]
        env:
        - {name: REQUEUE_INTERVAL, value: 5m}
        ports:
        - {name: probes, containerPort: 8081}
        - {name: metrics, containerPort: 8443}
        readinessProbe:
          httpGet: {path: /readyz, port: probes}
          periodSeconds: 2
        # Liveness asks nothing of the API server: in an outage, a restart would only throw the cache away.
        livenessProbe:
          httpGet: {path: /healthz, port: probes}
          initialDelaySeconds: 10
          timeoutSeconds: 5
        # A replica takes no more than fits in its limit. Leave room for a part of the share of one that is lost.
        resources:
          requests: {cpu: 100m, memory: 64Mi}
          limits: {memory: 256Mi}
        securityContext:
          runAsNonRoot: true
          runAsUser: 65532
          readOnlyRootFilesystem: true
          allowPrivilegeEscalation: false
          capabilities: {drop: [ALL]}
          seccompProfile: {type: RuntimeDefault}
