package coordinator

import (
	"github.com/kubeshard/kubeshard/internal/group/replica"
)

// These methods of the host do something only if the Cache is an adapter's, which knows the program's types and
// watches.

func (h *host) Watches() []string {
	if adapter := h.guards.Host(); adapter != nil {
		return adapter.Watches()
	}
	return nil
}

// tellAdapter passes on what the group knows of unheard events.
func (h *host) tellAdapter(status replica.Status) {
	adapter := h.guards.Host()
	if adapter == nil {
		return
	}
	if !status.Unwatched.Equal(h.told.Unwatched) {
		adapter.SetUnwatched(status.Unwatched)
	}
	if status.Recovered != h.told.Recovered && !status.Owned.IsEmpty() {
		go adapter.Recover(h.ctx, status.Owned)
	}
	h.told = status
}
