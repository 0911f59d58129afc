package library

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/kubeshard/kubeshard/pkg/shard"
	"github.com/kubeshard/kubeshard/pkg/sharded"
	. "github.com/kubeshard/kubeshard/test/internal/testenv"
)

var programCount = flag.Int("programs", 6, "the number of random controllers in the differential test")

// A question is a read that a Reconcile makes about its ConfigMap, with the watch that keeps the answer current.
type question struct {
	name  string
	ask   func(context.Context, client.Reader, *corev1.ConfigMap) (string, error)
	watch func(b *sharded.Builder, parents client.Reader)
}

func describeGet(ctx context.Context, c client.Reader, namespace, name string, obj client.Object) (string, error) {
	err := c.Get(ctx, client.ObjectKey{Namespace: namespace, Name: name}, obj)
	return fmt.Sprint(apierrors.IsNotFound(err), valueOf(obj)), client.IgnoreNotFound(err)
}

func describeList(
	ctx context.Context, c client.Reader, list client.ObjectList, options ...client.ListOption,
) (string, error) {
	var items []string
	err := errors.Join(c.List(ctx, list, options...), meta.EachListItem(list, func(obj runtime.Object) error {
		items = append(items, obj.(client.Object).GetName()+"="+valueOf(obj.(client.Object)))
		return nil
	}))
	slices.Sort(items)
	return fmt.Sprint(items), err
}

// watchFor enqueues the ConfigMaps that the options select for an object of the example's type.
func watchFor(
	example client.Object, selection func(client.Object) []client.ListOption,
) func(*sharded.Builder, client.Reader) {
	return func(b *sharded.Builder, parents client.Reader) {
		b.Watches(example,
			handler.EnqueueRequestsFromMapFunc(func(ctx context.Context, obj client.Object) (requests []reconcile.Request) {
				var list corev1.ConfigMapList
				_ = parents.List(ctx, &list, selection(obj)...) // It fails only at shutdown.
				for _, parent := range list.Items {
					requests = append(requests, requestFor(parent.Namespace, parent.Name)...)
				}
				return requests
			}))
	}
}

func referringBy(field string) func(client.Object) []client.ListOption {
	return func(obj client.Object) []client.ListOption {
		return []client.ListOption{client.InNamespace(obj.GetNamespace()), client.MatchingFields{field: obj.GetName()}}
	}
}

func watchChildren(b *sharded.Builder, _ client.Reader) { ownsSecrets(b) }

var questions = []question{
	{"children by UID", func(ctx context.Context, c client.Reader, p *corev1.ConfigMap) (string, error) {
		return describeList(ctx, c, &corev1.SecretList{}, client.MatchingFields{"uid": string(p.UID)})
	}, watchChildren},
	{"children by name", func(ctx context.Context, c client.Reader, p *corev1.ConfigMap) (string, error) {
		return describeList(ctx, c, &corev1.SecretList{}, client.InNamespace(p.Namespace),
			client.MatchingFields{"name": p.Name})
	}, watchChildren},
	{"children by label", func(ctx context.Context, c client.Reader, p *corev1.ConfigMap) (string, error) {
		return describeList(sharded.OwnChildren(ctx), c, &corev1.SecretList{}, client.MatchingLabels{"of": string(p.UID)})
	}, watchChildren},
	{"a Secret", func(ctx context.Context, c client.Reader, p *corev1.ConfigMap) (string, error) {
		return describeGet(ctx, c, p.Namespace, p.Data["secret"], &corev1.Secret{})
	}, watchFor(&corev1.Secret{}, referringBy("secret"))},
	{"a peer", func(ctx context.Context, c client.Reader, p *corev1.ConfigMap) (string, error) {
		return describeGet(ctx, c, p.Namespace, p.Data["peer"], &corev1.ConfigMap{})
	}, watchFor(&corev1.ConfigMap{}, referringBy("peer"))},
	{"the namespace's accounts", func(ctx context.Context, c client.Reader, p *corev1.ConfigMap) (string, error) {
		return describeList(ctx, c, &corev1.ServiceAccountList{}, client.InNamespace(p.Namespace))
	}, watchFor(&corev1.ServiceAccount{}, func(obj client.Object) []client.ListOption {
		return []client.ListOption{client.InNamespace(obj.GetNamespace())}
	})},
	{"all accounts", func(ctx context.Context, c client.Reader, _ *corev1.ConfigMap) (string, error) {
		return describeList(ctx, c, &corev1.ServiceAccountList{})
	}, watchFor(&corev1.ServiceAccount{}, func(client.Object) []client.ListOption { return nil })},
}

