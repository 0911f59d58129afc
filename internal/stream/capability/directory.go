package capability

import (
	"context"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/rest"
)

// lifetime bounds how long it takes to notice an upgraded server.
const lifetime = time.Minute

// Directory remembers one server's discovery documents, so that the informers of a group version share one read.
type Directory struct {
	client rest.Interface

	mu        sync.Mutex // guards documents; no other lock is taken under it
	documents map[schema.GroupVersion]*document
}

type document struct {
	// turn holds a token while the fields below are in use, which includes the request that fills them.
	turn    chan struct{}
	entries map[string]*Sharding
	readAt  time.Time
	// sought is the resources that have had a read of their own, whether or not it listed them.
	sought sets.Set[string]
}

// NewDirectory returns nil for a nil client, as a fake clientset has.
func NewDirectory(client rest.Interface) *Directory {
	if client == nil {
		return nil
	}
	return &Directory{client: client, documents: map[schema.GroupVersion]*document{}}
}

// Lookup returns a resource's entry, or nil if the server advertises none or does not let us see it.
func (d *Directory) Lookup(ctx context.Context, resource schema.GroupVersionResource) (*Sharding, error) {
	doc := d.document(resource.GroupVersion())
	select {
	case doc.turn <- struct{}{}:
		defer func() { <-doc.turn }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	// A resource that the document lacks may have been installed since it was read.
	entry, listed := doc.entries[resource.Resource]
	if time.Since(doc.readAt) < lifetime && (listed || doc.sought.Has(resource.Resource)) {
		return entry, nil
	}
	entries, err := read(ctx, d.client, resource.GroupVersion())
	if err != nil && !apierrors.IsForbidden(err) && !apierrors.IsNotFound(err) {
		return nil, err
	}
	doc.entries, doc.readAt = entries, time.Now()
	doc.sought.Insert(resource.Resource)
	return entries[resource.Resource], nil
}

// Forget makes the next Lookup in a group version read its document again.
func (d *Directory) Forget(gv schema.GroupVersion) {
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.documents, gv)
}

func (d *Directory) document(gv schema.GroupVersion) *document {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.documents[gv] == nil {
		d.documents[gv] = &document{turn: make(chan struct{}, 1), sought: sets.New[string]()}
	}
	return d.documents[gv]
}
