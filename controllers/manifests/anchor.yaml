# The Deployment's pods are made by the controllers that they run, so if all were lost nothing would replace them.
# A DaemonSet's pods are made by kube-controller-manager. The anchor needs no pod network and no Service, since a
# network add-on may itself be waiting for a Deployment.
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
      hostNetwork: true
      tolerations:
      - {key: node-role.kubernetes.io/control-plane, effect: NoSchedule}
      - {key: node.kubernetes.io/not-ready, effect: NoSchedule}
      containers:
      - name: controllers
        image: kubeshard/controller-manager:dev
        imagePullPolicy: Never # The image is built locally and loaded into the cluster.
        args: ["--identity=$(POD_NAME)"]
        env:
        - name: POD_NAME
          valueFrom: {fieldRef: {fieldPath: metadata.name}}
        # The API server of this node, on kubeadm's default port.
        - name: KUBERNETES_SERVICE_HOST
          valueFrom: {fieldRef: {fieldPath: status.hostIP}}
        - {name: KUBERNETES_SERVICE_PORT, value: "6443"}
        readinessProbe:
          httpGet: {host: 127.0.0.1, port: 10267, path: /readyz, scheme: HTTPS}
          periodSeconds: 2
        livenessProbe:
          httpGet: {host: 127.0.0.1, port: 10267, path: /livez, scheme: HTTPS}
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