// program is a controller that keeps the answers to some questions in an annotation of each ConfigMap.
type program struct {
	questions  []question
	mapInShard bool // Its map functions list the shard alone.
}

func (p program) answer(ctx context.Context, c client.Reader, parent *corev1.ConfigMap) (string, error) {
	answers := []string{valueOf(parent)}
	for _, q := range p.questions {
		answer, err := q.ask(ctx, c, parent)
		if err != nil {
			return "", err
		}
		answers = append(answers, q.name+": "+answer)
	}
	return strings.Join(answers, "; "), nil
}

func (p program) wire(ctx context.Context, n *node) error {
	data := func(key string) client.IndexerFunc {
		return func(obj client.Object) []string { return []string{obj.(*corev1.ConfigMap).Data[key]} }
	}
	c, indexer := n.GetClient(), n.GetFieldIndexer()
	return errors.Join(
		indexer.IndexField(ctx, &corev1.Secret{}, "uid", byControllerUID), indexer.IndexField(ctx, &corev1.Secret{},
			"name", byControllerName),
		indexer.IndexField(ctx, &corev1.ConfigMap{}, "secret", data("secret")), indexer.IndexField(ctx, &corev1.ConfigMap{},
			"peer", data("peer")),
		n.control(func(ctx context.Context, request reconcile.Request) error {
			var parent corev1.ConfigMap
			if err := c.Get(ctx, request.NamespacedName, &parent); err != nil {
				return client.IgnoreNotFound(err)
			}
			answer, err := p.answer(ctx, c, &parent)
			if err != nil || answer == parent.Annotations["answer"] {
				return err
			}
			metav1.SetMetaDataAnnotation(&parent.ObjectMeta, "answer", answer)
			return c.Update(ctx, &parent)
		}, func(b *sharded.Builder) {
			for _, q := range p.questions {
				q.watch(b, map[bool]client.Reader{true: shardOnly{c}, false: c}[p.mapInShard])
			}
		}))
}

func pick[T any](rng *rand.Rand, choices ...T) T { return choices[rng.IntN(len(choices))] }

func randomProgram(rng *rand.Rand, options *sharded.Options) program {
	secret, account := &corev1.Secret{}, &corev1.ServiceAccount{}
	options.Key = pick(rng, shard.NamespacedName, shard.Namespace, shard.UID)
	options.Owns = pick(rng, []client.Object{secret}, []client.Object{secret}, []client.Object{secret, account}, nil)
	options.For = append(options.For, pick(rng, nil, nil, nil, []client.Object{secret})...)
	options.Whole = pick(rng, nil, nil, nil, options.For, options.Owns)
	if len(options.Owns) < 2 && rng.IntN(2) == 0 {
		options.Keys = map[client.Object]shard.Key{account: pick(rng, shard.Namespace, shard.UID, shard.Name)}
	}
	p := program{mapInShard: rng.IntN(2) == 0}
	for _, i := range rng.Perm(len(questions))[:1+rng.IntN(3)] {
		p.questions = append(p.questions, questions[i])
	}
	return p
}

// editor makes random changes. Two with the same seed make the same ones, each in its own namespaces.
type editor struct {
	*scene
	rng        *rand.Rand
	namespaces []string
}

