package clientgo

import (
	"sync"
	"time"

	"k8s.io/klog/v2"

	"github.com/kubeshard/kubeshard/internal/stream/holding"
)

// A lister can only wait, so its first read borrows.
var (
	oneNamespace  = holding.Terms{Reads: 1, Idle: time.Hour, Watched: true}
	allNamespaces = holding.Terms{Reads: 1, Idle: holding.Window}
)

func (i *informer) borrow(where holding.Region) error {
	if !i.namespaced || where != holding.Anywhere && i.holding.Read(where, oneNamespace) != holding.Crowded {
		return nil
	}
	if i.holding.Read(holding.Anywhere, allNamespaces) == holding.Lent {
		i.logWhole.Do(func() {
			klog.Background().Info("Caching every object of a sharded type", "type", i.resource(),
				"cause", "a lister's read across namespaces, or in very many",
				"fix", "list in one namespace; if this replica's own objects are enough, read through clientgo.ShardOnly")
		})
	}
	return nil
}

// awaitWholeLoans returns once each other type that is borrowed whole shows every write before the call.
//
// Handlers hear nothing from such a loan. If it were behind, a handler or its work could miss an object there, and no
// later event would set that right. So a change waits for those types before a handler hears of it.
func (i *informer) awaitWholeLoans() {
	var caughtUp []<-chan struct{}
	for _, other := range i.replica.caches.informers() {
		if state := other.holding.State(); other != i && state.Whole && !holding.Anywhere.IsIn(state.Own) {
			caughtUp = append(caughtUp, other.catchUps.join(func() {
				// A broken informer is as far as it will get.
				_ = other.Feed.CatchUp(i.replica.lifetime, i.replica.caches.untilBroken)
			}))
		}
	}
	for _, done := range caughtUp {
		select {
		case <-done:
		case <-i.replica.caches.guards.Hurried():
		}
	}
}

// spacing is the least time between the beginnings of two rounds. It bounds the requests that catching up makes.
const spacing = time.Second

// rounds makes one call at a time, for all who have asked before it began.
type rounds struct {
	mu sync.Mutex // guards last and open; no other lock is taken under it
	// last is closed when the latest round has ended. open is set until that round begins.
	last chan struct{}
	open bool
	// began is when the latest call began. Only the round that is next uses it.
	began time.Time
}

// join returns a channel that is closed once a call that has not begun yet has ended.
func (r *rounds) join(call func()) <-chan struct{} {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.open {
		return r.last
	}
	previous, done := r.last, make(chan struct{})
	r.last, r.open = done, true
	go func() {
		defer close(done)
		if previous != nil {
			<-previous
		}
		time.Sleep(time.Until(r.began.Add(spacing)))
		r.began = time.Now()
		r.mu.Lock()
		r.open = false
		r.mu.Unlock()
		call()
	}()
	return done
}
