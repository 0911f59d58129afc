spec:
  containers:
  - {name: kube-controller-manager, image: "kubeshard/control-plane:dev", imagePullPolicy: Never}
