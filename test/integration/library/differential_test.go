package library

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
	"sigs.k8s.io/controller-runtime/pkg/source"

	"github.com/kubeshard/kubeshard/pkg/shard"
	"github.com/kubeshard/kubeshard/pkg/sharded"
	. "github.com/kubeshard/kubeshard/test/internal/testenv"
)

var (
	wiringCount = flag.Int("wirings", 6, "the number of random controllers that run beside a plain manager")
	lookFor     = flag.String("look-for", "", "pass over the differences of any other kind")
)

const (
	// A family is a ConfigMap and the objects that concern it.
	families = 48
	// A family is left alone for quietTime after each action, so that its reconciles can be put down to that.
	quietTime = 45 * time.Second
	runTime   = 4 * time.Minute
	longWork  = 40 * time.Second
)

// A plain manager and a changing group of replicas run the same controller on the same objects, on fake time.
func TestReplicasReconcileAsAPlainManagerDoes(t *testing.T) {
	for i := range uint64(*wiringCount) {
		for _, byNamespace := range []bool{false, true} {
			t.Run(fmt.Sprint("seed ", *Seed+i, " namespaces=", byNamespace), func(t *testing.T) {
				rng := rand.New(rand.NewPCG(*Seed+i, 0))
				w := randomWiring(rng)
				if w.ByNamespace = byNamespace; byNamespace {
					w.Key, w.Hash = shard.Namespace, shard.FNV1a
				}
				inModel(t, w.Server, *Seed+i, func(t *testing.T) {
					r := newRun(t, rng, w)
					r.play()
					if err := r.judge(); err != nil {
						t.Errorf("%+v\n%v", w, err)
					}
				})
			})
		}
	}
}

// run is one wiring at work.
type run struct {
	wiring
	rng              *rand.Rand
	control, subject *scene
	parents          []reconcile.Request
	alarms           map[reconcile.Request]time.Time
	channels         map[*node]chan event.GenericEvent
	// values counts the changes. Each object has the number of its last one as its value.
	values int

	mu sync.Mutex // guards journal
	journal
}

func newRun(t *testing.T, rng *rand.Rand, w wiring) *run {
	r := &run{
		wiring: w, rng: rng, control: newScene(t, true), subject: newScene(t, false),
		alarms: map[reconcile.Request]time.Time{}, channels: map[*node]chan event.GenericEvent{}, journal: newJournal(),
	}
	for i := range families {
		// Each has a namespace of its own, since long work holds up its whole namespace under that key.
		parent := requestFor(fmt.Sprintf("%x-team", rng.Uint32()), fmt.Sprint("p", i))[0]
		r.parents = append(r.parents, parent)
		r.put(parent, &corev1.ServiceAccount{}, "ledger-")
		if i < 1 || i > 3 {
			r.put(parent, &corev1.ConfigMap{}, "")
		}
	}
	// These do not exist, since an initial list would take the place of their alarms.
	for _, parent := range r.parents[1:4] {
		r.alarms[parent] = time.Now().Add(time.Minute + time.Duration(rng.Int64N(int64(runTime-time.Minute))))
		r.actions[parent] = []action{{kind: "an alarm", at: r.alarms[parent], repeated: true}}
	}
	for _, s := range []*scene{r.control, r.subject} {
		w.configure(s)
		if w.ByNamespace {
			s.options.OnRelease = func(client.Object) { r.noteMove() }
		}
		s.connect = func(n *node, _ *rest.Config) {
			if !s.plain {
				// A handoff waits for sharded types, so the ledgers can be stale only where they alone lag.
				lagging := []string{"serviceaccounts", "configmaps", "secrets"}[:1+2*(n.id%2)]
				n.net.setLag(pick(rng, 0, w.Lag), lagging...)
			}
			n.net.setIntercept(r.refuseBroken(time.Now()))
		}
		s.wire = func(n *node) error { return r.wire(s, n) }
	}
	return r
}

// noteMove counts a handoff as an upset. A group that divides by load also makes those by itself.
func (r *run) noteMove() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.moves) == 0 || time.Since(r.moves[len(r.moves)-1].at) > time.Second {
		r.moves = append(r.moves, upset{kind: "move", at: time.Now()})
	}
}

