package feed

import (
	"context"
	"errors"
	"net"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/kubeshard/kubeshard/internal/stream/source"
)

// pause backs off exponentially with the number of failures, and returns at once if there were none. It returns false
// if ctx ends.
func pause(ctx context.Context, failures int) bool {
	backoff := wait.Backoff{Duration: 100 * time.Millisecond, Factor: 2, Jitter: 1, Steps: failures, Cap: 5 * time.Second}
	var delay time.Duration
	for range failures {
		delay = backoff.Step()
	}
	select {
	case <-time.After(delay):
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}

// needsRelist reports whether a watch cannot resume from its revision.
func needsRelist(err error) bool {
	return apierrors.IsResourceExpired(err) || apierrors.IsGone(err) ||
		apierrors.HasStatusCause(err, metav1.CauseTypeResourceVersionTooLarge)
}

// IsRefusal reports whether the server answered with something that cannot be used, as opposed to being unreachable or
// busy. ErrNotFiltered does not count, since a relist would not help.
func IsRefusal(err error) bool {
	var unreachable net.Error
	return err != nil && !errors.As(err, &unreachable) && !errors.Is(err, source.ErrNotFiltered) &&
		!apierrors.IsTooManyRequests(err)
}

// A task is a goroutine that delivers one result, unless it is stopped.
type task[T any] struct {
	result chan T
	cancel context.CancelFunc
}

// startTask runs work, whose context lasts until stop is called.
func startTask[T any](ctx context.Context, work func(context.Context) T) *task[T] {
	ctx, cancel := context.WithCancel(ctx)
	t := &task[T]{result: make(chan T, 1), cancel: cancel}
	go func() {
		defer close(t.result)
		t.result <- work(ctx)
	}()
	return t
}

// stop waits for the goroutine, and returns its result unless that was already received.
func (t *task[T]) stop() T {
	t.cancel()
	return <-t.result
}
