package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/kubeshard/kubeshard/internal/devcluster/bundles"
	"github.com/kubeshard/kubeshard/test/internal/history"
	"github.com/kubeshard/kubeshard/test/internal/workload"
)

// handoffSamples holds seconds, by what they measure.
type handoffSamples struct {
	pauses    []float64 // from an object's release to its first reconcile by the next owner
	latencies []float64 // from the write of an object that did not move to its reconcile
	needless  int       // reconciles of objects that were neither written nor moved
}

// during writes a random parent every 20 ms, unless the lab is idle, while change runs and the group settles.
func (l *controllerLab) during(ctx context.Context, change func() error, into *handoffSamples) error {
	if err := errors.Join(l.quiet(ctx), l.forget()); err != nil {
		return err
	}
	var writer sync.WaitGroup
	var writeErr error
	done := make(chan struct{})
	l.message++
	writer.Go(func() {
		for _, i := range rand.Perm(l.parents) {
			select {
			case <-done:
				return
			case <-time.After(20 * time.Millisecond):
				if l.idle {
					return
				}
				writeErr = errors.Join(writeErr, l.write(ctx, i, l.message))
			}
		}
	})
	err := errors.Join(change(), l.settled(ctx))
	time.Sleep(time.Second)
	close(done)
	writer.Wait()
	if err := errors.Join(err, writeErr, l.quiet(ctx)); err != nil {
		return err
	}
	events, err := l.events("")
	into.add(events)
	return err
}

func (s *handoffSamples) add(events []history.Event) {
	released, written := map[string]history.Event{}, map[string]history.Event{}
	for _, e := range events {
		switch e.Kind {
		case history.Released:
			released[e.Object] = e
		case history.Wrote:
			written[e.Object] = e
		}
	}
	measured := map[string]bool{}
	for _, e := range events {
		release, moved := released[e.Object]
		write, changed := written[e.Object]
		switch {
		case e.Kind != history.Started || measured[e.Object]:
		case moved && e.Replica != release.Replica:
			s.pauses, measured[e.Object] = append(s.pauses, e.Time.Sub(release.Time).Seconds()), true
		case moved:
		case changed:
			s.latencies, measured[e.Object] = append(s.latencies, e.Time.Sub(write.Time).Seconds()), true
		default:
			s.needless++
		}
	}
}

// takeover kills a replica, and returns the time until the last of its objects has been reconciled elsewhere.
func (l *controllerLab) takeover(ctx context.Context) (float64, error) {
	if err := errors.Join(l.quiet(ctx), l.forget()); err != nil {
		return 0, err
	}
	killed := time.Now()
	l.fleet.Remove(l.fleet.Running[0]).Kill()
	if err := l.quiet(ctx); err != nil {
		return 0, err
	}
	started, err := l.events(history.Started)
	if err != nil || len(started) == 0 {
		return 0, errors.Join(errors.New("nothing was taken over"), err)
	}
	return started[len(started)-1].Time.Sub(killed).Seconds(), nil
}

// handoffs starts from 8 replicas.
func (l *controllerLab) handoffs(ctx context.Context, runs int, result *report) error {
	stop := l.stopNewest
	var calm, many, few handoffSamples
	var takeovers []float64
	for range runs {
		seconds, err := l.takeover(ctx)
		if err := errors.Join(err,
			l.during(ctx, func() error { return l.fleet.Grow(1) }, &many),
			l.during(ctx, stop, &many),
			l.during(ctx, func() error { return l.fleet.Grow(1) }, &many),
			l.during(ctx, func() error { return nil }, &calm),
		); err != nil {
			return err
		}
		takeovers = append(takeovers, seconds)
	}
	for len(l.fleet.Running) > 1 {
		if err := stop(); err != nil {
			return err
		}
	}
	for range runs {
		if err := errors.Join(l.during(ctx, func() error {
			return l.fleet.Grow(1)
		}, &few), l.during(ctx, stop, &few)); err != nil {
			return err
		}
	}
	many.reportPauses(result, "7 and 8 replicas", 0.5)
	few.reportPauses(result, "1 and 2 replicas", 0.5)
	latency := func(s handoffSamples) string {
		return fmt.Sprintf("median %.1f ms, p99 %.0f ms", 1e3*median(s.latencies), 1e3*quantile(s.latencies, 0.99))
	}
	result.add("write to reconcile, with no handoff", latency(calm), "")
	result.add("the same during handoffs, for objects that stay", latency(many), "")
	result.add("extra reconciles of objects that stay", fmt.Sprint(many.needless+few.needless),
		verdict("none", many.needless+few.needless == 0))
	worst := slices.Max(takeovers)
	result.add("SIGKILL of one of 8 to the last takeover reconcile",
		fmt.Sprintf("median %.1f s, worst %.1f s", median(takeovers), worst),
		verdict(fmt.Sprintf("the Lease's %v + 2 s, sync included", leaseDuration), worst <= leaseDuration.Seconds()+2))
	return nil
}

// stopNewest scales down as a Deployment does.
func (l *controllerLab) stopNewest() error {
	l.fleet.Remove(l.fleet.Running[len(l.fleet.Running)-1]).Stop()
	return nil
}

func (s *handoffSamples) reportPauses(result *report, between string, target float64) {
	p99 := quantile(s.pauses, 0.99)
	result.add("pause for a moving object, between "+between,
		fmt.Sprintf("median %.2f s, p99 %.2f s, of %d",
			median(s.pauses), p99, len(s.pauses)), verdict(fmt.Sprintf("p99 under %v s", target), p99 < target))
}

// stockHandoffSuite measures the pause where the default key is filtered in the client.
func stockHandoffSuite(ctx context.Context, c config) (*report, error) {
	base, err := newLab(ctx, c)
	if err != nil {
		return nil, err
	}
	defer base.close()
	l, err := newControllerLab(ctx, base, stockNext)
	if err != nil {
		return nil, err
	}
	defer l.fleet.Kill()
	if err := errors.Join(bundles.Create(ctx, l.objects, workload.Namespace, l.parents, 0), l.fleet.Grow(3)); err != nil {
		return nil, err
	}
	result := newReport("measure", "result", "target")
	for _, l.idle = range []bool{false, true} {
		var samples handoffSamples
		for range c.runs {
			if err := errors.Join(l.during(ctx, func() error { return l.fleet.Grow(1) }, &samples),
				l.during(ctx, l.stopNewest, &samples)); err != nil {
				return nil, err
			}
		}
		samples.reportPauses(result, "3 and 4 replicas"+map[bool]string{true: ", with no writes"}[l.idle], 2.5)
	}
	return result, nil
}
