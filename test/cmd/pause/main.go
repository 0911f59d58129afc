// Command pause waits to be stopped. It holds a pod's namespaces on the offline
// node, and is the pods of the end-to-end tests.
package main

import (
	"os"
	"os/signal"
	"syscall"
)

func main() {
	stop := make(chan os.Signal, 1)
	signal.Notify(stop, os.Interrupt, syscall.SIGTERM)
	<-stop
}
