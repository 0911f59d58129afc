package coordinator

import (
	"context"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/util/flowcontrol"
	"k8s.io/klog/v2"

	"github.com/kubeshard/kubeshard/internal/group/leases"
	"github.com/kubeshard/kubeshard/internal/group/replica"
)

const (
	// A replica may write a burst of eventBurst Events of each type, and then one every ten seconds. The rest are only
	// logged.
	eventBurst, eventsPerSecond = 25, 0.1
	// eventTimeout bounds each request, and the time that the last Events may delay the end of Run.
	eventTimeout = 2 * time.Second
	// After the server answers Forbidden, no Event is sent for refusalPause.
	refusalPause = 10 * time.Minute
)

// recorder writes Events about the Lease of the group's plan, so that those of all replicas can be read together.
// client-go's broadcaster would not do: it drops what is queued when it stops, and logs every refusal.
type recorder struct {
	config *Options
	queue  chan *corev1.Event
	limits map[string]flowcontrol.RateLimiter
}

func newRecorder(options *Options) *recorder {
	return &recorder{config: options, queue: make(chan *corev1.Event, 2*eventBurst),
		limits: map[string]flowcontrol.RateLimiter{
			corev1.EventTypeNormal:  flowcontrol.NewTokenBucketRateLimiter(eventsPerSecond, eventBurst),
			corev1.EventTypeWarning: flowcontrol.NewTokenBucketRateLimiter(eventsPerSecond, eventBurst),
		}}
}

// Record implements replica.Host. It never blocks.
func (r *recorder) Record(event replica.Event) {
	o, now, kind := r.config, metav1.Now(), corev1.EventTypeNormal
	if event.Warning {
		kind = corev1.EventTypeWarning
	}
	if o.Events == nil || !r.limits[kind].TryAccept() {
		return
	}
	plan := leases.PlanName(o.Group)
	select {
	case r.queue <- &corev1.Event{
		// Timestamps have a resolution of one second, and ties are listed by name. The exact time in the name keeps
		// them in order.
		ObjectMeta: metav1.ObjectMeta{GenerateName: fmt.Sprintf("%.36s.%x.", o.Group, now.UnixNano())},
		InvolvedObject: corev1.ObjectReference{
			APIVersion: "coordination.k8s.io/v1", Kind: "Lease", Namespace: o.Namespace, Name: plan,
		},
		Source: corev1.EventSource{Component: "kubeshard", Host: o.Identity},
		Type:   kind, Reason: event.Reason, Message: fmt.Sprintf("%s %.800s", o.Identity, event.Message),
		FirstTimestamp: now, LastTimestamp: now, Count: 1,
	}:
	default:
	}
}

// start sends Events until the function that it returns is called. Nothing may be recorded after that.
func (r *recorder) start(logger klog.Logger) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan struct{})
	go func() {
		defer close(done)
		var refusedAt time.Time
		for event := range r.queue {
			if time.Since(refusedAt) < refusalPause {
				continue
			}
			if err := r.send(ctx, event); apierrors.IsForbidden(err) {
				if refusedAt.IsZero() {
					logger.Info("Writing no Events; to have them, grant create on events", "namespace", r.config.Namespace)
				}
				refusedAt = time.Now()
			} else if err != nil {
				logger.V(1).Info("Writing an Event failed", "err", err)
			}
		}
	}()
	return func() {
		defer cancel()
		defer time.AfterFunc(eventTimeout, cancel).Stop()
		close(r.queue)
		<-done
	}
}

func (r *recorder) send(ctx context.Context, event *corev1.Event) error {
	ctx, cancel := context.WithTimeout(ctx, eventTimeout)
	defer cancel()
	_, err := r.config.Events.Events(r.config.Namespace).Create(ctx, event, metav1.CreateOptions{})
	return err
}
