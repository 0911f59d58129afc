package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/tools/cache"

	"github.com/kubeshard/kubeshard/internal/stream/capability"
	"github.com/kubeshard/kubeshard/internal/stream/feed"
	"github.com/kubeshard/kubeshard/internal/stream/source"
)

// reading is a slice that has been listed.
type reading struct {
	slice
	feed    *feed.Feed
	objects []runtime.Object
	// table is nil unless the objects carry their rows of the server's table.
	table *tableSource
}

// narrow adds the user's selectors, and the object's name, to a request.
func (o getOptions) narrow(s slice, options *metav1.ListOptions) {
	options.LabelSelector, options.FieldSelector = o.labels, o.fields
	if s.name != "" {
		options.FieldSelector = strings.TrimPrefix(o.fields+","+fields.OneTermEqualSelector("metadata.name", s.name).String(),
			",")
	}
}

// read lists a slice.
func (a *app) read(ctx context.Context, s slice, o getOptions) (r reading, err error) {
	client, err := a.client()
	if err != nil {
		return r, err
	}
	r.slice = s
	var listWatch cache.ListerWatcherWithContext
	if o.printsTable() {
		r.table, err = newTableSource(s.collection, needsWholeObjects(s.locator) || o.sortBy() != "")
		listWatch = r.table
	} else {
		listWatch, err = s.listWatch(true)
	}
	if err != nil {
		return r, err
	}
	r.feed = feed.New(&source.Source{
		ListWatch: listWatch, Resource: s.Resource, Locator: s.locator,
		Discovery: capability.NewDirectory(client.Discovery().RESTClient()),
		Tweak:     func(options *metav1.ListOptions) { o.narrow(s, options) },
		OnMode: func(_ context.Context, mode source.Mode) {
			if mode == source.Local {
				a.noteOnce(fmt.Sprintf("The server does not shard by %s: filtering locally.", describe(s.locator)))
			}
		},
	})
	r.feed.SetRanges(s.ranges)
	listing, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	r.feed.OnError = func(_ context.Context, err error) { fail(err) }
	if err := r.feed.Run(listing, firstList{&r.objects}); !errors.Is(err, errListed) {
		return r, context.Cause(listing)
	}
	if s.name != "" && len(r.objects) == 0 {
		err = whyAbsent(ctx, s.collection)
	}
	return r, err
}

// errListed ends the run of a feed that has given firstList all its objects.
var errListed = errors.New("listed")

// firstList is a feed's Sink that collects its first list.
type firstList struct{ objects *[]runtime.Object }

func (l firstList) Apply(_ context.Context, event feed.Event) error {
	*l.objects = append(*l.objects, event.Object)
	return nil
}

func (firstList) Flush(context.Context, string) error { return errListed }

// changes is a feed's Sink that shows each changed object. One that has left the slice is shown as it was last seen.
type changes struct {
	show func(...runtime.Object) error
	last map[cache.ObjectName]runtime.Object
}

func (c changes) Apply(_ context.Context, event feed.Event) error {
	obj := cmp.Or(event.Object, c.last[event.Name])
	if c.last[event.Name] = obj; event.Kind != feed.Put {
		delete(c.last, event.Name)
	}
	return c.show(obj)
}

func (changes) Flush(context.Context, string) error { return nil }

// whyAbsent is the error for a named object that a slice lacks.
func whyAbsent(ctx context.Context, c collection) error {
	lister, err := c.listWatch(false)
	if err != nil {
		return err
	}
	byName := fields.OneTermEqualSelector("metadata.name", c.name).String()
	list, err := lister.ListWithContext(ctx, metav1.ListOptions{FieldSelector: byName})
	switch {
	case err != nil:
		return err
	case meta.LenList(list) == 0:
		return apierrors.NewNotFound(c.Resource.GroupResource(), c.name)
	default:
		return fmt.Errorf("%s %q exists, but is in another shard or is not selected", c.resourceName(), c.name)
	}
}

func (a *app) watchSlice(ctx context.Context, s slice, o getOptions) error {
	r, err := a.read(ctx, s, o)
	if err != nil {
		return err
	}
	show, err := a.printerFor(r, o, false)
	if err != nil {
		return err
	}
	if err := o.sort(r.objects); err != nil {
		return err
	}
	if err := show(r.objects...); err != nil {
		return err
	}
	sink := changes{show, map[cache.ObjectName]runtime.Object{}}
	for _, obj := range r.objects {
		sink.last[cache.MetaObjectToName(obj.(metav1.Object))] = obj
	}
	ctx, end := context.WithCancelCause(ctx)
	defer end(nil)
	r.feed.OnError = func(_ context.Context, err error) {
		if apierrors.IsForbidden(err) || apierrors.IsUnauthorized(err) || apierrors.IsNotFound(err) ||
			apierrors.IsMethodNotSupported(err) {
			end(err)
		} else {
			a.err.line(yellow, "Warning: "+err.Error())
		}
	}
	err = r.feed.Run(ctx, sink)
	return cmp.Or(context.Cause(ctx), err)
}
