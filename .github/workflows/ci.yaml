name: CI
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  check:
    runs-on: ubuntu-latest
    # The script installs Debian packages, so it runs as root on Debian.
    container: golang:1.26-bookworm
    timeout-minutes: 60
    steps:
    - uses: actions/checkout@v4
      with:
        fetch-depth: 0 # The tests build the last release from its commit.
    - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
    - run: .ci/run
