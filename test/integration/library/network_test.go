package library

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"path"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/rest"

	. "github.com/kubeshard/kubeshard/test/internal/testenv"
)

// network is a client's load balancer over some servers, with faults.
type network struct {
	servers []apiServer

	mu       sync.Mutex
	requests []call
	// intercept, if set, sees each request first. It may wait, and may answer in the server's place.
	intercept interceptor
	// answered, if set, sees each response before the client does. It may wait, and may change the response.
	answered func(*http.Request, *http.Response)
	// lag, if set, says how long a watch's bytes are under way.
	lag func(*http.Request) time.Duration
}

type call struct {
	method, path string
	query        url.Values
	status       int
	ctx          context.Context
	cancel       context.CancelFunc
}

func (c call) isList() bool { return c.query.Has("limit") }

func newNetwork(t *testing.T, names ...string) *network {
	t.Helper()
	n := &network{}
	for _, name := range names {
		n.servers = append(n.servers, server(t, name))
	}
	return n
}

func (n *network) config() *rest.Config {
	config := n.servers[0].Config()
	config.WarningHandler = rest.NoWarnings{}
	config.Wrap(func(next http.RoundTripper) http.RoundTripper { return balancer{n, next} })
	return config
}

type balancer struct {
	*network
	next http.RoundTripper
}

func (b balancer) RoundTrip(req *http.Request) (resp *http.Response, err error) {
	ctx, cancel := context.WithCancel(req.Context())
	req = req.Clone(ctx)
	b.mu.Lock()
	i := len(b.requests)
	b.requests = append(b.requests,
		call{method: req.Method, path: req.URL.Path, query: req.URL.Query(), ctx: ctx, cancel: cancel})
	intercept, answered := b.intercept, b.answered
	b.mu.Unlock()
	req.URL.Host = b.servers[(i+i/5)%len(b.servers)].Address() // in no step with a client's own cycle
	if intercept != nil {
		resp, err = intercept(req)
	}
	if resp == nil && err == nil {
		resp, err = b.next.RoundTrip(req)
	}
	if err == nil && answered != nil {
		answered(req, resp)
	}
	if err == nil {
		b.mu.Lock()
		defer b.mu.Unlock()
		b.requests[i].status = resp.StatusCode
		if req.URL.Query().Has("watch") {
			resp.Body = b.delayed(req, resp.Body, cancel)
		}
	}
	return resp, err
}

// delayed passes a body on, each piece after the network's lag.
func (n *network) delayed(req *http.Request, body io.ReadCloser, cancel func()) io.ReadCloser {
	type piece struct {
		data []byte
		due  time.Time
		err  error
	}
	pieces := make(chan piece, 4096)
	go func() {
		defer close(pieces)
		defer body.Close()
		for buffer := make([]byte, 32<<10); ; {
			size, err := body.Read(buffer)
			p := piece{slices.Clone(buffer[:size]), time.Now(), err}
			n.mu.Lock()
			if n.lag != nil && err == nil {
				p.due = p.due.Add(n.lag(req))
			}
			n.mu.Unlock()
			pieces <- p
			if err != nil {
				return
			}
		}
	}()
	reader, writer := io.Pipe()
	go func() {
		for p := range pieces {
			select {
			case <-time.After(time.Until(p.due)):
			case <-req.Context().Done():
			}
			_, _ = writer.Write(p.data) // The reader may have gone.
			if p.err != nil {
				writer.CloseWithError(p.err)
			}
		}
	}()
	return closer{reader, cancel}
}

type closer struct {
	io.ReadCloser
	cancel func()
}

func (c closer) Close() error {
	defer c.cancel()
	return c.ReadCloser.Close()
}

// setLag delays what the watches of some resources deliver from now on.
func (n *network) setLag(lag time.Duration, resources ...string) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.lag = func(req *http.Request) time.Duration {
		if slices.Contains(resources, path.Base(req.URL.Path)) {
			return lag
		}
		return 0
	}
}

type interceptor func(*http.Request) (*http.Response, error)

func (n *network) setIntercept(intercept interceptor) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.intercept = intercept
}

// afterEach calls do with each response to a method on a resource.
func (n *network) afterEach(method, resource string, do func(*http.Response)) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.answered = func(req *http.Request, resp *http.Response) {
		if req.Method == method && strings.Contains(req.URL.Path, "/"+resource) {
			do(resp)
		}
	}
}

// disconnect breaks every request in flight.
func (n *network) disconnect() { n.disconnectFrom("") }

// disconnectFrom breaks those whose paths end so.
func (n *network) disconnectFrom(suffix string) {
	for _, c := range n.calls() {
		if strings.HasSuffix(c.path, suffix) {
			c.cancel()
		}
	}
}

func (n *network) calls() []call {
	n.mu.Lock()
	defer n.mu.Unlock()
	return slices.Clone(n.requests)
}

// watching counts the open watches with a label selector.
func (n *network) watching(selector string) (count int) {
	for _, c := range n.calls() {
		if c.query.Has("watch") && c.query.Get("labelSelector") == selector && c.ctx.Err() == nil {
			count++
		}
	}
	return count
}

func leaseIn(t *testing.T, req *http.Request) *coordinationv1.Lease {
	return Must(runtime.Decode(scheme.Codecs.UniversalDeserializer(),
		Must(io.ReadAll(req.Body))(t)))(t).(*coordinationv1.Lease)
}

func failure(code int, reason metav1.StatusReason) *http.Response {
	body := fmt.Sprintf(
		`{"kind":"Status","apiVersion":"v1","status":"Failure","reason":%[1]q,"message":%[1]q,"code":%[2]d}`, reason, code)
	return &http.Response{
		StatusCode: code,
		Header:     http.Header{"Content-Type": {"application/json"}},
		Body:       io.NopCloser(bytes.NewBufferString(body)),
	}
}

func expired() *http.Response { return failure(http.StatusGone, metav1.StatusReasonExpired) }

// refuse answers as RBAC would to a client with no rights on the paths that end so.
func refuse(suffix string) interceptor {
	return func(req *http.Request) (*http.Response, error) {
		if strings.HasSuffix(req.URL.Path, suffix) {
			return failure(http.StatusForbidden, metav1.StatusReasonForbidden), nil
		}
		return nil, nil
	}
}
