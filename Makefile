RELEASE := $(shell cat internal/version/VERSION)
# The commit of the last release. Its Go API must hold, and its replicas must share a group with today's.
RELEASED_COMMIT := a7ebc75
NEXT_GO := go1.27.3
GOLANGCI_LINT_VERSION := v2.15.0
CONTROLLER_GEN_VERSION := v0.22.0
APIDIFF_VERSION := v0.0.0-20261121134650-e1094eeca1b5

BIN := $(CURDIR)/_output/bin
TOOLS := $(CURDIR)/_output/tools
# KUBERNETES chooses the minor release, and so the series in staging/. v1.38 needs a newer Go, which the go command fetches.
KUBERNETES := v1.37
SUFFIX := $(if $(filter v1.37,$(KUBERNETES)),,-$(KUBERNETES))
TREE_GO := $(if $(SUFFIX),GOTOOLCHAIN=$(NEXT_GO))
TREE := _output/kubernetes$(SUFFIX)
STOCK := _output/stock$(SUFFIX)
FORK := $(TREE_GO) $(TOOLS)/fork $(KUBERNETES)
IN_TREE := cd $(TREE) && $(TREE_GO)
RELEASED := _output/released/$(RELEASED_COMMIT)

# With -trimpath, every checkout shares one build cache. The linker drops DWARF, which takes a tenth of the compiler's time.
export GOFLAGS := $(shell go env GOFLAGS) -trimpath -buildvcs=false -gcflags=all=-dwarf=false
export CGO_ENABLED := 0

# The race detector needs a C compiler. Without one the same tests run plainly.
RACE ?= $(shell command -v "$$(go env CC)" >/dev/null && echo 1)
RACE_TEST := $(if $(RACE),CGO_ENABLED=1 go test -race,go test) -vet=off -timeout 20m

# Tests on fake time only compute, so they give way to those that have a Lease to renew.
YIELDING := GOGC=400 nice

# Our tests in upstream's packages are named TestShard…
OWN_PACKAGES = $$(cd $(CURDIR) && $(FORK) packages own)

# server-ldflags stamps /version. The arguments are a suffix for the release, and a commit.
server-ldflags = $$($(FORK) ldflags '$(1)' "$(2)")

EXAMPLE_LDFLAGS := -ldflags '-s -w -X main.version=$(RELEASE)'

.DEFAULT_GOAL := build
# Targets run one at a time, except those that are given to TOGETHER.
TOGETHER = $(MAKE) --no-print-directory -j PARALLEL=1
ifndef PARALLEL
.NOTPARALLEL:
endif
.PHONY: help build server server-v1.38 plugin clients replica stock stock-v1.38 kubectl envtest install dist dist-plugin up demo \
	test test-library test-unit test-server test-server-unit test-integration upstream-env test-upstream test-stock test-robustness test-simulation test-compat test-tools test-alerts test-autoscaler test-memory test-series \
	on-servers library-on-servers on-model short-on-model short-unit fuzz bench verify lint vet apidiff example fork assemble refresh reset export rebase generate clean

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z0-9.-]+:.*## / { printf "  %-18s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

build: server clients ## Build the server, the commands and the examples into _output/bin; KUBERNETES=v1.38 for that release

SERVER := kube-apiserver
server: assemble
	@echo "Building $(SERVER) (the first build takes several minutes)"
	@$(TREE_GO) $(CROSS) go build -C $(TREE) -ldflags "$(call server-ldflags,+kubeshard.$(RELEASE),$$(git -C $(TREE) rev-parse HEAD))" -o $(BIN)/$(SERVER) ./cmd/kube-apiserver

server-v1.38:
	@$(MAKE) --no-print-directory server KUBERNETES=v1.38 SERVER=kube-apiserver-v1.38

plugin: ## Build kubectl shard alone, which needs no build of Kubernetes
	$(CROSS) go build -C cmd/kubectl-shard -ldflags '-s -w' -o $(BIN)/ .
	cp cmd/kubectl-shard/kubectl_complete-shard $(BIN)/

