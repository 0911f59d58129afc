# cluster.yaml, with the five workload controllers switched off.
kind: Cluster
apiVersion: kind.x-k8s.io/v1alpha4
featureGates:
  ShardedListAndWatch: true
kubeadmConfigPatches:
- |
  kind: InitConfiguration
  patches:
    directory: /kubeshard/patches
- |
  kind: KubeletConfiguration
  failCgroupV1: false
- |
  kind: ClusterConfiguration
  controllerManager:
    extraArgs:
      controllers: "*,bootstrapsigner,tokencleaner,-deployment,-replicaset,-statefulset,-job,-cronjob"
