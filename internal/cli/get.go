package cli

import (
	"context"
	"fmt"
	"strconv"
	"strings"
	"sync"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/cli-runtime/pkg/printers"

	"github.com/kubeshard/kubeshard/internal/feed"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

type getOptions struct {
	selection
	shard, format    string
	watch, noHeaders bool
}

func (a *app) getCommand() *cobra.Command {
	var o getOptions
	cmd := &cobra.Command{
		Use:   "get RESOURCE --shard INDEX/COUNT",
		Short: "Print the objects of one shard",
		Long:  "Print the objects of one shard, as kubectl get does.\n\nShards count from zero: the first of eight is 0/8, and the last is 7/8.",
		Example: `  kubectl shard get pods -A --shard 2/8
  kubectl shard get po --shard 0/4 --key field:spec.nodeName --watch
  kubectl shard get deploy --shard 1/2 --key label:team -o yaml`,
		Args:              needs("RESOURCE"),
		ValidArgsFunction: a.completeResources,
		RunE:              func(cmd *cobra.Command, args []string) error { return a.get(cmd.Context(), args[0], o) },
	}
	o.addFlags(cmd)
	cmd.Flags().StringVar(&o.shard, "shard", "", "the shard, as INDEX/COUNT; INDEX counts from zero")
	cmd.Flags().BoolVarP(&o.watch, "watch", "w", false, "go on printing changes")
	cmd.Flags().BoolVar(&o.noHeaders, "no-headers", false, "leave out the table's header")
	outputFlag(cmd, &o.format, "json", "yaml", "name", "wide")
	return cmd
}

func parseShard(text string) (shard.Set, error) {
	before, after, _ := strings.Cut(text, "/")
	index, indexErr := strconv.Atoi(before)
	count, countErr := strconv.Atoi(after)
	if indexErr != nil || countErr != nil {
		return shard.Set{}, fmt.Errorf("--shard is %q, and must be INDEX/COUNT, such as 0/8 for the first of eight", text)
	}
	return shard.Of(index, count)
}

func (a *app) get(ctx context.Context, resource string, o getOptions) error {
	ranges, err := parseShard(o.shard)
	if err != nil {
		return err
	}
	source, c, show, err := a.prepareGet(ctx, resource, o)
	if err != nil {
		return err
	}
	f := feed.New(source, feed.Consumer{Retain: true, OnError: func(_ context.Context, err error) { a.err.line(yellow, "Warning: "+err.Error()) }})
	f.SetRanges(ranges)
	list, err := f.ListWithContext(ctx, metav1.ListOptions{})
	if err != nil {
		return err
	}
	objects, err := meta.ExtractList(list)
	if err != nil {
		return err
	}
	if !o.watch && (o.format == "json" || o.format == "yaml") {
		return encode(a.out, o.format, map[string]any{"apiVersion": "v1", "kind": "List", "items": append([]runtime.Object{}, objects...)})
	}
	if !o.watch && len(objects) == 0 {
		fmt.Fprintf(a.err, "Shard %s has no %s.\n", o.shard, c)
	}
	if err := show(objects...); err != nil || !o.watch {
		return err
	}
	stream, err := f.WatchWithContext(ctx, metav1.ListOptions{})
	if err != nil {
		return err
	}
	defer stream.Stop()
	for event := range stream.ResultChan() {
		if event.Type != watch.Bookmark {
			if err := show(event.Object); err != nil {
				return err
			}
		}
	}
	return ctx.Err()
}

// prepareGet returns where the objects come from, and how they are printed.
func (a *app) prepareGet(ctx context.Context, resource string, o getOptions) (source *feed.Source, c collection, show func(...runtime.Object) error, err error) {
	locator, err := o.locator()
	if err != nil {
		return nil, c, nil, err
	}
	if c, err = a.resolve(resource, o.allNamespaces); err != nil {
		return nil, c, nil, err
	}
	if _, err := a.advertised(ctx, c, locator); err != nil {
		return nil, c, nil, err
	}
	client, err := a.client()
	if err != nil {
		return nil, c, nil, err
	}
	var noted sync.Once
	source = &feed.Source{
		Resource: c.Resource, Locator: locator, Discovery: client.Discovery().RESTClient(),
		Tweak: func(options *metav1.ListOptions) { options.LabelSelector = o.labels },
		OnMode: func(_ context.Context, mode feed.Mode) {
			if mode == feed.Local {
				noted.Do(func() {
					a.err.line(yellow, fmt.Sprintf("The server does not shard by %s with %s: filtering locally.", shortKey(locator.Key()), locator.Hash()))
				})
			}
		},
	}
	if o.format == "" || o.format == "wide" {
		table, err := newTableSource(c, needsWholeObjects(locator))
		source.ListWatch = table
		return source, c, table.printer(a.out, printers.PrintOptions{Wide: o.format == "wide", NoHeaders: o.noHeaders, WithNamespace: o.allNamespaces && c.namespaced()}), err
	}
	source.ListWatch, err = c.listWatch(true)
	return source, c, a.objectPrinter(c, o.format), err
}

func (a *app) objectPrinter(c collection, format string) func(...runtime.Object) error {
	return func(objects ...runtime.Object) error {
		for _, obj := range objects {
			if format == "name" {
				fmt.Fprintf(a.out, "%s/%s\n", strings.ToLower(c.GroupVersionKind.GroupKind().String()), plain(obj.(*unstructured.Unstructured).GetName()))
				continue
			}
			if format == "yaml" {
				fmt.Fprintln(a.out, "---")
			}
			if err := encode(a.out, format, obj); err != nil {
				return err
			}
		}
		return nil
	}
}