clients: plugin
	$(CROSS) go build $(EXAMPLE_LDFLAGS) -o $(BIN)/example-controller ./examples/controller
	$(CROSS) go build -ldflags '-s -w' -o $(BIN)/example-sites ./examples/sites
	$(CROSS) go build -C devcluster -ldflags '-s -w' -o $(BIN)/ ./cmd/kubeshard-up

replica: $(RELEASED)/go.mod
	go build -C test -ldflags '-s -w' -o $(TOOLS)/ ./cmd/replica
	go build -C $(RELEASED)/test -ldflags '-s -w' -o $(TOOLS)/replica-released ./cmd/replica

STOCK_SERVER := kube-apiserver-stock
stock: fork ## Build the unpatched server, kube-apiserver-stock
	@$(FORK) stock
	@echo "Building $(STOCK_SERVER)"
	@$(TREE_GO) go build -C $(STOCK) -ldflags "$(call server-ldflags,,)" -o $(BIN)/$(STOCK_SERVER) ./cmd/kube-apiserver

stock-v1.38: ## Build the unpatched server of v1.38, kube-apiserver-stock-v1.38
	@$(MAKE) --no-print-directory stock KUBERNETES=v1.38 STOCK_SERVER=kube-apiserver-stock-v1.38

kubectl: assemble ## Build kubectl into _output/tools
	$(TREE_GO) go build -C $(TREE) -ldflags "$(call server-ldflags,,)" -o $(TOOLS)/ ./cmd/kubectl

envtest: server ## Put etcd and the server in _output/envtest, for KUBEBUILDER_ASSETS
	go build -C test -ldflags '-s -w' -o $(CURDIR)/_output/envtest/etcd go.etcd.io/etcd/server/v3
	ln -f $(BIN)/kube-apiserver _output/envtest/

# The server stays off the PATH, where it could be taken for another kube-apiserver.
PREFIX ?= /usr/local
COMMANDS := kubeshard-up kubectl-shard kubectl_complete-shard
install: build ## Install under PREFIX (default /usr/local)
	mkdir -p "$(DESTDIR)$(PREFIX)/bin" "$(DESTDIR)$(PREFIX)/lib/kubeshard"
	install $(addprefix $(BIN)/,$(COMMANDS) kube-apiserver example-controller) "$(DESTDIR)$(PREFIX)/lib/kubeshard"
	ln -sf $(addprefix ../lib/kubeshard/,$(COMMANDS)) "$(DESTDIR)$(PREFIX)/bin"

# DIST_URL is where the archives are going to be published, for the krew manifest.
DIST_URL ?= https://github.com/kubeshard/kubeshard/releases/download/v$(RELEASE)
PLATFORMS ?= $(shell go env GOHOSTOS)/$(shell go env GOHOSTARCH)
dist: ## Write archives and checksums to _output/dist; PLATFORMS="linux/arm64 darwin/arm64" for others
	@go run ./hack/dist -url '$(DIST_URL)' $(PLATFORMS)

dist-plugin: ## The same for the plugin alone, with its krew manifest
	@go run ./hack/dist -url '$(DIST_URL)' -plugin $(PLATFORMS)

up: build ## Run a local control plane until Ctrl-C; ARGS go to kubeshard-up
	@$(BIN)/kubeshard-up $(ARGS)

demo: build ## Show sharding at work, and verify the result
	@$(BIN)/kubeshard-up demo $(ARGS)

test: build replica ## Unit and integration tests
	@$(TOGETHER) on-servers library-on-servers on-model test-unit

test-library: ## The library's unit and in-memory tests, shortened; they need no Kubernetes tree and no server
	@$(TOGETHER) short-on-model short-unit

short-on-model:
	$(YIELDING) go test -C test -vet=off -short ./integration/library -only model -wirings 2 $(ARGS)

short-unit:
	$(YIELDING) go test -vet=off -short ./internal/... ./pkg/... $(ARGS)

