spec:
  containers:
  - {name: kube-apiserver, image: "kubeshard/kube-apiserver:dev", imagePullPolicy: Never}
