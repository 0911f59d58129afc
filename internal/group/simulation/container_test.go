package simulation

import (
	"fmt"
	"slices"
	"time"

	"github.com/kubeshard/kubeshard/internal/group/load"
	"github.com/kubeshard/kubeshard/internal/group/replica"
	"github.com/kubeshard/kubeshard/internal/memory"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

const (
	// idleMemory is what a process needs with no objects, as a fraction of its limit.
	idleMemory = 0.1
	// A cache loads loadRate of the limit in each loadTick.
	loadRate, loadTick = 0.02, 10 * time.Millisecond
)

// container is the memory of a process, in the unit of the workload's sizes.
type container struct {
	// limit is zero if there is none.
	limit float64
	// hidden is how much memory the process cannot see, for each unit that it can.
	hidden float64
	// whole is the part of the limit that types take which are cached whole.
	whole float64
	// loaded is by the index of a key.
	loaded  []float64
	filling bool
	// onKill is the kubelet.
	onKill func()
}

// holding gives a process the limit at which it has room for that part of the workload.
func holding(part float64) func(*process, *replica.Config) {
	return func(p *process, _ *replica.Config) {
		p.workload.each(shard.All(), func(i int) { p.limit += part * p.workload.size(i) / (memory.Ceiling - idleMemory) })
		p.loaded = make([]float64, len(p.workload.points))
	}
}

func (l *workload) size(i int) float64 { return l.loads[i] + l.secrets[i] }

func (p *process) objectMemory() (used float64) {
	p.workload.each(p.cached, func(i int) { used += p.loaded[i] / p.limit })
	return used
}

// Reserve has nothing to do, since only live memory kills a simulated process.
func (*process) Reserve(float64) {}

func (p *process) Memory() memory.Use {
	if p.limit == 0 {
		return memory.Use{}
	}
	used := idleMemory + p.whole + p.objectMemory()
	return memory.Use{Live: used, AtMost: min(2*used, 1)}
}

func (p *process) hasLoaded(ranges shard.Set) bool {
	loaded := true
	p.workload.each(ranges, func(i int) { loaded = loaded && (p.limit == 0 || p.loaded[i] >= p.workload.size(i)) })
	return loaded
}

// fill drops what is no longer cached, and goes on loading the rest until it is all there or the process is killed.
func (p *process) fill() {
	for i, size := range p.loaded {
		if size > 0 && !p.cached.Contains(p.workload.points[i]) {
			p.loaded[i] = 0
		}
	}
	if p.filling || p.hasLoaded(p.cached) {
		return
	}
	p.filling = true
	p.whenAwake(loadTick, func() {
		p.filling = false
		page := loadRate * p.limit
		if p.Memory().Live > memory.Danger {
			page = 0 // This is the memory.Brake.
		}
		p.workload.each(p.cached, func(i int) {
			lacking := p.workload.size(i) - p.loaded[i]
			if lacking <= page {
				p.loaded[i], page = p.workload.size(i), page-max(lacking, 0)
			} else {
				p.loaded[i], page = p.loaded[i]+page, 0
			}
		})
		if idleMemory+p.whole+(1+p.hidden)*p.objectMemory() <= 1 {
			p.fill()
			return
		}
		p.note("%s is killed for its memory", p.Identity)
		p.kills++
		p.kill()
		if p.onKill != nil {
			p.onKill()
		}
	})
}

func (p *process) Survey(extent load.Extent, done func(load.Survey)) {
	var survey load.Survey
	if p.Key == shard.Namespace {
		survey = load.Survey{}
		for i, point := range p.workload.points {
			if extent != load.Owned || p.owned().Contains(point) {
				survey[point] = load.Namespace{Name: fmt.Sprint("key-", i), Objects: p.workload.loads[i]}
			}
		}
	}
	p.later(200*time.Millisecond, func() { done(survey) })
}

// startPod starts a process that a kubelet restarts when it is killed: at once, and then with a back-off that doubles.
func (w *world) startPod(identity string, changes ...func(*process, *replica.Config)) *process {
	const firstBackOff, longestBackOff = 10 * time.Second, 5 * time.Minute
	var start func(backOff time.Duration) *process
	start = func(backOff time.Duration) *process {
		p := w.start(append(slices.Clone(changes), named(identity))...)
		p.onKill = func() {
			w.after(time.Second+backOff, func() { start(min(max(2*backOff, firstBackOff), longestBackOff)) })
		}
		return p
	}
	return start(0)
}