# These take long under the race detector, and the code that they test starts no goroutine.
SEQUENTIAL := ./internal/group/assignment ./internal/group/simulation ./hack/fork
test-unit: controllers-workspace test-server-unit
	$(RACE_TEST) $$(go list -f '{{if or .TestGoFiles .XTestGoFiles}}{{.ImportPath}}{{end}}' ./... | grep -v $(SEQUENTIAL:.%=-e %$$))
	$(YIELDING) go test -vet=off -timeout 20m $(SEQUENTIAL)
	go test -C cmd/kubectl-shard -vet=off ./...
	go test -C devcluster -vet=off ./...
	$(IN_WORKSPACE) go test -C controllers -vet=off ./...

test-server-unit: assemble
	$(IN_TREE) $(RACE_TEST) -run '^(Test|Fuzz)Shard' $$(cd $(CURDIR) && $(FORK) packages tested)

test-server: server test-server-unit ## The part of make test that is about the server
	go test -C test -vet=off -count=1 -parallel 4 -timeout 20m ./integration/apiserver $(ARGS)

test-integration: build replica
	@$(TOGETHER) on-servers library-on-servers on-model

INTEGRATION := go test -C test -vet=off -count=1 -parallel 4 -timeout 20m
on-servers:
	$(INTEGRATION) -p 2 $$(go list -C test ./... | grep -v /library$$) $(ARGS)

library-on-servers:
	$(INTEGRATION) ./integration/library -only server $(ARGS)

# On fake time, Go 1.26's race detector can crash unless it has one processor (go.dev/issue/78156).
on-model:
	$(YIELDING) $(INTEGRATION) ./integration/library -only model $(ARGS)
	cd test && $(RACE_TEST) -exec nice -count=1 -cpu 1 ./integration/library -run ReplicasReconcile -seed 9 -wirings 4 $(ARGS)

test-stock: build stock-v1.38 ## The library on the stock server of v1.38, and the model beside that server
	go test -C test -vet=off -count=1 ./integration/model -stock
	go test -C test -vet=off -count=1 -parallel 4 -timeout 30m ./integration/library -only server -server stock-v1.38 $(ARGS)

test-robustness: build stock stock-v1.38 replica ## The long runs: stock servers, real time, 200 faults, 1,024 watchers
	cd test && $(RACE_TEST) -count=1 -parallel 4 -timeout 60m ./integration/library -only server -stock -epochs 30 -programs 40 $(ARGS)
	cd test && $(RACE_TEST) -count=1 -cpu 1 -timeout 60m ./integration/library -only model $(ARGS)
	go test -C test -vet=off -count=1 -parallel 16 -timeout 60m ./integration/library -real $(ARGS)
	go test -C test -vet=off -count=1 -timeout 60m -v ./robustness -faults 200 -load 10m $(ARGS)

test-simulation: ## A million simulated faults, 500 controllers beside a plain manager, and bugs planted in both
	go test -vet=off -count=1 -timeout 60m -v ./internal/group/simulation -run 'TestFaults|Planted' -faults 1000000 -mutants $(ARGS)
	go test -C test -vet=off -count=1 -timeout 60m -v ./integration/library -run 'ReplicasReconcile|Planted' -wirings 500 -mutants

COMPAT := go run ./hack/compat -up $(BIN)/kubeshard-up
test-compat: build ## The library with client-go v0.36 and v0.38
	$(COMPAT) -client-go v0.36.6
	GOTOOLCHAIN=$(NEXT_GO) $(COMPAT) -client-go v0.38.0 -tags clientgo38

test-tools: build stock kubectl envtest ## The plugin and --apply beside a real kubectl, a stock server, and envtest
	go test -C test -vet=off -count=1 ./integration/commands -run 'Plugin|Apply|Envtest' -tools $(ARGS)

PROMTOOL ?= promtool
test-alerts: ## The alert rules, in Prometheus' own rule engine (needs promtool)
	$(PROMTOOL) check rules --lint-fatal monitoring/alerts.yaml
	$(PROMTOOL) test rules monitoring/alerts_test.yaml

test-autoscaler: build stock-controllers ## The example's autoscaler, with Kubernetes' own controller, under a load that rises and falls
	go test -C test -vet=off -count=1 -timeout 20m -v ./robustness -run Autoscaler -autoscaler $(ARGS)

