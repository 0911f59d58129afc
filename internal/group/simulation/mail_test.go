package simulation

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"

	"github.com/kubeshard/kubeshard/internal/group/replica"
	"github.com/kubeshard/kubeshard/internal/queue/mailbox"
)

var (
	errLostLetter    = errors.New("a forwarded request was lost")
	errChangedLetter = errors.New("a forwarded request was changed")
	errLeftLease     = errors.New("a Lease with served requests was left")
)

// mailBound is how long after a recovery every letter has been delivered, and its Lease deleted.
const mailBound = 3 * leaseDuration

// posted is a letter that has not been delivered. Its name is its number.
type posted struct {
	mailbox.Letter
	sender *process
	// postedAt and delay are by the true time.
	postedAt, delay time.Duration
	// stored is set once the server has had it. From then on it must outlive its sender.
	stored bool
}

// postOffice is the mailbox.Host of a process. As in a real one, it has a loop of its own.
type postOffice struct {
	*process
	box     *mailbox.Mailbox
	stepDue time.Duration
	hadMail bool
}

func (o *postOffice) Wake() { o.stepIn(100 * time.Microsecond) }

func (o *postOffice) stepIn(delay time.Duration) {
	due := o.now + delay
	if o.stepDue != 0 && o.stepDue <= due {
		return
	}
	o.stepDue = due
	o.whenAwake(delay, func() {
		if o.stepDue != due {
			return
		}
		o.stepDue = 0
		o.stepIn(o.trueTime(o.box.Step().Sub(o.Now())))
		if hasMail := o.box.HasMail(); hasMail != o.hadMail {
			o.hadMail = hasMail
			o.process.Wake()
		}
	})
}

func (o *postOffice) Send(verb replica.Verb, lease *coordinationv1.Lease, done func(*coordinationv1.Lease, error)) {
	o.process.Send(verb, lease, func(result *coordinationv1.Lease, err error) {
		done(result, err)
		o.Wake()
	})
}

func (o *postOffice) WatchMail(sink replica.Sink) (stop func()) {
	return o.startWatch(&watch{label: mailbox.Label, sink: sink, wake: o.Wake})
}

func (o *postOffice) Causes() mailbox.Causes { return nil }
func (o *postOffice) Hear(string)            {}

func (o *postOffice) Judge(l mailbox.Letter) mailbox.Verdict {
	if o.admitter.Owns(l.Point) {
		return mailbox.Take
	}
	return mailbox.Leave
}

// Deliver fails while the cache cannot catch up. As a guard does, it posts a letter again whose range has been lost.
func (o *postOffice) Deliver(letters []mailbox.Letter, _ mailbox.Causes, done func(error)) {
	o.whenAwake(o.latency()+o.callTime[replica.CatchUp]/4, func() {
		defer o.Wake()
		if o.sickness == failsCatchUp {
			done(errSick)
			return
		}
		for _, l := range letters {
			if p := o.undelivered[l.Name]; p != nil && !o.admitter.Owns(l.Point) {
				p.sender, p.stored = o.process, false
				o.box.Post(l)
			} else if p != nil {
				o.receive(p, l)
			}
		}
		done(nil)
	})
}

// receive allows for two clocks that are each up to 8% off.
func (o *postOffice) receive(p *posted, l mailbox.Letter) {
	delete(o.undelivered, l.Name)
	o.lettersDelivered++
	due := o.now
	if l.Due.After(o.Now()) {
		due += o.trueTime(l.Due.Sub(o.Now()))
	}
	if due < p.postedAt+p.delay*84/100 || l.Priority != p.Priority || l.Point != p.Point {
		o.violate(errChangedLetter, "%+v was posted, and %+v is due at %v", p.Letter, l, due)
	}
}

// post forwards a request for a random point.
func (p *process) post() {
	p.lettersPosted++
	letter := &posted{sender: p, postedAt: p.now, Letter: mailbox.Letter{
		Queue: "q", Name: strconv.Itoa(p.lettersPosted), Point: p.rng.Uint64(), Priority: p.rng.IntN(3),
	}}
	if p.chance(0.3) {
		letter.delay = p.upTo(time.Minute)
		letter.Due = p.Now().Add(time.Duration(float64(letter.delay) * p.rate))
	}
	p.undelivered[letter.Name] = letter
	p.mail.box.Post(letter.Letter)
}

// lettersIn returns the undelivered letters that a Lease holds.
func (w *world) lettersIn(lease *coordinationv1.Lease) (letters []*posted) {
	for _, rest := range strings.Split(lease.Annotations[mailbox.Label], `"name":"`)[1:] {
		if name, _, _ := strings.Cut(rest, `"`); w.undelivered[name] != nil {
			letters = append(letters, w.undelivered[name])
		}
	}
	return letters
}

// writeOffDamagedMail forgets the letters in those of some Leases that have been changed since.
func (w *world) writeOffDamagedMail(before map[string]*coordinationv1.Lease) {
	for name, lease := range before {
		if w.server.leases[name] != lease {
			for _, p := range w.lettersIn(lease) {
				delete(w.undelivered, p.Name)
			}
		}
	}
}

// checkMail returns an error while a letter or its Lease is left. Only a sender's end before it has stored a letter, or
// damage to the letter's Lease, may lose one.
func (w *world) checkMail() error {
	maps.DeleteFunc(w.undelivered, func(_ string, p *posted) bool { return !p.stored && p.sender.ended })
	if len(w.undelivered) > 0 {
		return fmt.Errorf("%w: %v", errLostLetter, slices.Sorted(maps.Keys(w.undelivered)))
	}
	for _, name := range w.server.names() {
		if w.server.leases[name].Labels[mailbox.Label] != "" {
			return fmt.Errorf("%w: %s", errLeftLease, name)
		}
	}
	return nil
}
