package simulation

import (
	"errors"
	"maps"
	"slices"
	"strconv"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/validation"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/kubeshard/kubeshard/internal/group/leases"
	"github.com/kubeshard/kubeshard/internal/group/replica"
)

const group = "g"

var resource = coordinationv1.Resource("leases")

// server is the API server's order of writes. No stored Lease is ever changed.
type server struct {
	*world
	leases   map[string]*coordinationv1.Lease
	revision uint64
	watches  []*watch
	down     bool
	// held are the requests that are under way for longer than their senders wait.
	held []func()

	renewals, planWrites, delivered int
}

func (s *server) names() []string { return slices.Sorted(maps.Keys(s.leases)) }

func (s *server) serve(verb replica.Verb, sent *coordinationv1.Lease) (*coordinationv1.Lease, error) {
	old := s.leases[sent.Name]
	if err := validation.ValidateAnnotationsSize(sent.Annotations); err != nil && verb != replica.Get {
		return nil, apierrors.NewBadRequest(err.Error())
	}
	switch {
	case verb == replica.Create && old != nil:
		return nil, apierrors.NewAlreadyExists(resource, sent.Name)
	case verb == replica.Create:
		return s.store(sent), nil
	case verb == replica.Update && old == nil:
		return nil, apierrors.NewConflict(resource, sent.Name, errors.New("the UID is not there"))
	case old == nil:
		return nil, apierrors.NewNotFound(resource, sent.Name)
	case verb == replica.Get:
		return old, nil
	case old.UID != sent.UID || old.ResourceVersion != sent.ResourceVersion:
		return nil, apierrors.NewConflict(resource, sent.Name, errors.New("it has been modified"))
	case verb == replica.Update:
		return s.store(sent), nil
	default:
		s.remove(sent.Name)
		return nil, nil
	}
}

func (s *server) stamp(lease *coordinationv1.Lease) *coordinationv1.Lease {
	s.revision++
	stamped := *lease
	stamped.ResourceVersion = strconv.FormatUint(s.revision, 10)
	return &stamped
}

func (s *server) store(sent *coordinationv1.Lease) *coordinationv1.Lease {
	old, lease := s.leases[sent.Name], s.stamp(sent)
	if old == nil {
		lease.UID, lease.CreationTimestamp = types.UID(lease.ResourceVersion), metav1.Unix(int64(s.now/time.Second), 0)
	}
	if s.leases == nil {
		s.leases = map[string]*coordinationv1.Lease{}
	}
	s.leases[lease.Name] = lease
	for _, letter := range s.lettersIn(lease) {
		letter.stored = true
	}
	switch lease.Name {
	case leases.PlanName(group):
		s.planWrites++
	case leases.BulletinName(group):
	default:
		s.renewals++
	}
	for _, w := range s.watches {
		if w.selects(lease) {
			w.send(func(now time.Time) { w.sink.Put(lease, now) })
		} else if old != nil && w.selects(old) {
			w.send(func(now time.Time) { w.sink.Remove(lease, now) })
		}
	}
	return lease
}

func (s *server) remove(name string) {
	last := s.stamp(s.leases[name])
	delete(s.leases, name)
	for _, w := range s.watches {
		if w.selects(last) {
			w.send(func(now time.Time) { w.sink.Remove(last, now) })
		}
	}
}

// releaseHeld lets some of the late requests arrive, in any order.
func (s *server) releaseHeld(each float64) {
	held := s.held
	s.held = nil
	s.rng.Shuffle(len(held), func(i, j int) { held[i], held[j] = held[j], held[i] })
	for _, arrive := range held {
		if s.chance(each) {
			arrive()
		} else {
			s.held = append(s.held, arrive)
		}
	}
}

// watch is a Reflector: a list, then events in order, and another list after it breaks.
type watch struct {
	*process
	// It selects by one of name and label. wake is that of the loop which it serves.
	name, label string
	sink        replica.Sink
	wake        func()
	// connection counts the breaks. What was under way at one is lost.
	connection int
	open       bool
	stopped    bool
	lastDue    time.Duration
	// underWay keeps the events in order, which their timers do not if a pause is made longer.
	underWay []func(now time.Time)
}

func (w *watch) selects(lease *coordinationv1.Lease) bool {
	if w.name == "" {
		return lease.Labels[w.label] == group
	}
	return lease.Name == w.name
}

func (w *watch) send(deliver func(now time.Time)) {
	if !w.open {
		return
	}
	w.server.delivered++
	connection := w.connection
	w.lastDue = max(w.lastDue, w.now+w.latency()+w.watchLag)
	w.underWay = append(w.underWay, deliver)
	w.whenAwake(w.lastDue-w.now, func() {
		if w.connection == connection {
			next := w.underWay[0]
			w.underWay = w.underWay[1:]
			next(w.Now())
			w.wake()
		}
	})
}

func (w *watch) reconnect() {
	w.connection++
	w.open, w.lastDue, w.underWay = false, 0, nil
	connection := w.connection
	w.after(w.latency(), func() { w.list(connection) })
}

func (w *watch) list(connection int) {
	if w.stopped || w.connection != connection {
		return
	}
	if w.server.down || w.network == cutOff || w.network == deaf {
		w.after(time.Second+w.upTo(time.Second), func() { w.list(connection) })
		return
	}
	var list []*coordinationv1.Lease
	names := []string{w.name}
	if w.name == "" {
		names = w.server.names()
	}
	for _, name := range names {
		if lease := w.server.leases[name]; lease != nil && w.selects(lease) {
			list = append(list, lease)
		}
	}
	w.open = true
	w.server.delivered += len(list)
	w.send(func(now time.Time) { w.sink.Replace(list, now) })
}

func (w *watch) stop() {
	w.connection++
	w.open, w.stopped = false, true
	w.server.watches = slices.DeleteFunc(w.server.watches, func(other *watch) bool { return other == w })
}
