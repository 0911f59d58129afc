package objectcache

import (
	"context"
	"net/http"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	toolscache "k8s.io/client-go/tools/cache"

	"github.com/kubeshard/kubeshard/internal/keyspace"
)

// controller-runtime gives each informer a ListerWatcher that hides its namespace and selectors, and that overwrites
// the caller's field selector. Only the HTTP request shows what it really asks for, whichever options or custom cache
// that came from. So an informer's requests are read, and added to, in the transport.

// selection is what one informer asks the server for.
type selection struct{ namespace, labels, fields string }

// amendment is in the context of an informer's request.
type amendment struct {
	part *part
	// fields is a field selector to add to the informer's own.
	fields string
}

type amendmentKey struct{}

func (p *part) amended(lw toolscache.ListerWatcherWithContext) toolscache.ListerWatcherWithContext {
	return &toolscache.ListWatch{
		ListWithContextFunc: func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
			ctx = context.WithValue(ctx, amendmentKey{}, amendment{p, options.FieldSelector})
			options.FieldSelector = ""
			return lw.ListWithContext(ctx, options)
		},
		WatchFuncWithContext: func(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
			return lw.WatchWithContext(context.WithValue(ctx, amendmentKey{}, amendment{part: p}), options)
		},
	}
}

// Transport wraps that of a cache. It passes all other requests on unchanged.
func Transport(next http.RoundTripper) http.RoundTripper { return amendingTransport{next} }

type amendingTransport struct{ next http.RoundTripper }

// WrappedRoundTripper lets client-go find the TLS settings and the connections below.
func (t amendingTransport) WrappedRoundTripper() http.RoundTripper { return t.next }

func (t amendingTransport) RoundTrip(request *http.Request) (*http.Response, error) {
	a, isOurs := request.Context().Value(amendmentKey{}).(amendment)
	if !isOurs {
		return t.next.RoundTrip(request)
	}
	// The amendment is taken out, in case the transport has been wrapped twice.
	request = request.Clone(context.WithValue(request.Context(), amendmentKey{}, nil))
	query := request.URL.Query()
	own := selection{labels: query.Get("labelSelector"), fields: query.Get("fieldSelector")}
	if path := strings.Split(request.URL.Path, "/"); len(path) > 3 && path[len(path)-3] == "namespaces" {
		own.namespace = path[len(path)-2]
	}
	a.part.selection.Store(&own)
	if a.fields != "" {
		query.Set("fieldSelector", strings.TrimPrefix(own.fields+","+a.fields, ","))
	}
	if query.Has("watch") && query.Has("shardSelector") && a.part.Feed.Source.ObjectsMove() {
		query.Set(keyspace.MovesParameter, "true")
	}
	request.URL.RawQuery = query.Encode()
	return t.next.RoundTrip(request)
}
