# Images, and a kind cluster that runs them. The Makefile includes this file.

.PHONY: image node-image offline-image kind kind-up kind-down test-e2e controllers-image test-e2e-controllers

# NODE_IMAGE is the node image that our server is put into. "offline" builds one that needs no registry.
NODE_IMAGE := kindest/node:v1.37.0@sha256:a1ed56cfb0e7b93589bdf97c8cd566405a265939e3620fc4f5de89adff580ae5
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

# programs-image builds kubeshard/$(1):dev from the programs $(2) in $(IMAGES)/bin.
programs-image = rm -rf $(IMAGES)/$(1) && mkdir -p $(IMAGES)/$(1)/usr/local/bin && \
	cp $(addprefix $(IMAGES)/bin/,$(2)) $(IMAGES)/$(1)/usr/local/bin && ln -s usr/local/bin/$(firstword $(2)) $(IMAGES)/$(1)/entrypoint && \
	chmod -R a+rX $(IMAGES)/$(1) && docker build -q -t kubeshard/$(1):dev -f hack/kind/programs.Dockerfile $(IMAGES)/$(1)

# node-context copies hack/kind/$(1) to $(IMAGES), and adds the images $(2) for the node to load when it boots.
node-context = rm -rf $(IMAGES)/$(1) && cp -R hack/kind/$(1) $(IMAGES)/ && mkdir -p $(IMAGES)/$(1)/root/kubeshard/images && \
	docker save -o $(IMAGES)/$(1)/root/kubeshard/images/$(1).tar $(2:%=kubeshard/%:dev)

image: ## Build the images kubeshard/kube-apiserver:dev and kubeshard/example-controller:dev
	@$(MAKE) --no-print-directory server CROSS=GOOS=linux BIN=$(IMAGES)/bin
	$(LINUX_BUILD) $(EXAMPLE_LDFLAGS) -o $(IMAGES)/bin/example-controller ./examples/controller
	@$(call programs-image,kube-apiserver,kube-apiserver)
	@$(call programs-image,example-controller,example-controller)

controllers-image: ## Build the image kubeshard/controller-manager:dev
	@$(MAKE) --no-print-directory controllers CROSS=GOOS=linux BIN=$(IMAGES)/bin
	@$(call programs-image,controller-manager,kubeshard-controller-manager)

node-image: image $(if $(OFFLINE),offline-image)
	$(LINUX_BUILD) -C test -ldflags '-s -w' -o $(IMAGES)/bin/ ./cmd/pause
	@$(call programs-image,pause,pause)
	@$(call node-context,node,kube-apiserver example-controller pause $(MORE_IMAGES))
	docker build -q -t kubeshard/node:dev --build-arg BASE=$(if $(OFFLINE),kubeshard/offline-node:dev,$(NODE_IMAGE)) $(IMAGES)/node

DEBIAN_PACKAGES := systemd,dbus,mount,iptables,containerd,runc,containernetworking-plugins
NODE_PROGRAMS := kubeadm kubelet kubectl
CONTROL_PLANE := kube-controller-manager kube-scheduler

$(IMAGES)/debian.tar: hack/kind/kind.mk
	@command -v mmdebstrap >/dev/null || { echo "The offline node image needs mmdebstrap; on Debian, install the package of that name." >&2; exit 1; }
	mkdir -p $(IMAGES)
	mmdebstrap --variant=essential --include=$(DEBIAN_PACKAGES) --format=tar bookworm $@.part
	mv $@.part $@

offline-image: assemble $(IMAGES)/debian.tar
	@echo "Building the node's programs (the first build takes several minutes)"
	@$(LINUX_BUILD) -C $(TREE) -ldflags "$(call server-ldflags,,)" -o $(IMAGES)/bin/ $(addprefix ./cmd/,$(NODE_PROGRAMS) $(CONTROL_PLANE))
	$(LINUX_BUILD) -C test -ldflags '-s -w' -o $(IMAGES)/bin/etcd go.etcd.io/etcd/server/v3
	@$(call programs-image,control-plane,etcd $(CONTROL_PLANE))
	@$(call node-context,offline,control-plane)
	@cd $(IMAGES) && ln debian.tar offline && mkdir offline/root/usr/local/bin && cp $(addprefix bin/,$(NODE_PROGRAMS)) offline/root/usr/local/bin
	@$(FORK) version > $(IMAGES)/offline/root/kind/version
	docker build -q -t kubeshard/offline-node:dev $(IMAGES)/offline

kind:
	go build -C test -o $(TOOLS)/ sigs.k8s.io/kind

kind-up: kind node-image clients ## Start a kind cluster on our server; NODE_IMAGE=offline needs no registry
	@if docker run --rm --privileged --entrypoint true kubeshard/node:dev 2>&1 | grep -q 'unable to apply caps'; then \
		echo "This host lacks a capability that --privileged asks for. Starting the node without CAP_SYS_RESOURCE."; \
		PATH="$(CURDIR)/hack/kind/no-sys-resource:$$PATH"; \
	fi; \
	$(TOOLS)/kind create cluster --name '$(KIND_CLUSTER)' --config $(KIND_CONFIG) --image kubeshard/node:dev --kubeconfig '$(KIND_KUBECONFIG)' --wait 3m $(KIND_ARGS)
	@echo "export KUBECONFIG='$(KIND_KUBECONFIG)'"

kind-down: kind ## Remove that cluster
	$(TOOLS)/kind delete cluster --name '$(KIND_CLUSTER)' --kubeconfig '$(KIND_KUBECONFIG)'
	rm -f '$(KIND_KUBECONFIG)'

# e2e runs the suite on the kubeconfig $(1).
e2e = go test -C test -tags e2e -vet=off -count=1 -timeout 20m -v ./e2e -kubeconfig $(1) $(ARGS)

# A KUBECONFIG from the environment is somebody's current context, and is never used.
ifeq ($(origin KUBECONFIG),command line)
test-e2e: clients
	case "$$KUBECONFIG" in /* | '') ;; *) KUBECONFIG="$$PWD/$$KUBECONFIG" ;; esac; $(call e2e,"$$KUBECONFIG")
else
test-e2e: override KIND_CLUSTER = kubeshard-e2e
test-e2e: ## The end-to-end suite on a kind cluster of its own, or on KUBECONFIG=FILE
	@$(MAKE) --no-print-directory kind-down kind-up KIND_CLUSTER='$(KIND_CLUSTER)'
	@$(call e2e,'$(KIND_KUBECONFIG)') || { echo "The cluster is left for inspection. Remove it with: make kind-down KIND_CLUSTER=$(KIND_CLUSTER)"; exit 1; }
	@$(MAKE) --no-print-directory kind-down KIND_CLUSTER='$(KIND_CLUSTER)'
endif

test-e2e-controllers: controllers-image ## The sharded workload controllers on a kind cluster of their own
	@$(MAKE) --no-print-directory test-e2e KIND_CONFIG=hack/kind/controllers.yaml MORE_IMAGES=controller-manager ARGS='-run Workloads -controllers'