// refuseBroken takes the rights to Events from the replicas that are at work by a certain time, from then on. One that
// is still standing by would never start, as under leader election.
func (r *run) refuseBroken(started time.Time) interceptor {
	return func(request *http.Request) (*http.Response, error) {
		if at := r.began.Add(runTime / 2); r.BreaksInformer && at.Sub(started) > crashTime && time.Now().After(at) {
			return refuse("/v1/events")(request)
		}
		return nil, nil
	}
}

func (r *run) wire(s *scene, n *node) error {
	r.channels[n] = make(chan event.GenericEvent, families)
	var priorities sync.Map
	c, err := r.build(s.Context(), n, process{
		channel: r.channels[n], alarms: r.alarms,
		taken: func(request reconcile.Request, priority int) { priorities.Store(request, priority) },
		reconciler: reconcile.Func(func(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
			v := &visit{parent: request, at: time.Now(), by: n.id}
			if priority, known := priorities.Load(request); known {
				v.priority = priority.(int)
			}
			return r.reconcile(ctx, s, n, v)
		}),
	})
	if err == nil && r.WatchesLate && n.id == 1 {
		time.AfterFunc(5*time.Second, func() {
			if err := c.Watch(source.Kind[client.Object](n.GetCache(), &corev1.ServiceAccount{},
				mapping("late-", r.Late))); err != nil {
				s.Error(err)
			}
		})
	}
	return err
}

func (r *run) reconcile(ctx context.Context, s *scene, n *node, v *visit) (result reconcile.Result, err error) {
	if n.dead.Load() {
		return result, nil
	}
	if v.reads, err = r.read(ctx, n.GetClient(), v.parent); err != nil {
		return result, err
	}
	v.readAt = time.Now()
	if !s.plain {
		r.sign(s, n, v)
	}
	time.Sleep(50 * time.Millisecond)
	if r.LongWork && v.parent == r.parents[0] {
		time.Sleep(longWork)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if v.ended = time.Now(); !n.dead.Load() {
		r.visits[s.plain] = append(r.visits[s.plain], v)
	}
	// A clean-up succeeds only some time after the deletion.
	if own := r.truth[nameOf(v.parent, "")]; v.reads[nameOf(v.parent, "")] == absent && len(own) > 0 {
		result.RequeueAfter = max(time.Until(own[len(own)-1].since.Add(longestDelay)), 0)
	}
	return result, nil
}

// sign notes in an object that no controller watches who reconciled last. The next owner must see that.
func (r *run) sign(s *scene, n *node, v *visit) {
	ledger := &corev1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{
		Namespace: v.parent.Namespace, Name: nameOf(v.parent, "ledger-"),
	}}
	r.mu.Lock()
	defer r.mu.Unlock()
	if !n.dead.Load() && s.Context().Err() == nil {
		r.signatures++
		v.signed = strconv.Itoa(r.signatures)
		s.annotate(ledger, v.signed)
	}
}

// read returns values by the names of their objects.
func (r *run) read(ctx context.Context, c client.Reader, parent reconcile.Request) (map[string]string, error) {
	reads := map[string]string{}
	get := func(of reconcile.Request, prefix string, obj client.Object) error {
		err := c.Get(ctx, client.ObjectKey{Namespace: r.namespaceOf(of, prefix), Name: nameOf(of, prefix)}, obj)
		reads[nameOf(of, prefix)] = valueOf(obj)
		return client.IgnoreNotFound(err)
	}
	var children corev1.SecretList
	peer := r.parents[(slices.Index(r.parents, parent)+1)%families]
	err := errors.Join(get(parent, "", &corev1.ConfigMap{}), get(peer, "", &corev1.ConfigMap{}),
		get(parent, "secret-", &corev1.Secret{}), get(parent, "account-", &corev1.ServiceAccount{}),
		get(parent, "late-", &corev1.ServiceAccount{}), get(parent, "ledger-", &corev1.ServiceAccount{}),
		c.List(ctx, &children, client.InNamespace(parent.Namespace), client.MatchingFields{"parent": parent.Name}))
	if reads[nameOf(parent, "")] != absent { // An absent parent has no place under the UID key, so no children lie there.
		reads[nameOf(parent, "child-")] = absent
		for _, child := range children.Items {
			reads[child.Name] = valueOf(&child)
		}
	}
	if r.ReadsAll {
		var all corev1.ConfigMapList
		err = errors.Join(err, c.List(ctx, &all))
		for _, other := range r.parents {
			if other != parent {
				reads[other.Name] = absent
			}
		}
		for _, other := range all.Items {
			if other.Name != parent.Name {
				reads[other.Name] = valueOf(&other)
			}
		}
	}
	return reads, err
}

