// The pin: the Kubernetes release that the series applies to. hack/fork downloads
// these modules, checks them against go.sum and lays them out as one checkout.
// Nothing is built here, so this file is not kept with go mod tidy.
module github.com/kubeshard/kubeshard/staging/v1.38

go 1.26.0

ignore ./src

require (
	k8s.io/api v0.38.0-rc.0
	k8s.io/apiextensions-api v0.38.0-rc.0
	k8s.io/apiextensions-apiserver v0.38.0-rc.0
	k8s.io/apimachinery v0.38.0-rc.0
	k8s.io/apiserver v0.38.0-rc.0
	k8s.io/cli-runtime v0.38.0-rc.0
	k8s.io/client-go v0.38.0-rc.0
	k8s.io/cloud-provider v0.38.0-rc.0
	k8s.io/cluster-bootstrap v0.38.0-rc.0
	k8s.io/code-generator v0.38.0-rc.0
	k8s.io/component-base v0.38.0-rc.0
	k8s.io/component-helpers v0.38.0-rc.0
	k8s.io/controller-manager v0.38.0-rc.0
	k8s.io/cri-api v0.38.0-rc.0
	k8s.io/cri-client v0.38.0-rc.0
	k8s.io/cri-streaming v0.38.0-rc.0
	k8s.io/csi-translation-lib v0.38.0-rc.0
	k8s.io/dynamic-resource-allocation v0.38.0-rc.0
	k8s.io/endpointslice v0.38.0-rc.0
	k8s.io/externaljwt v0.38.0-rc.0
	k8s.io/kms v0.38.0-rc.0
	k8s.io/ktesting v0.38.0-rc.0
	k8s.io/kube-aggregator v0.38.0-rc.0
	k8s.io/kube-controller-manager v0.38.0-rc.0
	k8s.io/kube-proxy v0.38.0-rc.0
	k8s.io/kube-scheduler v0.38.0-rc.0
	k8s.io/kubectl v0.38.0-rc.0
	k8s.io/kubelet v0.38.0-rc.0
	k8s.io/kubernetes v1.38.0-rc.0
	k8s.io/metrics v0.38.0-rc.0
	k8s.io/mount-utils v0.38.0-rc.0
	k8s.io/pod-security-admission v0.38.0-rc.0
	k8s.io/sample-apiserver v0.38.0-rc.0
	k8s.io/streaming v0.38.0-rc.0
)
