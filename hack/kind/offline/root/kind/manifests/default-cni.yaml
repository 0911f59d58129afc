# kind creates what this file holds, and fails if that is nothing. The network is in /etc/cni/net.d.
apiVersion: v1
kind: ConfigMap
metadata: {name: no-network-addon, namespace: kube-system}