func nameOf(parent reconcile.Request, prefix string) string { return prefix + parent.Name }

// namespaceOf returns that of a family's object.
func (r *run) namespaceOf(parent reconcile.Request, prefix string) string {
	if r.ByNamespace && slices.Contains([]string{"secret-", "account-", "late-"}, prefix) {
		return r.parents[slices.Index(r.parents, parent)%7].Namespace
	}
	return parent.Namespace
}

// put creates or changes an object of a family.
func (r *run) put(parent reconcile.Request, obj client.Object, prefix string) {
	s := r.subject
	r.values++
	value := strconv.Itoa(r.values)
	obj.SetNamespace(r.namespaceOf(parent, prefix))
	obj.SetName(nameOf(parent, prefix))
	obj.SetAnnotations(map[string]string{"value": value, "for": parent.Namespace})
	if prefix == "child-" && len(obj.GetOwnerReferences()) == 0 {
		value = absent // No list of children shows it.
	}
	r.noteTruth(obj.GetName(), value)
	if err := s.admin.Update(s.Context(), obj); apierrors.IsNotFound(err) {
		s.create(obj)
	} else {
		Check(s, err)
	}
}

func (r *run) remove(parent reconcile.Request, obj client.Object, prefix string) {
	obj.SetNamespace(parent.Namespace)
	obj.SetName(nameOf(parent, prefix))
	r.noteTruth(obj.GetName(), absent)
	Check(r.subject, client.IgnoreNotFound(r.subject.admin.Delete(r.subject.Context(), obj)))
}

func (r *run) noteTruth(name, value string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.truth[name] = append(r.truth[name], state{time.Now(), value})
}

// act does one thing to a family that has been quiet.
func (r *run) act() {
	quiet := slices.DeleteFunc(slices.Clone(r.parents[4:]), func(parent reconcile.Request) bool {
		earlier := r.actions[parent]
		return len(earlier) > 0 && time.Since(earlier[len(earlier)-1].at) < quietTime
	})
	if len(quiet) == 0 {
		return
	}
	parent, s := pick(r.rng, quiet...), r.subject
	stored := &corev1.ConfigMap{}
	exists := s.admin.Get(s.Context(), parent.NamespacedName, stored) == nil
	a := action{at: time.Now(), kind: pick(r.rng, "parent", "deletion", "child", "child", "orphan", "account", "secret",
		"channel", "channel", "late")}
	switch {
	case a.kind == "deletion" && exists:
		r.remove(parent, &corev1.Secret{}, "child-")
		time.Sleep(2*r.Lag + promptTime) // Events of two types have no order.
		r.remove(parent, stored, "")
	case a.kind == "child" && exists:
		r.put(parent, controlledBy(stored, &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Namespace: parent.Namespace}}),
			"child-")
	case a.kind == "orphan":
		r.put(parent, &corev1.Secret{}, "child-")
	case a.kind == "account":
		a.outlivesOwner = true
		r.put(parent, &corev1.ServiceAccount{}, "account-")
	case a.kind == "secret":
		a.outlivesOwner, a.repeated = true, r.Guarded
		r.put(parent, &corev1.Secret{}, "secret-")
	case a.kind == "late":
		a.forwarded, a.outlivesOwner = true, true
		r.put(parent, &corev1.ServiceAccount{}, "late-")
	case a.kind == "channel":
		a.forwarded, a.outlivesOwner = true, true
		// The newest replica may not have started, and the others may be about to stop.
		for _, n := range []*node{r.control.nodes[0], pick(r.rng, s.nodes[:max(len(s.nodes)-1, 1)]...)} {
			r.channels[n] <- event.GenericEvent{Object: &corev1.ConfigMap{
				ObjectMeta: metav1.ObjectMeta{Namespace: parent.Namespace, Name: parent.Name},
			}}
		}
	default:
		a.kind = "parent"
		r.put(parent, &corev1.ConfigMap{}, "")
	}
	if r.ByNamespace && (a.kind == "account" || a.kind == "secret") {
		a.forwarded, a.home = true, r.namespaceOf(parent, a.kind+"-")
	}
	r.actions[parent] = append(r.actions[parent], a)
}

