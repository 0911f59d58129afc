package library

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/kubeshard/kubeshard/pkg/shard"
	"github.com/kubeshard/kubeshard/test/internal/memserver"
)

// The faults that the differential test finds.
var (
	errMissing   = errors.New("a reconcile is missing, or late")
	errPriority  = errors.New("a request lost its priority")
	errUnasked   = errors.New("a reconcile is early, or has no cause")
	errFalseRead = errors.New("a read is wrong")
	errStaleRead = errors.New("an owner missed the last owner's write")
	errOverlap   = errors.New("two replicas work on one object")
)

// absent is the value of an object that does not exist.
const absent = ""

const (
	// A request may be late by promptTime and the lag. It may be later by mailTime if it is forwarded, by handoffTime if
	// the group is changing, and by crashTime if its owner has died.
	promptTime, mailTime   = time.Second / 2, 3500 * time.Millisecond
	handoffTime, crashTime = 8 * time.Second, 30 * time.Second
	// bookmarkTime is how long a stock server may take to send the bookmark that a loan or a gain waits for.
	bookmarkTime = 2 * time.Second
	// A stock server leaves that bookmark out if the last write anywhere was another shard's object of the type. A
	// forwarded request's watch is opened after barrierDelay, and again after missedBookmark.
	barrierDelay, missedBookmark = time.Second / 4, 3 * time.Second
	// For repeatTime, a replica that gains an object may serve a request again that its last owner has served.
	repeatTime = time.Minute
)

// journal is what happened in a run.
type journal struct {
	began         time.Time
	actions       map[reconcile.Request][]action
	upsets, moves []upset
	// truth holds the values of each object, by its name.
	truth map[string][]state
	// visits is by whether the manager is the plain one.
	visits     map[bool][]*visit
	signatures int
}

func newJournal() journal {
	return journal{
		began: time.Now(), actions: map[reconcile.Request][]action{}, truth: map[string][]state{},
		visits: map[bool][]*visit{},
	}
}

type action struct {
	kind string
	at   time.Time
	// forwarded is set if only one replica hears of it, and outlivesOwner if some other replica than the owner does.
	forwarded, outlivesOwner bool
	// repeated is set if every replica hears of it, and none is told that the others do. So each forwards the request.
	repeated bool
	// home, if set, is the namespace whose owner alone is sure to hear of it.
	home string
}

// An upset happens to the group. For a crash, orphans are the victim's objects and safe those of the others. If
// replicas own namespaces, the others have safeHomes.
type upset struct {
	kind          string
	at            time.Time
	orphans, safe []reconcile.Request
	safeHomes     []string
}

func (u upset) isJoin() bool { return u.kind == "join" }

type state struct {
	since time.Time
	value string
}

// A visit is one reconcile.
type visit struct {
	parent            reconcile.Request
	at, readAt, ended time.Time
	by, priority      int
	reads             map[string]string
	signed            string
}

// ownReads leaves out the objects of other families, and the ledger.
func (v *visit) ownReads() map[string]string {
	own := maps.Clone(v.reads)
	maps.DeleteFunc(own, func(name, value string) bool {
		return value == absent || name != v.parent.Name && !strings.HasSuffix(name, "-"+v.parent.Name) ||
			strings.HasPrefix(name, "ledger-")
	})
	return own
}

func (r *run) judge() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.visits[true]) < 2*families {
		return fmt.Errorf("the plain manager reconciled only %d times", len(r.visits[true]))
	}
	r.upsets = append(r.upsets, r.moves...)
	for _, parent := range r.parents {
		of := func(plain bool) []*visit {
			visits := slices.DeleteFunc(slices.Clone(r.visits[plain]), func(v *visit) bool { return v.parent != parent })
			return slices.SortedStableFunc(slices.Values(visits), func(a, b *visit) int { return a.at.Compare(b.at) })
		}
		control, subject := of(true), of(false)
		err := errors.Join(r.checkReads(control), r.checkReads(subject), r.checkSuccession(subject))
		if !r.LongWork || parent != r.parents[0] {
			err = errors.Join(err, r.checkServed(control, subject), r.checkCauses(control, subject),
				r.checkOrphan(parent, subject))
		}
		if err != nil && strings.Contains(err.Error(), *lookFor) {
			return fmt.Errorf("%s: %w\n%s", parent.Name, err, r.history(parent))
		}
	}
	return nil
}

func (r *run) fault(kind error, at time.Time) error {
	return fmt.Errorf("%w, at %.3f", kind, at.Sub(r.began).Seconds())
}

// upsetIn returns the upsets between two times.
func (r *run) upsetIn(from, to time.Time) []upset {
	return slices.DeleteFunc(slices.Clone(r.upsets), func(u upset) bool { return u.at.Before(from) || u.at.After(to) })
}

