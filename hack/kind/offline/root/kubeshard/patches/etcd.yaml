spec:
  containers:
  - {name: etcd, image: "kubeshard/control-plane:dev", imagePullPolicy: Never}