test-memory: build ## Replicas under real memory limits (needs Linux, and the right to make cgroups)
	go test -C test -vet=off -count=1 -parallel 2 -timeout 20m -v ./robustness -run ^TestMemory -cgroups $(ARGS)

# Upstream's integration tests need etcd. Built with -trimpath, their server finds its certificates through TEST_SRCDIR.
SRCDIR := $(CURDIR)/_output/srcdir$(SUFFIX)
UPSTREAM_ENV := TEST_SRCDIR=$(SRCDIR) TEST_WORKSPACE=. PATH="$(CURDIR)/_output/envtest:$$PATH"
upstream-env: envtest
	mkdir -p $(SRCDIR)/k8s.io && ln -sfn $(CURDIR)/$(TREE) $(SRCDIR)/k8s.io/kubernetes

test-upstream: upstream-env ## Upstream's own tests of what we patch
	$(IN_TREE) go test -vet=off -timeout 30m $$(cd $(CURDIR) && $(FORK) packages patched)
	$(IN_TREE) $(UPSTREAM_ENV) go test -vet=off -timeout 30m -run Shard ./test/integration/apiserver

SERIES_PACKAGES ?= ./cmd/kube-apiserver
test-series: fork ## Compile the exported series at each patch, with its tests
	@$(FORK) steps $(SERIES_PACKAGES)

include hack/kind/kind.mk
include controllers/controllers.mk

# A count, because Go 1.26 can report the end of a duration as a failure (go.dev/issue/75804).
FUZZTIME ?= 200000x
# Minimizing one manifest would otherwise take the whole run.
FUZZ = -fuzztime $(FUZZTIME) -fuzzminimizetime 100x
fuzz: assemble ## Fuzz each parser, and the selector's and the encoder against upstream's
	go test -run '^$$' -fuzz FuzzParse $(FUZZ) ./internal/keyspace
	go test -run '^$$' -fuzz FuzzText $(FUZZ) ./internal/group/slots
	go test -run '^$$' -fuzz FuzzText $(FUZZ) ./internal/group/leases
	go test -run '^$$' -fuzz FuzzLetters $(FUZZ) ./internal/queue/mailbox
	go test -C devcluster -run '^$$' -fuzz FuzzParse $(FUZZ) ./manifest
	$(IN_TREE) go test -run '^$$' -fuzz FuzzShard $(FUZZ) k8s.io/apiserver/pkg/sharding/shardselector
	$(IN_TREE) go test -run '^$$' -fuzz FuzzShard $(FUZZ) k8s.io/apiserver/pkg/sharding/shardwire

bench: build server-v1.38 stock stock-v1.38 replica controllers stock-controllers state-metrics ## Measure beside stock; ARGS go to test/bench
	go run -C test ./bench -root $(CURDIR) $(ARGS)

verify: vet lint apidiff test-alerts ## Linter, vet, the released Go API, the alerts, and a series and generated code that are up to date
	$(MAKE) --no-print-directory example EXAMPLE_OUTPUT=_output/example
	for name in $(EXAMPLES); do for file in api/zz_generated.deepcopy.go manifests/crd.yaml; do \
		diff _output/example/$$name/$$file examples/$$name/$$file || exit; done; done
	diff _output/example/$(RULE) examples/$(RULE)
	go mod tidy -diff
	go mod tidy -C cmd/kubectl-shard -diff
	go mod tidy -C devcluster -diff
	go mod tidy -C test -diff
	go mod tidy -C examples/kube-state-metrics -diff
	$(FORK) verify

vet: controllers-workspace
	go vet ./...
	$(IN_WORKSPACE) go vet -C controllers ./...
	go vet -C examples/kube-state-metrics ./...
	go vet -C cmd/kubectl-shard ./...
	go vet -C devcluster ./...
	go vet -C test -tags e2e ./...
	$(IN_TREE) go vet $(OWN_PACKAGES)

LINT := $(TOOLS)/golangci-lint-$(GOLANGCI_LINT_VERSION)/golangci-lint
$(LINT):
	GOBIN=$(dir $@) go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$(GOLANGCI_LINT_VERSION)

