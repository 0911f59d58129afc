// Package model holds the in-memory API server to the real ones. Each test makes the same requests of both, and
// compares what they answer.
package model

import (
	"context"
	"flag"
	"fmt"
	"math/rand/v2"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/metadata"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"

	"github.com/kubeshard/kubeshard/internal/devcluster/controlplane"
	"github.com/kubeshard/kubeshard/internal/keyspace"
	"github.com/kubeshard/kubeshard/internal/stream/capability"
	"github.com/kubeshard/kubeshard/pkg/shard"
	"github.com/kubeshard/kubeshard/test/internal/memserver"
	. "github.com/kubeshard/kubeshard/test/internal/testenv"
)

var withStock = flag.Bool("stock", false, "also compare with kube-apiserver-stock-v1.38")

// trial makes requests of one server, and keeps a transcript in which no revision or UID shows.
type trial struct {
	*testing.T
	config *rest.Config
	client *kubernetes.Clientset
	// writes names each revision by the write that made it. start is the one before the first, and middle one halfway.
	writes        map[string]int
	start, middle string
	transcript    []string
}

// selected is on the ConfigMaps that the trials look at. A real server makes some of its own.
const selected = "model"

var namespaces = []string{"amber", "birch", "cedar", "delta-1", "elm-tree"}

func (r *trial) note(format string, args ...any) {
	r.transcript = append(r.transcript, fmt.Sprintf(format, args...))
}

func (r *trial) describe(obj runtime.Object) string {
	o := Must(meta.Accessor(obj))(r)
	return fmt.Sprint(cache.MetaObjectToName(o), " of write ", r.writes[o.GetResourceVersion()], o.GetLabels(),
		o.GetFinalizers(), o.GetDeletionTimestamp() != nil)
}

func (r *trial) present() string {
	return Must(r.client.CoreV1().ConfigMaps("").List(r.Context(), metav1.ListOptions{Limit: 1}))(r).ResourceVersion
}

// write makes random requests, of which many fail.
func (r *trial) write(rng *rand.Rand, count int) {
	ctx, stale := r.Context(), map[cache.ObjectName]*corev1.ConfigMap{}
	r.start = r.present()
	for i := range count {
		obj := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{
			Namespace: namespaces[rng.IntN(len(namespaces))], Name: fmt.Sprint("c", rng.IntN(4)),
			Labels:     map[string]string{selected: "", "tier": fmt.Sprint(rng.IntN(2)), "team": fmt.Sprint(rng.IntN(6))},
			Finalizers: [][]string{nil, nil, {"example.com/hold"}}[rng.IntN(3)],
		}}
		objects, name := r.client.CoreV1().ConfigMaps(obj.Namespace), cache.MetaObjectToName(obj)
		var options metav1.DeleteOptions
		var err error
		verb := rng.IntN(6)
		if earlier := stale[name]; earlier != nil && verb > 1 && rng.IntN(2) == 0 {
			obj.ResourceVersion = earlier.ResourceVersion
			options.Preconditions = &metav1.Preconditions{ResourceVersion: &earlier.ResourceVersion}
		}
		switch verb {
		case 0, 1:
			_, err = objects.Create(ctx, obj, metav1.CreateOptions{})
		case 2, 3:
			obj.Finalizers = nil
			_, err = objects.Update(ctx, obj, metav1.UpdateOptions{})
		case 4:
			patch := fmt.Appendf(nil, `{"metadata":{"labels":{"team":%q}}}`, obj.Labels["team"])
			_, err = objects.Patch(ctx, obj.Name, types.MergePatchType, patch, metav1.PatchOptions{})
		default:
			err = objects.Delete(ctx, obj.Name, options)
		}
		if revision := r.present(); r.writes[revision] == 0 {
			r.writes[revision] = i + 1 // Only a deletion needs this, since its revision is in no object.
		}
		stored, getErr := objects.Get(ctx, obj.Name, metav1.GetOptions{})
		if getErr == nil && r.writes[stored.ResourceVersion] == 0 {
			r.writes[stored.ResourceVersion] = i + 1
		}
		if getErr == nil && rng.IntN(2) == 0 {
			stale[name] = stored
		}
		if i == count/2 {
			r.middle = r.present()
		}
		r.note("verb %d: %q, then %q: %s", verb, apierrors.ReasonForError(err), apierrors.ReasonForError(getErr),
			r.describe(stored))
	}
}

// selections returns requests with each kind of selector. A stock server refuses the last two.
func (r *trial) selections() (all []metav1.ListOptions) {
	all = []metav1.ListOptions{
		{LabelSelector: selected}, {LabelSelector: "tier=1"}, {LabelSelector: selected, FieldSelector: "metadata.name=c1"},
	}
	half := Must(shard.Of(0, 2))(r)
	for _, s := range []shard.Selector{
		{Key: shard.Namespace, Hash: shard.FNV1a, Ranges: half},
		{Key: shard.NamespacedName, Hash: shard.XXH64, Ranges: half},
		{Key: shard.Label("team"), Hash: shard.XXH64, Ranges: half},
	} {
		all = append(all, metav1.ListOptions{LabelSelector: "tier=0", ShardSelector: Must(s.Text())(r)})
	}
	return all
}

// forms returns clients of whole objects and of metadata, whose watches ask for moves or do not.
func (r *trial) forms() (all []*cache.ListWatch) {
	moving := rest.CopyConfig(r.config)
	moving.Wrap(func(next http.RoundTripper) http.RoundTripper { return askingForMoves{next} })
	whole := r.client.CoreV1().ConfigMaps("")
	metadataOnly := Must(metadata.NewForConfig(moving))(r).Resource(ConfigMaps)
	return []*cache.ListWatch{{
		ListWithContextFunc: func(ctx context.Context, o metav1.ListOptions) (runtime.Object, error) {
			return whole.List(ctx, o)
		},
		WatchFuncWithContext: whole.Watch,
	}, {
		ListWithContextFunc: func(ctx context.Context, o metav1.ListOptions) (runtime.Object, error) {
			return metadataOnly.List(ctx, o)
		},
		WatchFuncWithContext: metadataOnly.Watch,
	}}
}

