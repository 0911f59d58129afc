name: CI
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  check:
    name: ${{ matrix.name }}
    strategy:
      fail-fast: false
      matrix:
        include:
        - {name: lint, make: verify}
        - {name: library, make: test}
        - {name: library-on-stock-v1.38, make: test-stock}
        - {name: server-v1.37, make: test-server test-upstream}
        - {name: server-v1.38, make: test-server test-upstream KUBERNETES=v1.38}
    runs-on: ubuntu-latest
    # The script installs Debian packages, so it runs as root on Debian.
    container: golang:1.26-bookworm
    timeout-minutes: 60
    steps:
    - uses: actions/checkout@v4
      with:
        fetch-depth: 0 # The tests build the last release from its commit.
    - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
    - uses: actions/cache@v4
      with:
        path: |
          /go/pkg/mod
          ~/.cache/go-build
        # A change to the patches or to a dependency rebuilds most of Kubernetes, and so saves the cache anew.
        key: ${{ matrix.name }}-${{ hashFiles('**/go.sum', 'staging/**') }}
        restore-keys: ${{ matrix.name }}-
    - run: .ci/run ${{ matrix.make }}
