package sharded

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"strings"

	"github.com/kubeshard/kubeshard/internal/group/ownership"
	"github.com/kubeshard/kubeshard/internal/memory"
	"github.com/kubeshard/kubeshard/internal/objectcache"
)

// errStray is the error of a write that the gate refuses.
var errStray = fmt.Errorf("refusing to write, since another replica may own the object: %w", ownership.ErrLeaseLost)

// gate keeps a reconcile that ignores its context from writing after the Lease is lost. A plain manager's process would
// have ended by then.
//
// A request with a context of its own does not show who made it. So while any reconcile outlasts the Lease, every write
// is refused, other than the renewal of leader election's Lease.
type gate struct {
	manager *shardedManager
	next    http.RoundTripper
}

// wrapTransport is for every HTTP client of the manager.
func (m *shardedManager) wrapTransport(next http.RoundTripper) http.RoundTripper {
	return gate{m, objectcache.Transport(memory.Transport(next))}
}

// wrapClient is wrapTransport for a client that the program supplies, which may be nil.
func (m *shardedManager) wrapClient(given *http.Client) *http.Client {
	if given == nil {
		return nil
	}
	wrapped := *given
	if wrapped.Transport == nil {
		wrapped.Transport = http.DefaultTransport
	}
	wrapped.Transport = m.wrapTransport(wrapped.Transport)
	return &wrapped
}

// WrappedRoundTripper lets client-go find the TLS settings and the connections below.
func (g gate) WrappedRoundTripper() http.RoundTripper { return g.next }

func (g gate) RoundTrip(request *http.Request) (*http.Response, error) {
	reads := request.Method == http.MethodGet || request.Method == http.MethodHead
	if reads || !g.manager.started.Load() || strings.HasSuffix(request.URL.Path, "/leases/"+g.manager.leaderLease) {
		return g.next.RoundTrip(request)
	}
	admitter := g.manager.guards.Admitter()
	if admitter.HasStrays() || ownership.Outlived(request.Context()) {
		if request.Body != nil {
			_ = request.Body.Close() // A RoundTripper must, and it has not been read.
		}
		return nil, errStray
	}
	// A request that is waiting for a connection could otherwise be sent long after the Lease is lost.
	ctx, cancel := context.WithCancelCause(request.Context())
	defer context.AfterFunc(admitter.Lost(), func() {
		if admitter.HasStrays() || ownership.Outlived(ctx) {
			cancel(errStray)
		}
	})()
	response, err := g.next.RoundTrip(request.WithContext(ctx))
	if err != nil {
		cancel(nil)
		return nil, err
	}
	if response.StatusCode != http.StatusSwitchingProtocols { // The body of an upgrade is the connection itself.
		response.Body = cancellingBody{response.Body, cancel}
	}
	return response, nil
}

// cancellingBody ends its request's context when it is closed.
type cancellingBody struct {
	io.ReadCloser
	cancel context.CancelCauseFunc
}

func (b cancellingBody) Close() error {
	defer b.cancel(nil)
	return b.ReadCloser.Close()
}
