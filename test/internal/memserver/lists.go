package memserver

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/url"
	"slices"
	"strconv"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/kubeshard/kubeshard/internal/keyspace"
	"github.com/kubeshard/kubeshard/internal/stream/capability"
	"github.com/kubeshard/kubeshard/internal/stream/source"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// query is a list or a watch.
type query struct {
	target
	metav1.ListOptions
	labels              labels.Selector
	fields              fields.Selector
	locator             shard.Locator
	ranges              shard.Set
	metadataOnly, moves bool
}

func (s *Server) parseQuery(t target, values url.Values, metadataOnly bool) (q query, err error) {
	q = query{target: t, metadataOnly: metadataOnly, moves: s.kind == Patched && values.Has(keyspace.MovesParameter)}
	if err := metav1.Convert_url_Values_To_v1_ListOptions(&values, &q.ListOptions, nil); err != nil {
		return q, err
	}
	var labelErr, fieldErr error
	q.labels, labelErr = labels.Parse(q.LabelSelector)
	q.fields, fieldErr = fields.ParseSelector(q.FieldSelector)
	if err := errors.Join(labelErr, fieldErr); err != nil || q.ShardSelector == "" {
		return q, err
	}
	selector, err := shard.Parse(q.ShardSelector)
	if err == nil {
		q.ranges = selector.Ranges
		q.locator, err = shard.NewLocator(selector.Key, selector.Hash)
	}
	if err != nil || s.kind == Stock && !capability.Upstream.Supports(q.locator) {
		return q, apierrors.NewBadRequest("invalid shard selector")
	}
	return q, nil
}

// selects applies every selector but the shard's.
func (q query) selects(o *object) bool {
	return o != nil && (q.namespace == "" || q.namespace == o.GetNamespace()) &&
		(q.labels.Empty() || q.labels.Matches(labels.Set(o.GetLabels()))) &&
		q.fields.Matches(fields.Set{"metadata.name": o.GetName(), "metadata.namespace": o.GetNamespace()})
}

func (q query) inShard(o *object) bool {
	if o == nil || q.ShardSelector == "" {
		return o != nil
	}
	point, err := q.locator.Point(o)
	return err == nil && q.ranges.Contains(point)
}

func (q query) matches(o *object) bool { return q.selects(o) && q.inShard(o) }

// matchingAt returns the objects as they were at a revision, in the order of their keys.
func (q query) matchingAt(revision uint64) []*object {
	objects := maps.Clone(q.objects)
	for _, c := range slices.Backward(q.history) {
		if c.revision <= revision {
			break
		}
		objects[c.after.key()] = c.before
	}
	maps.DeleteFunc(objects, func(_ string, o *object) bool { return !q.matches(o) })
	return slices.SortedFunc(maps.Values(objects), func(a, b *object) int { return strings.Compare(a.key(), b.key()) })
}

func (s *Server) list(q query) (io.ReadCloser, error) {
	revision, after := s.revision, ""
	switch {
	case q.Continue != "":
		var version string
		version, after, _ = strings.Cut(q.Continue, " ")
		revision = source.ParseRevision(version)
	case q.ResourceVersionMatch == metav1.ResourceVersionMatchExact:
		revision = source.ParseRevision(q.ResourceVersion)
	case q.ResourceVersion == "":
		q.cached = revision
	default:
		revision = q.cached
	}
	var list struct {
		metav1.TypeMeta
		Metadata metav1.ListMeta   `json:"metadata"`
		Items    []json.RawMessage `json:"items"`
	}
	list.APIVersion, list.Kind = q.GroupVersion().String(), q.kind+"List"
	if q.metadataOnly {
		list.APIVersion, list.Kind = metav1.SchemeGroupVersion.String(), "PartialObjectMetadataList"
	}
	list.Metadata.ResourceVersion = strconv.FormatUint(revision, 10)
	if q.ShardSelector != "" {
		list.Metadata.ShardInfo = &metav1.ShardInfo{Selector: q.ShardSelector}
	}
	objects := slices.DeleteFunc(q.matchingAt(revision), func(o *object) bool { return o.key() <= after })
	if q.Limit > 0 && int64(len(objects)) > q.Limit {
		objects = objects[:q.Limit]
		list.Metadata.Continue = fmt.Sprint(revision, " ", objects[q.Limit-1].key())
	}
	for _, o := range objects {
		list.Items = append(list.Items, o.encoded(q.metadataOnly))
	}
	return bodyOf(list), nil
}
