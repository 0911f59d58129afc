// Package sites makes and changes the objects of the example that owns namespaces, and checks what it has done with
// them.
package sites

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"path/filepath"
	"sync"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kubeshard/kubeshard/examples/sites/api"
	"github.com/kubeshard/kubeshard/internal/devcluster/bundles"
	"github.com/kubeshard/kubeshard/internal/devcluster/manifest"
	"github.com/kubeshard/kubeshard/internal/group/leases"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// Account matches the example's manifests.
var Account = bundles.Account{
	User: "system:serviceaccount:site-system:site-controller", LeaseNamespace: "site-system", Group: "sites",
}

const (
	// Teams is the number of namespaces, which are named team-0 and so on.
	Teams = 100
	// keySize is about that of a private key and its certificate, as PEM.
	keySize   = 3000
	authority = "company"
)

// World is some Sites, each with a Secret. They share one Authority, whose Secret is in the operator's namespace.
type World struct {
	client.WithWatch
	// Sites is how many Populate has made.
	Sites int
	// KeySize is the bytes in each new Secret.
	KeySize int

	mu sync.Mutex // guards the fields below
	// contents holds what was last written to each Secret, and random makes more.
	contents map[client.ObjectKey][]byte
	random   *rand.ChaCha8
}

var certificate = client.ObjectKey{Namespace: Account.LeaseNamespace, Name: authority}

// Install applies the example's manifests, and makes the namespaces and the Authority.
func Install(ctx context.Context, config *rest.Config, root string) (*World, error) {
	scheme := runtime.NewScheme()
	objects, err := manifest.Read(filepath.Join(root, "examples", "sites", "manifests"))
	if err := errors.Join(err, corev1.AddToScheme(scheme), api.AddToScheme(scheme)); err != nil {
		return nil, err
	}
	if err := manifest.Apply(ctx, config, objects, manifest.Workers); err != nil {
		return nil, err
	}
	w := &World{KeySize: keySize, contents: map[client.ObjectKey][]byte{}, random: rand.NewChaCha8([32]byte{})}
	if w.WithWatch, err = client.NewWithWatch(config, client.Options{Scheme: scheme}); err != nil {
		return nil, err
	}
	return w, errors.Join(
		inParallel(ctx, Teams, func(ctx context.Context, i int) error {
			return w.Create(ctx, &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: Key(i).Namespace}})
		}),
		w.Create(ctx, w.newSecret(certificate)),
		w.Create(ctx, &api.Authority{
			ObjectMeta: metav1.ObjectMeta{Name: authority},
			Spec:       api.AuthoritySpec{Namespace: certificate.Namespace, Secret: certificate.Name},
		}))
}

func inParallel(ctx context.Context, n int, do func(context.Context, int) error) error {
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(manifest.Workers)
	for i := range n {
		group.Go(func() error { return do(ctx, i) })
	}
	return group.Wait()
}

// Key names the i-th Site, and its Secret.
func Key(i int) client.ObjectKey {
	return client.ObjectKey{Namespace: fmt.Sprint("team-", i%Teams), Name: fmt.Sprint("site-", i)}
}

func (w *World) newSecret(key client.ObjectKey) *corev1.Secret {
	content := make([]byte, w.KeySize)
	w.mu.Lock()
	defer w.mu.Unlock()
	_, _ = w.random.Read(content) // It never fails.
	w.contents[key] = content
	return &corev1.Secret{
		ObjectMeta: metav1.ObjectMeta{Namespace: key.Namespace, Name: key.Name},
		Data:       map[string][]byte{api.DataKey: content},
	}
}

// Populate makes n Sites.
func (w *World) Populate(ctx context.Context, n int) error {
	w.Sites = n
	return inParallel(ctx, n, func(ctx context.Context, i int) error {
		secret := w.newSecret(Key(i))
		site := &api.Site{ObjectMeta: secret.ObjectMeta, Spec: api.SiteSpec{KeySecret: secret.Name, Authority: authority}}
		return errors.Join(w.Create(ctx, secret), w.Create(ctx, site))
	})
}

// ChangeKey gives the i-th Site a new key. It calls expect with the Site's next fingerprint before it writes.
func (w *World) ChangeKey(ctx context.Context, i int, expect func(fingerprint string)) error {
	secret := w.newSecret(Key(i))
	expect(w.fingerprintOf(Key(i)))
	return w.Update(ctx, secret)
}

// ChangeCertificate changes the Secret that all Sites share.
func (w *World) ChangeCertificate(ctx context.Context) error {
	return w.Update(ctx, w.newSecret(certificate))
}

func (w *World) fingerprintOf(site client.ObjectKey) string {
	w.mu.Lock()
	defer w.mu.Unlock()
	return api.Fingerprint(w.contents[site], w.contents[certificate])
}

// Right counts the Sites that have the fingerprint of the present Secrets.
func (w *World) Right(ctx context.Context) (right int, err error) {
	var all api.SiteList
	err = w.List(ctx, &all)
	for _, site := range all.Items {
		if site.Status.Fingerprint == w.fingerprintOf(client.ObjectKeyFromObject(&site)) {
			right++
		}
	}
	return right, err
}

// Converged fails unless every Site is right.
func (w *World) Converged(ctx context.Context) error {
	right, err := w.Right(ctx)
	if err == nil && right != w.Sites {
		return fmt.Errorf("%d of %d Sites have the right fingerprint", right, w.Sites)
	}
	return err
}

// AllWork fails unless the replicas with these identities each work on some namespaces, and no handoff is under way.
func AllWork(ctx context.Context, client kubernetes.Interface, identities []string) error {
	list, err := client.CoordinationV1().Leases(Account.LeaseNamespace).List(ctx,
		metav1.ListOptions{LabelSelector: leases.GroupLabel + "=" + Account.Group})
	if err != nil {
		return err
	}
	var working []string
	var covered shard.Set
	for _, lease := range list.Items {
		m, _ := leases.Read[leases.Member](&lease) // The plan is no member.
		if !m.Claims.IsEmpty() && m.Idle.IsEmpty() && m.Claims.Equal(m.Target.Set) {
			working, covered = append(working, m.Identity), covered.Union(m.Claims.Set)
		}
	}
	if !sets.New(working...).Equal(sets.New(identities...)) || !covered.Equal(shard.All()) {
		return fmt.Errorf("of %v, %v have their shares", identities, working)
	}
	return nil
}
