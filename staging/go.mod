// This file keeps the library's module out of this directory. Nothing is built here: hack/fork puts these files into
// a checkout of Kubernetes.
module github.com/kubeshard/kubeshard/staging

go 1.26.0

ignore ./src
