package workloads

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"sync"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
)

// What an Audit can find.
var (
	ErrTooManyPods = errors.New("a ReplicaSet had more pods than on stock")
	ErrRanTwice    = errors.New("a completion of a Job ran twice")
	ErrSchedule    = errors.New("a CronJob fired twice or skipped")
	ErrOrder       = errors.New("a StatefulSet's pods changed out of order")
)

// Audit judges the controllers by every event of pods and Jobs, in order. It is safe for concurrent use.
type Audit struct {
	mu sync.Mutex
	// pods and peaks count each ReplicaSet's pods, now and at most.
	pods, peaks map[string]int
	completions map[string]bool
	// ready holds each StatefulSet's pods by ordinal.
	ready     map[string]map[int]bool
	lastFired map[string]int
	firings   int
	problems  []error
}

// NewAudit must see the pods and Jobs from their creation.
func NewAudit() *Audit {
	return &Audit{
		pods:        map[string]int{},
		peaks:       map[string]int{},
		completions: map[string]bool{},
		ready:       map[string]map[int]bool{},
		lastFired:   map[string]int{},
	}
}

// numberOf returns the ordinal in the name of a StatefulSet's pod, or the minute in that of a CronJob's Job.
func numberOf(obj metav1.Object) int {
	number, _ := strconv.Atoi(obj.GetName()[strings.LastIndex(obj.GetName(), "-")+1:])
	return number
}

// Observe takes the next event of either watch.
func (a *Audit) Observe(event watch.Event) {
	obj := event.Object.(metav1.Object)
	owner := metav1.GetControllerOf(obj)
	if owner == nil {
		return
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	name := obj.GetNamespace() + "/" + owner.Name
	switch {
	case owner.Kind == "StatefulSet":
		a.observeStateful(name, event.Type, obj.(*corev1.Pod))
	case owner.Kind == "ReplicaSet" && event.Type == watch.Deleted:
		a.pods[name]--
	case event.Type != watch.Added:
	case owner.Kind == "ReplicaSet":
		a.pods[name]++
		a.peaks[name] = max(a.peaks[name], a.pods[name])
	case owner.Kind == "Job":
		completion := name + " index " + obj.GetAnnotations()[batchv1.JobCompletionIndexAnnotation]
		if a.completions[completion] {
			a.problems = append(a.problems, fmt.Errorf("%w: %s", ErrRanTwice, completion))
		}
		a.completions[completion] = true
	case owner.Kind == "CronJob":
		if last, fired := a.lastFired[name]; fired && numberOf(obj) != last+1 {
			a.problems = append(a.problems, fmt.Errorf("%w: %s at minute %d after %d", ErrSchedule, name, numberOf(obj), last))
		}
		a.lastFired[name] = numberOf(obj)
		a.firings++
	}
}

// observeStateful allows a pod to be created once all below it are ready. One may be deleted
// if it is the highest, as in scaling down, or once all above it are ready, as in a rollout.
func (a *Audit) observeStateful(name string, change watch.EventType, pod *corev1.Pod) {
	if a.ready[name] == nil {
		a.ready[name] = map[int]bool{}
	}
	set, ordinal := a.ready[name], numberOf(pod)
	first, end := 0, 0
	switch change {
	case watch.Added:
		end = ordinal
	case watch.Deleted:
		first, end = ordinal+1, slices.Max(append(slices.Collect(maps.Keys(set)), ordinal))+1
	}
	for i := first; i < end; i++ {
		if !set[i] {
			a.problems = append(a.problems, fmt.Errorf("%w: %s: pod %d was %s while %d was not ready",
				ErrOrder, name, ordinal, change, i))
		}
	}
	set[ordinal] = pod.Status.Phase == corev1.PodRunning
	if change == watch.Deleted {
		delete(set, ordinal)
	}
}

// Check returns all that is wrong, given the audit of the same script on stock.
func (a *Audit) Check(stock *Audit) error {
	stock.mu.Lock()
	allowed := maps.Clone(stock.peaks)
	stock.mu.Unlock()
	a.mu.Lock()
	defer a.mu.Unlock()
	problems := slices.Clone(a.problems)
	for _, name := range slices.Sorted(maps.Keys(a.peaks)) {
		if a.peaks[name] > allowed[name] {
			problems = append(problems,
				fmt.Errorf("%w: %s had %d, and not %d", ErrTooManyPods, name, a.peaks[name], allowed[name]))
		}
	}
	return errors.Join(problems...)
}

// Seen says how much an audit rests on.
type Seen struct{ ReplicaSets, Completions, StatefulSets, CronJobs, Firings int }

// Seen counts what has been observed.
func (a *Audit) Seen() Seen {
	a.mu.Lock()
	defer a.mu.Unlock()
	return Seen{len(a.peaks), len(a.completions), len(a.ready), len(a.lastFired), a.firings}
}
