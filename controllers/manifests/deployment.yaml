apiVersion: apps/v1
kind: Deployment
metadata: {name: kubeshard-controller-manager, namespace: kube-system}
spec:
  replicas: 2 # Any number. anchor.yaml adds one on each control-plane node.
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app: kubeshard-controller-manager, part: scaled}
  template:
    metadata:
      labels: {app: kubeshard-controller-manager, part: scaled}
    spec:
      serviceAccountName: kubeshard-controller-manager
      priorityClassName: system-cluster-critical
      containers:
      - name: controllers
        image: kubeshard/controller-manager:dev
        imagePullPolicy: Never # The image is built locally and loaded into the cluster.
        args: ["--bind-address=0.0.0.0"]
        ports:
        - {name: https, containerPort: 10267}
        readinessProbe:
          httpGet: {path: /readyz, port: https, scheme: HTTPS}
          periodSeconds: 2
        livenessProbe:
          httpGet: {path: /livez, port: https, scheme: HTTPS}
          failureThreshold: 8
        resources:
          requests: {cpu: 50m, memory: 64Mi}
        securityContext:
          runAsNonRoot: true
          runAsUser: 65532
          readOnlyRootFilesystem: true
          allowPrivilegeEscalation: false
          capabilities: {drop: [ALL]}
          seccompProfile: {type: RuntimeDefault}
