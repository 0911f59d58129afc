package main

import (
	"context"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/kubernetes"

	"github.com/kubeshard/kubeshard/pkg/coordinator"
)

// join runs a replica until leave is called.
func join(t *testing.T, client kubernetes.Interface, name string) (replica *coordinator.Coordinator, leave func()) {
	replica, err := coordinator.New(client.CoordinationV1(), coordinator.Options{
		Namespace: "default", Group: "compat", Identity: name,
		Metrics: prometheus.NewRegistry(), Timings: coordinator.Timings{SkipFirstWait: true},
	})
	check(t, err)
	ctx, stop := context.WithCancel(t.Context())
	ended := make(chan error, 1)
	go func() { ended <- replica.Run(ctx) }()
	return replica, func() {
		stop()
		check(t, <-ended)
	}
}

func TestReplicasShareAndHandOver(t *testing.T) {
	client := startServer(t)
	await := func(what string, holds func() bool) {
		err := wait.PollUntilContextTimeout(t.Context(), 50*time.Millisecond, time.Minute, true,
			func(context.Context) (bool, error) { return holds(), nil })
		if err != nil {
			t.Errorf("waiting until %s: %v", what, err)
		}
	}
	first, leave := join(t, client, "first")
	second, leaveLast := join(t, client, "second")
	defer leaveLast()
	await("each owns its own half", func() bool {
		a, b := first.Owned(), second.Owned()
		return a.Fraction() == 0.5 && b.Fraction() == 0.5 && a.Intersect(b).IsEmpty()
	})
	leave()
	await("the second owns everything", func() bool { return second.Owned().Fraction() == 1 })
}
