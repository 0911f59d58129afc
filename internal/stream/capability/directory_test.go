package capability

import (
	"context"
	"errors"
	"io"
	"net/http"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/rest/fake"
)

const (
	podsAndSecrets = `{"resources": [{"name": "pods", "sharding": {"maxRanges": 7}}, {"name": "secrets"}]}`
	withNodes      = `{"resources": [{"name": "nodes", "sharding": {"maxRanges": 9}}]}`
)

// server takes a second to answer.
type server struct {
	status, reads int
	document      string
}

func (s *server) directory() *Directory {
	return NewDirectory(&fake.RESTClient{
		NegotiatedSerializer: scheme.Codecs.WithoutConversion(),
		Client: fake.CreateHTTPClient(func(*http.Request) (*http.Response, error) {
			s.reads++
			time.Sleep(time.Second)
			return &http.Response{StatusCode: s.status, Body: io.NopCloser(strings.NewReader(s.document))}, nil
		}),
	})
}

// expect takes zero for a resource that has no entry.
func expect(t *testing.T, d *Directory, resource string, maxRanges int) {
	t.Helper()
	entry, err := d.Lookup(t.Context(), corev1.SchemeGroupVersion.WithResource(resource))
	if err != nil || (entry == nil) != (maxRanges == 0) || entry != nil && entry.MaxRanges != maxRanges {
		t.Errorf("%s: got %+v and %v, want %d ranges", resource, entry, err, maxRanges)
	}
}

func TestDirectoryReadsOnlyWhatMayHaveChanged(t *testing.T) {
	for name, test := range map[string]struct {
		then  func(*testing.T, *server, *Directory)
		reads int
	}{
		"the same again": {func(t *testing.T, _ *server, d *Directory) { expect(t, d, "pods", 7) }, 1},
		"a new resource": {func(t *testing.T, s *server, d *Directory) {
			s.document = withNodes
			expect(t, d, "nodes", 9)
		}, 2},
		"missing resources, in turn": {func(t *testing.T, _ *server, d *Directory) {
			for _, resource := range []string{"a", "b", "a", "b"} {
				expect(t, d, resource, 0)
			}
		}, 3},
		"a minute later": {func(t *testing.T, s *server, d *Directory) {
			time.Sleep(lifetime)
			s.document = withNodes
			expect(t, d, "pods", 0)
		}, 2},
		"forgotten, and then forbidden": {func(t *testing.T, s *server, d *Directory) {
			d.Forget(corev1.SchemeGroupVersion)
			s.status = http.StatusForbidden
			expect(t, d, "pods", 0)
			expect(t, d, "pods", 0)
		}, 2},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				s := &server{status: http.StatusOK, document: podsAndSecrets}
				d := s.directory()
				var informers sync.WaitGroup
				informers.Go(func() { expect(t, d, "pods", 7) })
				informers.Go(func() { expect(t, d, "secrets", 0) })
				informers.Wait()
				if test.then(t, s, d); s.reads != test.reads {
					t.Errorf("%d reads, want %d", s.reads, test.reads)
				}
			})
		})
	}
}

func TestDirectoryKeepsNoFailureAndHoldsNobodyPastTheirContext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, pods := &server{status: http.StatusInternalServerError}, corev1.SchemeGroupVersion.WithResource("pods")
		d := s.directory()
		failure := make(chan error)
		go func() {
			_, err := d.Lookup(t.Context(), pods)
			failure <- err
		}()
		synctest.Wait()
		ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
		defer cancel()
		if _, err := d.Lookup(ctx, pods); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("while another reads: got %v", err)
		}
		if <-failure == nil {
			t.Error("the server's failure was not returned")
		}
		s.status, s.document = http.StatusOK, podsAndSecrets
		expect(t, d, "pods", 7)
	})
}