// hasWriteIn reports whether an object was written after one time, and no later than another.
func (r *run) hasWriteIn(from, to time.Time) bool {
	isIn := func(at time.Time) bool { return at.After(from) && !at.After(to) }
	for _, states := range r.truth {
		if slices.ContainsFunc(states, func(s state) bool { return isIn(s.since) }) {
			return true
		}
	}
	return slices.ContainsFunc(r.visits[false], func(v *visit) bool { return isIn(v.readAt) }) // It signs the ledger.
}

// handoffsLast returns for how long after an upset ranges may be changing hands.
func (r *run) handoffsLast() time.Duration {
	if r.LongWork {
		return crashTime + longWork
	}
	return crashTime
}

// causeOf returns the latest action on a family before a time.
func (r *run) causeOf(v *visit) (cause action) {
	for _, a := range r.actions[v.parent] {
		if !a.at.After(v.at) {
			cause = a
		}
	}
	return cause
}

// allowance returns how late the replicas may be with one of the plain manager's reconciles. They may lose it in a
// crash, as a plain manager does with its queue.
func (r *run) allowance(want *visit) (late time.Duration, mayBeLost bool) {
	cause := r.causeOf(want)
	late = promptTime + 2*r.Lag // A watch that is opened again loses what was on its way.
	if cause.forwarded {
		late += mailTime + r.Lag
		if r.Server == memserver.Stock && r.hasWriteIn(cause.at, cause.at.Add(barrierDelay)) {
			late += missedBookmark
		}
	}
	// It may be queued behind a reconcile that waits for a namespace which it has just borrowed.
	if r.ByNamespace && slices.ContainsFunc(r.visits[false], func(v *visit) bool {
		return v.parent == want.parent && v.at.Before(want.at) && v.readAt.After(want.at)
	}) {
		late += bookmarkTime
	}
	// A newcomer may be made to stand by for a while, in case it replaces another. A move is noted only once the next
	// owner has synced, and a predicate that reads the gained objects holds its watch up before that.
	end := want.at.Add(late)
	if r.ByNamespace && r.SlowPredicate {
		end = end.Add(bookmarkTime)
	}
	if len(r.upsetIn(cause.at.Add(-r.handoffsLast()), end)) > 0 {
		late += handoffTime + 4*r.Lag
		if r.Server == memserver.Stock { // Each further upset opens the watch again, and the wait for a bookmark starts over.
			late += (bookmarkTime + r.Lag) * time.Duration(len(r.upsetIn(cause.at, want.at.Add(late))))
		}
	}
	from := cause.at.Add(-crashTime)
	if cause.kind == "an alarm" {
		from = r.began // It may have been waiting in any replica that has crashed since.
	}
	for _, u := range r.upsetIn(from, want.at.Add(late)) {
		if u.kind != "crash" {
			continue
		}
		late += crashTime
		ownerLives := slices.Contains(u.safe, want.parent) && !cause.forwarded
		// Under the UID key, no other replica knows where an object of the victim's lies.
		othersHaveIt := cause.outlivesOwner && cause.at.After(u.at) && r.Key != shard.UID
		// A replica that joins later has only an initial list, as a plain manager's successor has.
		if slices.ContainsFunc(r.upsetIn(cause.at.Add(-time.Second), u.at.Add(crashTime)), upset.isJoin) {
			othersHaveIt = othersHaveIt && cause.forwarded
		}
		mayBeLost = mayBeLost || !ownerLives && !othersHaveIt
	}
	return late, mayBeLost
}

// homeHasDied reports whether a crash kept the one replica that was to hear of an action from doing so. An initial list
// then stands in for the event, with its own time and priority, as it does when a plain manager has crashed.
func (r *run) homeHasDied(a action) bool {
	return a.home != "" && slices.ContainsFunc(r.upsetIn(a.at.Add(-crashTime), a.at), func(u upset) bool {
		return u.kind == "crash" && !slices.Contains(u.safeHomes, a.home)
	})
}