lint: controllers-workspace $(LINT)
	$(LINT) run ./...
	cd controllers && $(IN_WORKSPACE) $(LINT) run ./...
	cd examples/kube-state-metrics && $(LINT) run ./...
	cd cmd/kubectl-shard && $(LINT) run ./...
	cd devcluster && $(LINT) run ./...
	cd test && $(LINT) run --build-tags e2e ./...
	git -C $(TREE) diff --diff-filter=A upstream HEAD > _output/own-files.diff
	$(IN_TREE) $(LINT) run --config $(CURDIR)/.golangci.yml --new-from-patch $(CURDIR)/_output/own-files.diff $(OWN_PACKAGES)

$(RELEASED)/go.mod:
	mkdir -p $(RELEASED)
	git archive -o $(RELEASED).tar $(RELEASED_COMMIT)
	tar -C $(RELEASED) -xf $(RELEASED).tar

APIDIFF := $(TOOLS)/apidiff-$(APIDIFF_VERSION)/apidiff
$(APIDIFF):
	GOBIN=$(dir $@) go install golang.org/x/exp/cmd/apidiff@$(APIDIFF_VERSION)

apidiff: $(APIDIFF) $(RELEASED)/go.mod ## Fail if a program written against the last release would not compile
	cd $(RELEASED) && $(APIDIFF) -m -w ../api $$(go list -m)
	$(APIDIFF) -m -incompatible _output/released/api $$(go list -m) > _output/released/breaks
	@! grep -v /cmd/ _output/released/breaks # No program can import a command.

CONTROLLER_GEN := $(TOOLS)/controller-gen-$(CONTROLLER_GEN_VERSION)/controller-gen
$(CONTROLLER_GEN):
	GOBIN=$(dir $@) go install sigs.k8s.io/controller-tools/cmd/controller-gen@$(CONTROLLER_GEN_VERSION)

EXAMPLES := controller sites
EXAMPLE_OUTPUT := examples
RULE := controller/components/prometheus-rule/prometheus-rule.yaml
example: $(CONTROLLER_GEN) ## Generate the examples' DeepCopy methods, their CRDs and the PrometheusRule
	mkdir -p $(dir $(EXAMPLE_OUTPUT)/$(RULE))
	{ printf '%s\n' '# Generated by `make example` from monitoring/alerts.yaml.' 'apiVersion: monitoring.coreos.com/v1' \
		'kind: PrometheusRule' 'metadata: {name: kubeshard, namespace: bundle-system}' spec: && \
		sed -e '/^#/d' -e 's/^./  &/' monitoring/alerts.yaml; } > $(EXAMPLE_OUTPUT)/$(RULE)
	for name in $(EXAMPLES); do mkdir -p $(EXAMPLE_OUTPUT)/$$name/manifests && \
		$(CONTROLLER_GEN) object paths=./examples/$$name/api output:dir=$(EXAMPLE_OUTPUT)/$$name/api && \
		$(CONTROLLER_GEN) crd paths=./examples/$$name/api output:stdout > $(EXAMPLE_OUTPUT)/$$name/manifests/crd.yaml || exit; done

fork:
	@go build -o $(TOOLS)/fork ./hack/fork

assemble: fork ## Lay out the patched tree in _output/kubernetes
	@$(FORK) assemble

refresh: fork ## Save edits in the tree to staging/; PATCH=0003 chooses the patch
	@$(FORK) refresh -patch '$(PATCH)'

reset: fork ## Discard edits in the tree
	@$(FORK) reset

export: fork ## Write the series for git am to _output/export
	@$(FORK) export $(CURDIR)/_output/export$(SUFFIX)

rebase: fork ## Move to the Kubernetes release VERSION, or go on after a conflict (needs protoc)
	@$(FORK) rebase "$$VERSION"

generate: fork ## Run upstream's generators and save their output (needs protoc)
	@$(FORK) generate

clean: ## Remove what was built, keeping the tree and the local cluster's data
	rm -rf $(BIN) $(TOOLS) _output/stock* _output/steps _output/export* _output/bench _output/envtest _output/dist _output/compat $(IMAGES)
