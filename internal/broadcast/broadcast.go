// Package broadcast lets goroutines wait for a change and for a context at once, which sync.Cond cannot do.
package broadcast

import "sync"

// Signal wakes all who wait on it. Its zero value is ready, and it costs no allocation while nobody waits.
type Signal struct {
	mu   sync.Mutex // guards next; no other lock is taken under it
	next chan struct{}
}

// Next returns a channel that is closed by the next Notify. Take it before testing the condition that is waited for.
func (s *Signal) Next() <-chan struct{} {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.next == nil {
		s.next = make(chan struct{})
	}
	return s.next
}

// Notify is called after each change.
func (s *Signal) Notify() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.next != nil {
		close(s.next)
		s.next = nil
	}
}
