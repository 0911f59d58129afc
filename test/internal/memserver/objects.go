package memserver

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"strconv"
	"strings"

	jsonpatch "github.com/evanphx/json-patch/v5"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"
	utiljson "k8s.io/apimachinery/pkg/util/json"
)

// collection is one resource with its history.
type collection struct {
	resource
	objects map[string]*object // by key
	history []change
	// cached is how far a watch cache of this resource would be: at its last change or its last consistent list.
	cached uint64
}

// change has no before for a creation. A deletion has as after the last state, with the deletion's revision.
type change struct {
	revision      uint64
	before, after *object
	deleted       bool
}

// object is one version of an object, and never changes.
type object struct {
	*unstructured.Unstructured
	text json.RawMessage
}

func newObject(u *unstructured.Unstructured) *object { return &object{u, encode(u.Object)} }

func (o *object) key() string { return o.GetNamespace() + "/" + o.GetName() }

func (o *object) at(revision uint64) *object {
	u := o.DeepCopy()
	u.SetResourceVersion(strconv.FormatUint(revision, 10))
	return newObject(u)
}

func (o *object) encoded(metadataOnly bool) json.RawMessage {
	if !metadataOnly {
		return o.text
	}
	return encode(map[string]any{
		"apiVersion": metav1.SchemeGroupVersion.String(), "kind": "PartialObjectMetadata", "metadata": o.Object["metadata"],
	})
}

func (s *Server) serveObject(request *http.Request, t target, sent []byte) (*object, error) {
	if request.Method == http.MethodPost {
		return s.create(t, sent)
	}
	stored := t.objects[t.namespace+"/"+t.name]
	if stored == nil {
		return nil, apierrors.NewNotFound(t.GroupResource(), t.name)
	}
	switch method := request.Method; {
	case method == http.MethodGet:
		return stored, nil
	case method == http.MethodPut:
		return s.update(t, stored, sent)
	case method == http.MethodDelete:
		return s.delete(t, stored, sent)
	case method == http.MethodPatch && strings.Contains(request.Header.Get("Content-Type"), "merge-patch"):
		patched, err := jsonpatch.MergePatch(stored.text, sent)
		if err != nil {
			return nil, err
		}
		return s.update(t, stored, patched)
	default:
		return nil, apierrors.NewMethodNotSupported(t.GroupResource(), method)
	}
}

func (t target) decode(sent []byte) (*unstructured.Unstructured, error) {
	u := &unstructured.Unstructured{}
	if err := utiljson.Unmarshal(sent, &u.Object); err != nil {
		return nil, err
	}
	u.SetGroupVersionKind(t.GroupVersion().WithKind(t.kind))
	u.SetNamespace(t.namespace)
	size := 0
	for key, value := range u.GetAnnotations() {
		size += len(key) + len(value)
	}
	if size > 256<<10 {
		return nil, apierrors.NewInvalid(u.GroupVersionKind().GroupKind(), u.GetName(), nil)
	}
	return u, nil
}

func (s *Server) create(t target, sent []byte) (*object, error) {
	u, err := t.decode(sent)
	if err != nil {
		return nil, err
	}
	if u.GetName() == "" {
		u.SetName(fmt.Sprint(u.GetGenerateName(), s.revision))
	}
	if t.objects[t.namespace+"/"+u.GetName()] != nil {
		return nil, apierrors.NewAlreadyExists(t.GroupResource(), u.GetName())
	}
	u.SetUID(types.UID(fmt.Sprintf("%016x-%016x", s.uids.Uint64(), s.uids.Uint64())))
	u.SetCreationTimestamp(metav1.Now())
	return s.commit(t.collection, nil, u, false), nil
}

func conflict(t target) error {
	return apierrors.NewConflict(t.GroupResource(), t.name, errors.New("the object has been modified"))
}

func (s *Server) update(t target, stored *object, sent []byte) (*object, error) {
	u, err := t.decode(sent)
	if err != nil {
		return nil, err
	}
	if version := u.GetResourceVersion(); version != "" && version != stored.GetResourceVersion() {
		return nil, conflict(t)
	}
	if uid := u.GetUID(); uid != "" && uid != stored.GetUID() {
		return nil, conflict(t)
	}
	u.SetUID(stored.GetUID())
	u.SetResourceVersion(stored.GetResourceVersion())
	u.SetCreationTimestamp(stored.GetCreationTimestamp())
	u.SetDeletionTimestamp(stored.GetDeletionTimestamp())
	switch {
	case bytes.Equal(encode(u.Object), stored.text):
		return stored, nil
	case u.GetDeletionTimestamp() != nil && len(u.GetFinalizers()) == 0:
		return s.commit(t.collection, stored, stored.DeepCopy(), true), nil
	default:
		return s.commit(t.collection, stored, u, false), nil
	}
}

func (s *Server) delete(t target, stored *object, sent []byte) (*object, error) {
	var options metav1.DeleteOptions
	if len(sent) > 0 {
		if err := json.Unmarshal(sent, &options); err != nil {
			return nil, err
		}
	}
	if p := options.Preconditions; p != nil && (p.UID != nil && *p.UID != stored.GetUID() ||
		p.ResourceVersion != nil && *p.ResourceVersion != stored.GetResourceVersion()) {
		return nil, conflict(t)
	}
	u := stored.DeepCopy()
	switch {
	case len(u.GetFinalizers()) == 0:
		s.commit(t.collection, stored, u, true)
		return newObject(&unstructured.Unstructured{Object: map[string]any{
			"apiVersion": "v1", "kind": "Status", "status": metav1.StatusSuccess,
			"details": map[string]any{"name": t.name, "kind": t.Resource, "uid": string(u.GetUID())},
		}}), nil
	case u.GetDeletionTimestamp() != nil:
		return stored, nil
	default:
		u.SetDeletionTimestamp(new(metav1.Now()))
		return s.commit(t.collection, stored, u, false), nil
	}
}

func (s *Server) commit(c *collection, before *object, u *unstructured.Unstructured, deleted bool) *object {
	s.revision++
	u.SetResourceVersion(strconv.FormatUint(s.revision, 10))
	after := newObject(u)
	if c.objects[after.key()] = after; deleted {
		delete(c.objects, after.key())
	}
	c.cached, c.history = s.revision, append(c.history, change{s.revision, before, after, deleted})
	s.changed.Notify()
	return after
}