// disturb changes the group, or breaks a replica's connections.
func (r *run) disturb() {
	s := r.subject
	mortal := s.nodes
	if r.WatchesLate {
		mortal = mortal[1:]
	}
	kind := pick(r.rng, "join", "join", "leave", "leave", "crash", "disconnection")
	isCalm := len(r.upsets) == 0 || time.Since(r.upsets[len(r.upsets)-1].at) > crashTime
	u := upset{kind: kind, at: time.Now()}
	switch {
	case kind == "disconnection":
		pick(r.rng, s.nodes...).net.disconnect()
	case len(s.nodes) < 2 || kind == "join" && len(s.nodes) < 5:
		u.kind = "join"
		s.start()
	case kind == "crash" && isCalm:
		victim := pick(r.rng, mortal...)
		others := slices.DeleteFunc(slices.Clone(s.nodes), victim.is)
		u.orphans, u.safe = r.shareOf(&corev1.ConfigMapList{}, victim), r.shareOf(&corev1.ConfigMapList{}, others...)
		for _, ledger := range r.shareOf(&corev1.ServiceAccountList{}, others...) { // Each namespace has one.
			u.safeHomes = append(u.safeHomes, ledger.Namespace)
		}
		s.crash(victim)
	default:
		leaver := pick(r.rng, mortal...)
		u.kind, s.nodes = "leave", slices.DeleteFunc(s.nodes, leaver.is)
		time.AfterFunc(time.Millisecond, leaver.stop)
	}
	r.upsets = append(r.upsets, u)
}

func (n *node) is(other *node) bool { return n == other }

// shareOf names the objects of the list's type that these nodes own.
func (r *run) shareOf(list client.ObjectList, nodes ...*node) (names []reconcile.Request) {
	for _, n := range nodes {
		Check(r.subject, n.GetCache().List(sharded.ShardOnly(r.subject.Context()), list))
		Check(r.subject, meta.EachListItem(list, func(item runtime.Object) error {
			names = append(names, reconcile.Request{NamespacedName: client.ObjectKeyFromObject(item.(client.Object))})
			return nil
		}))
	}
	return names
}

func (r *run) play() {
	r.control.scale(1)
	r.upsets = []upset{{kind: "join", at: time.Now()}}
	r.subject.scale(1 + r.rng.IntN(3))
	time.Sleep(15 * time.Second)
	broken := false
	for time.Since(r.began) < runTime {
		if r.act(); r.rng.IntN(20) == 0 {
			time.Sleep(time.Duration(r.rng.IntN(300)) * time.Millisecond)
			r.disturb()
		}
		if !broken && r.BreaksInformer && time.Since(r.began) > runTime/2 {
			broken, r.upsets = true, append(r.upsets, upset{kind: "disconnection", at: time.Now()})
			for _, n := range append(r.control.nodes[:1:1], r.subject.nodes...) {
				n.net.disconnectFrom("/v1/events")
			}
		}
		time.Sleep(time.Duration(100+r.rng.IntN(1500)) * time.Millisecond)
	}
	time.Sleep(2 * quietTime)
}

// history describes what happened to a family, for a failure's message.
func (r *run) history(parent reconcile.Request) string {
	var lines []string
	add := func(at time.Time, what string) {
		lines = append(lines, fmt.Sprintf("\t%8.3f %s", at.Sub(r.began).Seconds(), what))
	}
	for _, u := range r.upsets {
		add(u.at, strings.ToUpper(u.kind))
	}
	for _, a := range r.actions[parent] {
		add(a.at, "action: "+a.kind)
	}
	for plain, visits := range r.visits {
		for _, v := range visits {
			if v.parent == parent {
				add(v.at, fmt.Sprintf("plain=%v, replica %d, priority %d, read %v", plain, v.by, v.priority, v.ownReads()))
			}
		}
	}
	slices.Sort(lines)
	return strings.Join(lines, "\n")
}
