# The Deployment's pods are made by the controllers that they run, so if all were lost nothing would replace them.
# A DaemonSet's pods are made by kube-controller-manager.
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: kubeshard-controller-manager-anchor, namespace: kube-system}
spec:
  selector:
    matchLabels: {app: kubeshard-controller-manager, part: anchor}
  template:
    metadata:
      labels: {app: kubeshard-controller-manager, part: anchor}
    spec:
      serviceAccountName: kubeshard-controller-manager
      priorityClassName: system-cluster-critical
      nodeSelector: {node-role.kubernetes.io/control-plane: ""}
      tolerations:
      - {key: node-role.kubernetes.io/control-plane, effect: NoSchedule}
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
