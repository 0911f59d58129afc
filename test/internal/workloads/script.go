package workloads

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"
	watchtools "k8s.io/client-go/tools/watch"

	"github.com/kubeshard/kubeshard/test/internal/workload"
)

// Script is seeded work for many namespaces. In each round every namespace takes one step and waits for its end, so
// that the pods that are asked for do not depend on timing. The steps are rollouts, scaling and Jobs.
type Script struct {
	tenants []*scripted
}

type scripted struct {
	Tenant
	rng         *rand.Rand
	steps       int
	web, stored struct {
		replicas int32
		version  int
	}
}

// scriptWorkers is how many namespaces are in the middle of a step at once.
const scriptWorkers = 40

// NewScript does nothing yet.
func NewScript(client kubernetes.Interface, namespaces int, seed uint64) *Script {
	s := &Script{}
	for i := range namespaces {
		s.tenants = append(s.tenants, &scripted{Tenant: NewTenant(client, i), rng: rand.New(rand.NewPCG(seed, uint64(i)))})
	}
	return s
}

// Persist repeats some calls in order, each until it succeeds, for three minutes in all.
func Persist(ctx context.Context, calls ...func() error) error {
	ctx, cancel := context.WithTimeout(ctx, 3*time.Minute)
	defer cancel()
	for _, call := range calls {
		var last error
		if err := wait.PollUntilContextCancel(ctx, 400*time.Millisecond, true, func(context.Context) (bool, error) {
			last = call()
			return last == nil, nil
		}); err != nil {
			return errors.Join(last, err)
		}
	}
	return nil
}

// Round takes the next step in every namespace.
func (s *Script) Round(ctx context.Context) error {
	return workload.Parallel(ctx, scriptWorkers, len(s.tenants), func(ctx context.Context, i int) error {
		t := s.tenants[i]
		t.steps++
		if t.steps == 1 {
			t.web.replicas, t.stored.replicas = 2, 2
			calls := []func() error{func() error { return t.Create(ctx) }}
			if i%4 == 0 {
				calls = append(calls, func() error { return t.Schedule(ctx, "report") })
			}
			if err := Persist(ctx, calls...); err != nil {
				return err
			}
		}
		return t.step(ctx)
	})
}

func (t *scripted) step(ctx context.Context) error {
	kind, rollOut, size := t.rng.IntN(4), t.rng.IntN(2) == 0, 1+t.rng.Int32N(5)
	if kind == 0 {
		name := fmt.Sprint("batch-", t.steps)
		return Persist(ctx, func() error { return t.RunJob(ctx, name, size) }, func() error { return t.Completed(ctx, name) })
	}
	name, state, apply, check := "web", &t.web, t.Deploy, t.Deployed
	if kind == 1 {
		name, state, apply, check = "db", &t.stored, t.DeployStateful, t.DeployedStateful
	}
	if rollOut {
		state.version++
	} else {
		state.replicas = size
	}
	return Persist(ctx, func() error {
		return apply(ctx, name, state.replicas, state.version)
	}, func() error { return check(ctx, name) })
}

// Watch gives the audit every later event of pods and Jobs, until ctx ends. If it has to miss one, it reports
// that and stops.
func (a *Audit) Watch(ctx context.Context, client kubernetes.Interface) error {
	now, err := client.CoreV1().Pods("").List(ctx, metav1.ListOptions{Limit: 1})
	if err != nil {
		return err
	}
	for _, open := range []cache.WatchFuncWithContext{client.CoreV1().Pods("").Watch, client.BatchV1().Jobs("").Watch} {
		watcher, err := watchtools.NewRetryWatcherWithContext(ctx, now.ResourceVersion,
			&cache.ListWatch{WatchFuncWithContext: open})
		if err != nil {
			return err
		}
		go func() {
			for event := range watcher.ResultChan() {
				switch event.Object.(type) {
				case *corev1.Pod, *batchv1.Job:
					a.Observe(event)
				default:
					a.mu.Lock()
					a.problems = append(a.problems, fmt.Errorf("the audit's watch broke: %v", event.Object))
					a.mu.Unlock()
				}
			}
		}()
	}
	return nil
}
