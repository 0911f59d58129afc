spec:
  containers:
  - {name: kube-scheduler, image: "kubeshard/control-plane:dev", imagePullPolicy: Never}
