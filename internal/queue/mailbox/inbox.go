package mailbox

import (
	"maps"
	"slices"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/kubeshard/kubeshard/internal/group/replica"
)

const (
	// Lifetime is how long a letter may be Homeless before it is dropped.
	Lifetime = 10 * time.Minute
	// rejudgePeriod is how often letters are judged when nothing is known to have changed.
	rejudgePeriod = 5 * time.Second
	// A replica serves its letters at once, and takes them out of a shared Lease after a random part of stagger. All
	// replicas see that Lease at the same moment, and their updates would otherwise conflict.
	stagger = time.Second
)

// inbox is the Leases that the watch shows. It is that watch's Sink.
type inbox struct {
	// stop is nil unless the watch runs.
	stop    func()
	parcels map[string]*parcel
}

// A parcel is one Lease with letters or a notice.
type parcel struct {
	lease  *coordinationv1.Lease
	seenAt time.Time
	// letters and causes are those of the version read, which may be older than lease.
	read    *coordinationv1.Lease
	letters map[string]Letter
	causes  Causes
	// taken holds the texts of the letters that have been delivered here, or have expired.
	taken sets.Set[string]

	// busy is set while a delivery or a write is under way.
	busy bool
	// rewriteAt is zero unless a write is planned.
	judgeAt, rewriteAt time.Time
}

func (in *inbox) Replace(list []*coordinationv1.Lease, now time.Time) {
	listed := sets.New[string]()
	for _, lease := range list {
		listed.Insert(lease.Name)
		in.Put(lease, now)
	}
	maps.DeleteFunc(in.parcels, func(name string, _ *parcel) bool { return !listed.Has(name) })
}

func (in *inbox) Put(lease *coordinationv1.Lease, now time.Time) {
	if in.parcels[lease.Name] == nil {
		in.parcels[lease.Name] = &parcel{seenAt: now, taken: sets.New[string]()}
	}
	in.parcels[lease.Name].lease = lease
}

func (in *inbox) Remove(lease *coordinationv1.Lease, _ time.Time) { delete(in.parcels, lease.Name) }

func (in *inbox) isIdle() bool {
	for _, p := range in.parcels {
		if p.busy {
			return false
		}
	}
	return true
}

func (m *Mailbox) collect(o orders) {
	in := &m.inbox
	switch {
	case o.listen && in.stop == nil:
		in.parcels = map[string]*parcel{}
		in.stop = m.host.WatchMail(in)
	case !o.listen && in.stop != nil:
		in.stop()
		*in = inbox{}
	}
	for _, name := range slices.Sorted(maps.Keys(in.parcels)) {
		p := in.parcels[name]
		if p.read != p.lease {
			m.read(p)
		}
		if o.recheck {
			p.judgeAt = m.now
		}
		if !p.busy && !o.closing && m.isDue(p.judgeAt) {
			m.judge(p)
		}
		if !p.busy {
			m.rewrite(p, o.closing)
		}
	}
}

func (m *Mailbox) read(p *parcel) {
	p.read = p.lease
	if notice := p.lease.Annotations[noticeAnnotation]; notice != "" {
		m.host.Hear(notice)
		return
	}
	var err error
	if p.letters, p.causes, err = decode(p.lease, p.seenAt); err != nil {
		m.logger.Error(err, "Ignoring a Lease whose requests cannot be read; delete it", "lease", p.lease.Name)
	}
}

// judge delivers this replica's letters, and drops those that have been homeless for too long.
func (m *Mailbox) judge(p *parcel) {
	p.judgeAt = m.now.Add(rejudgePeriod)
	m.isDue(p.judgeAt)
	var texts []string
	var mine, expired []Letter
	for _, text := range slices.Sorted(maps.Keys(p.letters)) {
		if p.taken.Has(text) {
			continue
		}
		switch l := p.letters[text]; m.host.Judge(l) {
		case Take:
			texts, mine = append(texts, text), append(mine, l)
		case Homeless:
			if m.now.Sub(p.seenAt) > Lifetime {
				expired = append(expired, l)
				p.taken.Insert(text)
			}
		}
	}
	if len(expired) > 0 {
		m.logger.Error(nil, "Dropping forwarded requests that no replica has taken", "after", Lifetime,
			"requests", len(expired), "queue", expired[0].Queue, "namespace", expired[0].Namespace, "name", expired[0].Name)
	}
	if len(mine) == 0 {
		return
	}
	p.busy = true
	m.host.Deliver(mine, p.causes, func(err error) {
		p.busy = false
		if err == nil {
			p.taken.Insert(texts...)
		} else {
			m.logger.Error(err, "Forwarded requests are waiting for the cache")
		}
	})
}

// rewrite takes the letters that have been delivered here out of their Lease.
func (m *Mailbox) rewrite(p *parcel, closing bool) {
	if len(p.taken) == 0 {
		return
	}
	left := slices.DeleteFunc(slices.Sorted(maps.Keys(p.letters)), p.taken.Has)
	if len(left) == len(p.letters) {
		return
	}
	if p.rewriteAt.IsZero() {
		if p.rewriteAt = m.now; len(left) > 0 && !closing {
			p.rewriteAt = m.now.Add(time.Duration(m.host.Random() % uint64(stagger)))
		}
	}
	if !m.isDue(p.rewriteAt) {
		return
	}
	verb, lease := replica.Delete, p.lease.DeepCopy()
	if len(left) > 0 {
		verb = replica.Update
		setLetters(lease, left, m.Compress)
	}
	p.busy = true
	m.host.Send(verb, lease, func(_ *coordinationv1.Lease, err error) {
		// Whatever the outcome, the watch will show whether there is more to do by then.
		p.busy, p.rewriteAt = false, m.host.Now().Add(retryPause+time.Duration(m.host.Random()%uint64(stagger)))
		if err != nil && !apierrors.IsConflict(err) && !apierrors.IsNotFound(err) {
			m.logger.Error(err, "Taking served requests out of their Lease failed; trying again", "lease", lease.Name)
		}
	})
}