type askingForMoves struct{ next http.RoundTripper }

func (t askingForMoves) RoundTrip(request *http.Request) (*http.Response, error) {
	if request = request.Clone(request.Context()); request.URL.Query().Has("watch") {
		request.URL.RawQuery += "&" + keyspace.MovesParameter + "=true"
	}
	return t.next.RoundTrip(request)
}

func (r *trial) list(form *cache.ListWatch, options metav1.ListOptions) {
	for {
		list, err := form.ListWithContext(r.Context(), options)
		if err != nil {
			r.note("list %+v: refused for its selector: %v", options.ShardSelector, capability.IsRejection(err))
			return
		}
		Check(r, meta.EachListItem(list, func(obj runtime.Object) error {
			r.note("listed %s", r.describe(obj))
			return nil
		}))
		if options.Continue = Must(meta.ListAccessor(list))(r).GetContinue(); options.Continue == "" {
			r.note("proof: %v", list.(metav1.ShardedListInterface).GetShardInfo())
			return
		}
		options.ResourceVersion, options.ResourceVersionMatch = "", ""
	}
}

// watch returns the events up to the first bookmark, and when that came.
func (r *trial) watch(form *cache.ListWatch, options metav1.ListOptions, present string) (lines []string) {
	options.AllowWatchBookmarks = true
	began := time.Now()
	stream, err := form.WatchWithContext(r.Context(), options)
	if err != nil {
		return []string{fmt.Sprint("watch refused for its selector: ", capability.IsRejection(err))}
	}
	defer stream.Stop()
	for event := range stream.ResultChan() {
		if event.Type != watch.Bookmark {
			lines = append(lines, fmt.Sprint(event.Type, " ", r.describe(event.Object)))
			continue
		}
		bookmark := Must(meta.Accessor(event.Object))(r)
		return append(lines, fmt.Sprint("bookmark ", bookmark.GetAnnotations(), ", up to date: ",
			len(bookmark.GetResourceVersion()) > len(present) || bookmark.GetResourceVersion() >= present,
			", after a second: ", time.Since(began) >= time.Second))
	}
	return append(lines, "no bookmark")
}

func (r *trial) run() []string {
	r.client, r.writes = Must(kubernetes.NewForConfig(r.config))(r), map[string]int{}
	for _, name := range namespaces {
		Must(r.client.CoreV1().Namespaces().Create(r.Context(),
			&corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: name}}, metav1.CreateOptions{}))(r)
	}
	sharding := Must(capability.Discover(r.Context(), r.client.RESTClient(), ConfigMaps.GroupVersion()))(r)
	r.note("discovery: %+v", sharding["configmaps"])
	r.write(rand.New(rand.NewPCG(*Seed, 0)), 300)
	for i, form := range r.forms() {
		var watches []chan []string
		if i > 0 { // A watch gets no periodic bookmark at the revision of the last event that it had missed.
			Must(r.client.CoreV1().Secrets(namespaces[0]).Create(r.Context(),
				&corev1.Secret{ObjectMeta: metav1.ObjectMeta{Name: "moves-the-revision"}}, metav1.CreateOptions{}))(r)
		}
		present := r.present()
		for _, options := range r.selections() {
			paged, exact := options, options
			paged.Limit = 3
			exact.ResourceVersion, exact.ResourceVersionMatch = r.middle, metav1.ResourceVersionMatchExact
			for _, o := range []metav1.ListOptions{options, paged, exact} {
				r.list(form, o)
			}
			brief, longer, initial := options, options, options
			brief.ResourceVersion, brief.TimeoutSeconds = r.middle, new(int64(1))
			longer.ResourceVersion, longer.TimeoutSeconds = r.start, new(int64(4))
			initial.SendInitialEvents, initial.ResourceVersionMatch = new(true), metav1.ResourceVersionMatchNotOlderThan
			for _, o := range []metav1.ListOptions{brief, longer, initial} {
				lines := make(chan []string, 1)
				watches = append(watches, lines)
				go func() { lines <- r.watch(form, o, present) }()
			}
		}
		for i, lines := range watches {
			r.note("watch %d:\n%s", i, strings.Join(<-lines, "\n"))
		}
	}
	return r.transcript
}

func TestModelAnswersAsTheRealServerDoes(t *testing.T) {
	for kind, binary := range map[memserver.Kind]string{
		memserver.Patched: "kube-apiserver", memserver.Stock: "kube-apiserver-stock-v1.38",
	} {
		t.Run(string(kind), func(t *testing.T) {
			if kind == memserver.Stock && !*withStock {
				t.Skip("needs -stock")
			}
			real := Must(Cluster(t).StartServer(t.Context(), controlplane.ServerOptions{Binary: Binary(binary)}))(t)
			want := (&trial{T: t, config: real.Config()}).run()
			got := (&trial{T: t, config: memserver.New(kind, *Seed).Config()}).run()
			if diff := cmp.Diff(strings.Join(want, "\n"), strings.Join(got, "\n")); diff != "" {
				t.Errorf("(-real +model):\n%s", diff)
			}
			for _, expected := range []string{"Conflict", "AlreadyExists", "NotFound", "MODIFIED", "DELETED", "bookmark map"} {
				if !strings.Contains(strings.Join(want, "\n"), expected) {
					t.Errorf("the requests never brought about %q", expected)
				}
			}
		})
	}
}
