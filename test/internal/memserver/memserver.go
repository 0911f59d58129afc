// Package memserver is an API server in memory, for tests that run on fake time under testing/synctest. It has no
// socket: a client reaches it as an http.RoundTripper.
//
// It models what the library depends on: revisions and their history, selectors, paging, bookmarks and shards. It has
// no admission, garbage collector, compaction or server-side apply. The tests in integration/model hold it to the real
// servers.
package memserver

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"strings"
	"sync"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/rest"

	"github.com/kubeshard/kubeshard/internal/broadcast"
)

// Kind says which real server is modelled.
type Kind string

// Patched is this project's server, and Stock is upstream's v1.38.
const (
	Patched Kind = "patched"
	Stock   Kind = "stock"
)

// Server is safe for concurrent use. It starts no goroutines.
type Server struct {
	kind    Kind
	changed broadcast.Signal

	mu          sync.Mutex // guards the fields below, and the collections
	revision    uint64
	collections map[string]*collection // by path, such as "/api/v1/secrets"
	uids        *rand.Rand
}

// New returns an empty server. The seed decides the UIDs.
func New(kind Kind, seed uint64) *Server {
	s := &Server{kind: kind, revision: 1, collections: map[string]*collection{}, uids: rand.New(rand.NewPCG(seed, 0))}
	for _, r := range resources {
		s.collections[r.prefix()+"/"+r.Resource] = &collection{resource: r, objects: map[string]*object{}, cached: 1}
	}
	return s
}

// Address is a name that resolves nowhere.
func (s *Server) Address() string { return "memserver.invalid" }

// Config returns that of a client with no rate limit.
func (s *Server) Config() *rest.Config {
	return &rest.Config{
		Host: "http://" + s.Address(), Transport: s, QPS: -1,
		ContentConfig: rest.ContentConfig{ContentType: runtime.ContentTypeJSON},
	}
}

// target is what a request's path names.
type target struct {
	*collection
	namespace, name string
}

func (s *Server) route(path string) (t target, found bool) {
	parts := strings.Split(path, "/")
	prefix := 4
	if strings.HasPrefix(path, "/api/") {
		prefix = 3
	}
	if len(parts) <= prefix {
		return t, false
	}
	rest := parts[prefix:]
	if len(rest) > 2 && rest[0] == "namespaces" {
		t.namespace, rest = rest[1], rest[2:]
	}
	if len(rest) > 1 {
		t.name = rest[1]
	}
	t.collection = s.collections[strings.Join(parts[:prefix], "/")+"/"+rest[0]]
	return t, t.collection != nil && len(rest) <= 2
}

// RoundTrip implements http.RoundTripper.
func (s *Server) RoundTrip(request *http.Request) (*http.Response, error) {
	var sent []byte
	if request.Body != nil {
		defer request.Body.Close()
		var err error
		if sent, err = io.ReadAll(request.Body); err != nil {
			return nil, err
		}
	}
	if err := request.Context().Err(); err != nil {
		return nil, err
	}
	response := &http.Response{
		StatusCode: http.StatusOK, Header: http.Header{"Content-Type": {runtime.ContentTypeJSON}}, Request: request,
	}
	body, err := s.serve(request, sent)
	if err != nil {
		status := statusOf(err)
		response.StatusCode, body = int(status.Code), bodyOf(status)
	} else if request.Method == http.MethodPost {
		response.StatusCode = http.StatusCreated
	}
	response.Body = body
	return response, nil
}

func (s *Server) serve(request *http.Request, sent []byte) (io.ReadCloser, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	t, found := s.route(request.URL.Path)
	if !found {
		return s.discover(request.URL.Path)
	}
	metadataOnly := strings.Contains(request.Header.Get("Accept"), "as=PartialObjectMetadata")
	if request.Method == http.MethodGet && t.name == "" {
		q, err := s.parseQuery(t, request.URL.Query(), metadataOnly)
		switch {
		case err != nil:
			return nil, err
		case q.Watch:
			return s.watch(request.Context(), q), nil
		default:
			return s.list(q)
		}
	}
	result, err := s.serveObject(request, t, sent)
	if err != nil {
		return nil, err
	}
	return bodyOf(result.encoded(metadataOnly)), nil
}

func statusOf(err error) metav1.Status {
	var known *apierrors.StatusError
	if !errors.As(err, &known) {
		known = apierrors.NewBadRequest(err.Error())
	}
	status := known.Status()
	status.APIVersion, status.Kind = "v1", "Status"
	return status
}

func encode[T any](value T) json.RawMessage {
	data, err := json.Marshal(value)
	if err != nil {
		panic(fmt.Sprintf("encoding a %T: %v", value, err))
	}
	return data
}

func bodyOf[T any](value T) io.ReadCloser { return io.NopCloser(bytes.NewReader(encode(value))) }
