// This module is built in a workspace with the library and the patched tree, which supply all its
// requirements. `make controllers` writes that workspace to _output/controllers.work.
module github.com/kubeshard/kubeshard/controllers

go 1.26.0
