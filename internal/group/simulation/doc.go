// Package simulation has only tests. They run the replicas' real decision code against a model of the API
// server, on fake time, in one goroutine. A run depends on nothing but its seed.
package simulation
