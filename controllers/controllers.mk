# Kubernetes' workload controllers, sharded. The Makefile includes this file.

.PHONY: controllers-workspace controllers stock-controllers state-metrics demo-controllers test-controllers test-controllers-upstream

WORKSPACE := $(CURDIR)/_output/controllers.work
# The tag chooses the calls of those constructors that differ between releases.
IN_WORKSPACE := $(TREE_GO) GOWORK=$(WORKSPACE) GOFLAGS='$(GOFLAGS) -tags=kubernetes.$(KUBERNETES)'
controller-manager = $(IN_WORKSPACE) $(CROSS) go build -C controllers \
	-ldflags "$(call server-ldflags,+kubeshard.$(RELEASE),) $(2)" -o $(1) ./cmd/kubeshard-controller-manager

controllers-workspace: assemble
	@rm -f $(WORKSPACE)
	@$(IN_WORKSPACE) go work init $(CURDIR) $(CURDIR)/controllers $(CURDIR)/$(TREE) $(CURDIR)/$(TREE)/staging/src/k8s.io/*/

controllers: controllers-workspace ## Build kubeshard-controller-manager
	@echo "Building kubeshard-controller-manager"
	@$(call controller-manager,$(BIN)/)

stock-controllers: fork
	@$(FORK) stock
	@echo "Building kube-controller-manager-stock (the first build takes several minutes)"
	@$(TREE_GO) go build -C $(STOCK) -ldflags "$(call server-ldflags,,)" -o $(BIN)/kube-controller-manager-stock ./cmd/kube-controller-manager

state-metrics: ## Build kube-state-metrics' collectors on our informers, and its own program to compare with
	go build -C examples/kube-state-metrics $(EXAMPLE_LDFLAGS) -o $(BIN)/example-state-metrics .
	go build -C examples/kube-state-metrics -ldflags '-s -w' -o $(BIN)/kube-state-metrics-stock k8s.io/kube-state-metrics/v2

demo-controllers: build controllers stock-controllers ## Run Kubernetes' workload controllers as three replicas, and verify the result
	@go run -C test ./cmd/demo-controllers -root $(CURDIR)

test-controllers: build controllers stock-controllers state-metrics ## Those controllers through 100 faults, and kube-state-metrics, beside stock
	@$(call controller-manager,$(TOOLS)/unguarded/,-X main.unguarded=true)
	go test -C test -vet=off -count=1 -timeout 60m -v ./robustness -run 'Workloads|StateMetrics' -controllers -faults 100 $(ARGS)

UPSTREAM_SUITES := deployment replicaset statefulset job cronjob
ADAPTED := $(CURDIR)/_output/adapted
test-controllers-upstream: controllers-workspace upstream-env ## Upstream's integration tests of those controllers, on ours
	$(IN_WORKSPACE) go run -C controllers ./upstreamtest/adapt $(ADAPTED) $(UPSTREAM_SUITES:%=$(CURDIR)/$(TREE)/test/integration/%)
	$(IN_WORKSPACE) $(UPSTREAM_ENV) go test -C $(TREE) -vet=off -timeout 60m \
		-overlay $(ADAPTED)/overlay.json $(UPSTREAM_SUITES:%=./test/integration/%) $(ARGS)
