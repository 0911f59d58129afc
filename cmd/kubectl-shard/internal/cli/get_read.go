package cli

import (
	"context"
	"fmt"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"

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

// read lists a slice. onError receives the errors of a later watch.
func (a *app) read(ctx context.Context, s slice, o getOptions, onError func(error)) (r reading, err error) {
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
		ListWatch: listWatch, Resource: s.Resource, Locator: s.locator, Discovery: client.Discovery().RESTClient(),
		Tweak: func(options *metav1.ListOptions) { o.narrow(s, options) },
		OnMode: func(_ context.Context, mode source.Mode) {
			if mode == source.Local {
				a.noteOnce(fmt.Sprintf("The server does not shard by %s: filtering locally.", describe(s.locator)))
			}
		},
	}, feed.Consumer{Retain: true, OnError: func(_ context.Context, err error) { onError(err) }})
	r.feed.SetRanges(s.ranges)
	list, err := r.feed.ListWithContext(ctx, metav1.ListOptions{})
	if err != nil {
		return r, err
	}
	r.objects, err = meta.ExtractList(list)
	if err == nil && s.name != "" && len(r.objects) == 0 {
		err = whyAbsent(ctx, s.collection)
	}
	return r, err
}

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
	ctx, end := context.WithCancelCause(ctx)
	defer end(nil)
	r, err := a.read(ctx, s, o, func(err error) {
		if apierrors.IsForbidden(err) || apierrors.IsUnauthorized(err) || apierrors.IsNotFound(err) ||
			apierrors.IsMethodNotSupported(err) {
			end(err)
		} else {
			a.err.line(yellow, "Warning: "+err.Error())
		}
	})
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
	stream, err := r.feed.WatchWithContext(ctx, metav1.ListOptions{})
	if err != nil {
		return err
	}
	defer stream.Stop()
	for event := range stream.ResultChan() {
		if event.Type == watch.Bookmark {
			continue
		}
		if err := show(event.Object); err != nil {
			return err
		}
	}
	return context.Cause(ctx)
}