func (w editor) change() {
	namespace := pick(w.rng, w.namespaces...)
	name := func(prefix string) string { return fmt.Sprint(prefix, w.rng.IntN(6)) }
	metadata := func(prefix string) metav1.ObjectMeta {
		return metav1.ObjectMeta{
			Namespace:   namespace,
			Name:        name(prefix),
			Annotations: map[string]string{"value": fmt.Sprint(w.rng.IntN(1000))},
		}
	}
	var obj client.Object = &corev1.ServiceAccount{ObjectMeta: metadata("a")}
	switch w.rng.IntN(5) {
	case 0, 1:
		obj = &corev1.ConfigMap{ObjectMeta: metadata("p"), Data: map[string]string{"secret": name("s"), "peer": name("p")}}
	case 2, 3:
		obj = &corev1.Secret{ObjectMeta: metadata("s")}
		var parent corev1.ConfigMap
		if w.admin.Get(w.Context(), client.ObjectKey{Namespace: namespace, Name: name("p")}, &parent) == nil {
			controlledBy(&parent, obj).SetLabels(map[string]string{"of": string(parent.UID)})
		}
	}
	if w.rng.IntN(6) == 0 {
		Check(w, client.IgnoreNotFound(w.admin.Delete(w.Context(), obj)))
	} else if err := w.admin.Update(w.Context(), obj); apierrors.IsNotFound(err) {
		w.create(obj)
	} else {
		Check(w, err)
	}
}

func (w editor) state(describe func(*corev1.ConfigMap) string) map[string]string {
	state := map[string]string{}
	for i, namespace := range w.namespaces {
		var list corev1.ConfigMapList
		Check(w, w.admin.List(w.Context(), &list, client.InNamespace(namespace)))
		for _, parent := range list.Items {
			state[fmt.Sprint(i, "/", parent.Name)] = describe(&parent)
		}
	}
	return state
}

func TestRandomControllersEndAsOnAPlainManager(t *testing.T) {
	t.Parallel()
	for i := range uint64(*programCount) {
		t.Run(fmt.Sprint("seed ", *Seed+i), func(t *testing.T) {
			t.Parallel()
			var p program
			var editors []editor
			for _, plain := range []bool{true, false} {
				s, rng := newScene(t, plain), rand.New(rand.NewPCG(*Seed+i, 0))
				p = randomProgram(rng, &s.options)
				s.wire = func(n *node) error { return p.wire(t.Context(), n) }
				editors = append(editors, editor{s, rng, s.addNamespaces(3)})
			}
			control, subject := editors[0], editors[1]
			control.scale(1)
			for _, replicas := range []int{1, 3, 2, 3} {
				// The changes meet the handoffs.
				for len(subject.nodes) < replicas {
					subject.start()
				}
				for step := range 60 {
					control.change()
					subject.change()
					if step == 30 {
						subject.scale(replicas)
					}
				}
				stored := func(parent *corev1.ConfigMap) string { return parent.Annotations["answer"] }
				Eventually(t, func() error {
					truth := control.state(func(parent *corev1.ConfigMap) string {
						return Must(p.answer(t.Context(), control.nodes[0].GetClient(), parent))(t)
					})
					if diff := cmp.Diff(truth, control.state(stored)) + cmp.Diff(truth, subject.state(stored)); diff != "" ||
						len(truth) == 0 {
						return fmt.Errorf("%d replicas, %+v, mapping in the shard: %v (-plain +sharded):\n%s",
							replicas, subject.options, p.mapInShard, diff)
					}
					return nil
				})
			}
		})
	}
}

type shardOnly struct{ client.Reader }

func (r shardOnly) List(ctx context.Context, list client.ObjectList, options ...client.ListOption) error {
	return r.Reader.List(sharded.ShardOnly(ctx), list, options...)
}
