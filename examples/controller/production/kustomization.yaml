# The example with an autoscaler, and an image from a registry. Put your own image here.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
- ../manifests
- autoscaler.yaml
images:
- {name: kubeshard/example-controller, newName: registry.example.com/bundle-controller, newTag: v1}
patches:
- target: {kind: Deployment, name: bundle-controller}
  # The autoscaler sets the replicas. If they stayed here, each apply would undo that.
  patch: |
    - {op: remove, path: /spec/replicas}
    - {op: remove, path: /spec/template/spec/containers/0/imagePullPolicy}
