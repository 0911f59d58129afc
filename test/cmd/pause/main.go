// Command pause waits to be stopped. It holds a pod's namespaces on the offline
// node, and is the pods of the end-to-end tests.
package main

import (
	"context"
	"flag"
	"math"
	"os"
	"os/signal"
	"syscall"
)

func main() {
	limit := flag.Duration("for", math.MaxInt64, "end after this time")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	ctx, cancel := context.WithTimeout(ctx, *limit)
	defer cancel()
	<-ctx.Done()
}
