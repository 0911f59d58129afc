# Images, and a kind cluster that runs them. The Makefile includes this file.

.PHONY: image node-image offline-image kind kind-up kind-down test-e2e controllers-image test-e2e-controllers

# NODE_IMAGE is the node image that our server is put into. "offline" builds one that needs no registry. That is the
# default for a minor release whose published image is not pinned here.
NODE_IMAGE_v1.37 := kindest/node:v1.37.0@sha256:a1ed56cfb0e7b93589bdf97c8cd566405a265939e3620fc4f5de89adff580ae5
NODE_IMAGE := $(or $(NODE_IMAGE_$(KUBERNETES)),offline)
# Only make's command line changes this: kind-down deletes the cluster that it names.
KIND_CLUSTER := kubeshard
ifeq ($(strip $(KIND_CLUSTER)),)
$(error KIND_CLUSTER is empty, which kind would take for its default cluster)
endif

KIND_CONFIG := hack/kind/cluster.yaml
IMAGES := $(CURDIR)/_output/images
KIND_KUBECONFIG = $(CURDIR)/_output/$(KIND_CLUSTER).kubeconfig
LINUX_BUILD := GOOS=linux go build
OFFLINE := $(filter offline,$(NODE_IMAGE))
KIND := go run ./hack/kind

image: ## Build the images kubeshard/kube-apiserver:dev and kubeshard/example-controller:dev
	@$(MAKE) --no-print-directory server CROSS=GOOS=linux BIN=$(IMAGES)/bin
	$(LINUX_BUILD) $(EXAMPLE_LDFLAGS) -o $(IMAGES)/bin/example-controller ./examples/controller
	@$(KIND) programs kube-apiserver kube-apiserver
	@$(KIND) programs example-controller example-controller

controllers-image: ## Build the image kubeshard/controller-manager:dev
	@$(MAKE) --no-print-directory controllers CROSS=GOOS=linux BIN=$(IMAGES)/bin
	@$(KIND) programs controller-manager kubeshard-controller-manager

node-image: image $(if $(OFFLINE),offline-image)
	$(LINUX_BUILD) -C test -ldflags '-s -w' -o $(IMAGES)/bin/ ./cmd/pause
	@$(KIND) programs pause pause
	@$(KIND) node $(if $(OFFLINE),kubeshard/offline-node:dev,$(NODE_IMAGE)) kube-apiserver example-controller pause $(MORE_IMAGES)

CONTROL_PLANE := kube-controller-manager kube-scheduler

$(IMAGES)/debian.tar: hack/kind/images.go
	@$(KIND) debian

offline-image: assemble $(IMAGES)/debian.tar
	@echo "Building the node's programs (the first build takes several minutes)"
	@$(TREE_GO) $(LINUX_BUILD) -C $(TREE) -ldflags "$(call server-ldflags,,)" -o $(IMAGES)/bin/ $(addprefix ./cmd/,kubeadm kubelet kubectl $(CONTROL_PLANE))
	$(LINUX_BUILD) -C test -ldflags '-s -w' -o $(IMAGES)/bin/etcd go.etcd.io/etcd/server/v3
	@$(KIND) programs control-plane etcd $(CONTROL_PLANE)
	@$(KIND) offline $$($(FORK) version)

kind:
	go build -C test -o $(TOOLS)/ sigs.k8s.io/kind

kind-up: kind node-image clients ## Start a kind cluster on our server; NODE_IMAGE=offline needs no registry
	@$(KIND) create --name '$(KIND_CLUSTER)' --config $(KIND_CONFIG) --kubeconfig '$(KIND_KUBECONFIG)' $(KIND_ARGS)
	@echo "export KUBECONFIG='$(KIND_KUBECONFIG)'"

kind-down: kind ## Remove that cluster
	$(TOOLS)/kind delete cluster --name '$(KIND_CLUSTER)' --kubeconfig '$(KIND_KUBECONFIG)'
	rm -f '$(KIND_KUBECONFIG)'

# A KUBECONFIG from the environment is somebody's current context, and is never used.
ifeq ($(origin KUBECONFIG),command line)
test-e2e: clients
	@$(KIND) e2e "$$KUBECONFIG" $(ARGS)
else
test-e2e: override KIND_CLUSTER = kubeshard-e2e
test-e2e: ## The end-to-end suite on a kind cluster of its own, or on KUBECONFIG=FILE
	@$(MAKE) --no-print-directory kind-down kind-up KIND_CLUSTER='$(KIND_CLUSTER)'
	@echo "After a failure the cluster stays. Remove it with: make kind-down KIND_CLUSTER=$(KIND_CLUSTER)"
	@$(KIND) e2e '$(KIND_KUBECONFIG)' $(ARGS)
	@$(MAKE) --no-print-directory kind-down KIND_CLUSTER='$(KIND_CLUSTER)'
endif

test-e2e-controllers: controllers-image ## The sharded workload controllers on a kind cluster of their own
	@$(MAKE) --no-print-directory test-e2e KIND_CONFIG=hack/kind/controllers.yaml MORE_IMAGES=controller-manager ARGS='-run Workloads -controllers'