// checkServed finds each of the plain manager's reconciles among those of the replicas: no earlier, with no lower a
// priority, and with the same view of the family.
func (r *run) checkServed(control, subject []*visit) error {
	for _, want := range control {
		late, mayBeLost := r.allowance(want)
		earliest, priority := want.at.Add(-promptTime), want.priority
		if cause := r.causeOf(want); r.homeHasDied(cause) {
			earliest, priority = cause.at, handler.LowPriority
			mayBeLost = mayBeLost || want.reads[want.parent.Name] == absent // No initial list has it.
		}
		matches := slices.DeleteFunc(slices.Clone(subject), func(v *visit) bool {
			return v.readAt.Before(earliest) || v.at.After(want.at.Add(late))
		})
		switch {
		case mayBeLost, want.at.Before(r.began.Add(crashTime)) && len(subject) > 0: // A new group waits for a Lease's time.
		case len(matches) == 0:
			return r.fault(errMissing, want.at)
		case !slices.ContainsFunc(matches, func(v *visit) bool { return r.sawAsMuch(v, want) }):
			return r.fault(errFalseRead, want.at)
		case matches[0].by != matches[len(matches)-1].by && matches[0].priority == handler.LowPriority:
			// The request may have come just as a gain's had left the queue, and so have been served with it.
		case !slices.ContainsFunc(matches, func(v *visit) bool { return v.priority >= priority }):
			return r.fault(errPriority, want.at)
		}
	}
	return nil
}

// sawAsMuch allows for a family that has changed again since the plain manager's reconcile.
func (r *run) sawAsMuch(v, want *visit) bool {
	for name, states := range r.truth {
		changed := states[len(states)-1].since.After(want.at) && slices.ContainsFunc(states, func(s state) bool {
			return s.since.After(want.at) && !s.since.After(v.readAt)
		})
		if changed && strings.HasSuffix(name, want.parent.Name) {
			return true
		}
	}
	return maps.Equal(v.ownReads(), want.ownReads())
}

// checkCauses allows a reconcile that the plain manager has not just made only after a change of the group. It must
// then have the priority of an initial list, unless it repeats a recent request or has merged with a delayed one.
func (r *run) checkCauses(control, subject []*visit) error {
	for _, v := range subject {
		var matches, repeats bool
		for _, want := range control {
			late, _ := r.allowance(want)
			if r.causeOf(want).repeated {
				late += mailTime + r.Lag
			}
			after := v.at.Sub(want.at)
			matches = matches || after >= -promptTime && after <= late
			repeats = repeats || after >= -longestDelay && after <= repeatTime+crashTime
		}
		gained := len(r.upsetIn(v.at.Add(-r.handoffsLast()-handoffTime), v.at)) > 0
		if !matches && (!gained || r.OwnQueue && v.priority > handler.LowPriority && !repeats) {
			return r.fault(errUnasked, v.at)
		}
	}
	return nil
}

// checkOrphan wants a reconcile of each object that a crash has left, as after a plain manager's restart.
func (r *run) checkOrphan(parent reconcile.Request, subject []*visit) error {
	for _, u := range r.upsets {
		end := u.at.Add(crashTime + handoffTime*time.Duration(len(r.upsetIn(u.at, u.at.Add(crashTime)))))
		if slices.Contains(u.orphans, parent) && !r.wasEver(parent.Name, absent, u.at.Add(-r.Lag), end) &&
			!slices.ContainsFunc(subject, func(v *visit) bool { return v.at.After(u.at) && v.at.Before(end) }) {
			return r.fault(errMissing, u.at)
		}
	}
	return nil
}

// wasEver reports whether an object had a value at some moment between two times.
func (r *run) wasEver(name, value string, from, to time.Time) bool {
	states := append([]state{{value: absent}}, r.truth[name]...)
	for i, s := range states {
		if s.value == value && !s.since.After(to) && (i == len(states)-1 || !states[i+1].since.Before(from)) {
			return true
		}
	}
	return false
}

// checkReads wants each value to have been true within the time by which a cache may be behind.
func (r *run) checkReads(visits []*visit) error {
	for _, v := range visits {
		behind := 2 * r.Lag
		if len(r.upsetIn(v.at.Add(-crashTime), v.readAt)) > 0 {
			behind += r.Lag + promptTime
		}
		for name, value := range v.reads {
			if !strings.HasPrefix(name, "ledger-") && !r.wasEver(name, value, v.at.Add(-behind), v.readAt) {
				return fmt.Errorf("%w: %s is not %q", r.fault(errFalseRead, v.at), name, value)
			}
		}
	}
	return nil
}

// checkSuccession wants each new owner to start after the last has ended, and to see what that one wrote. Under the UID
// key a name has no one owner while it passes from one object to another.
func (r *run) checkSuccession(visits []*visit) error {
	for i, v := range visits[min(1, len(visits)):] {
		last, name := visits[i], v.parent.Name
		switch {
		case last.by == v.by, r.Key == shard.UID && r.wasEver(name, absent, last.at.Add(-quietTime), v.ended):
		case v.at.Before(last.ended):
			return r.fault(errOverlap, v.at)
		case len(v.reads["ledger-"+name]) <= len(last.signed) && v.reads["ledger-"+name] < last.signed:
			return r.fault(errStaleRead, v.at)
		}
	}
	return nil
}
