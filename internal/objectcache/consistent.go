package objectcache

import (
	"context"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

// Consistent adds read-your-writes consistency to a client that has controller-runtime's own turned off. That waits for
// each write to arrive on the watch, and a write to another shard's object never does.
func (c *Cache) Consistent(inner client.Client, dryRun bool) client.Client {
	return consistentClient{Client: inner, stores: c, dryRun: dryRun}
}

type consistentClient struct {
	client.Client
	stores *Cache
	dryRun bool
}

// storeOf returns nil if the request need not be tracked, or will fail.
func (c consistentClient) storeOf(obj runtime.Object, optedOut bool) *Store {
	if s, err := c.stores.Of(obj); err == nil && !optedOut {
		return s
	}
	return nil
}

func (c consistentClient) Get(
	ctx context.Context, key client.ObjectKey, obj client.Object, options ...client.GetOption,
) error {
	if s := c.storeOf(obj, new(client.GetOptions).ApplyOptions(options).DisableReadYourWritesConsistency); s != nil {
		if err := s.awaitWrites(ctx, key); err != nil {
			return err
		}
	}
	return c.Client.Get(ctx, key, obj, options...)
}

func (c consistentClient) List(ctx context.Context, list client.ObjectList, options ...client.ListOption) error {
	if s := c.storeOf(list, new(client.ListOptions).ApplyOptions(options).DisableReadYourWritesConsistency); s != nil {
		if err := s.awaitWrites(ctx, client.ObjectKey{}); err != nil {
			return err
		}
	}
	return c.Client.List(ctx, list, options...)
}

// track sends a write whose answer is put into obj, and records that for later reads to wait for.
func (c consistentClient) track(obj client.Object, optedOut bool, send func() error) error {
	s := c.storeOf(obj, optedOut)
	if s == nil {
		return send()
	}
	defer s.beginWrite(obj)()
	err := send()
	if err == nil {
		s.noteWrite(obj, s.writeOf(obj))
	}
	return err
}

// trackApply is track for an answer that is put into an apply configuration.
func (c consistentClient) trackApply(configuration runtime.ApplyConfiguration, optedOut bool, send func() error) error {
	obj, err := contentOf(configuration)
	if err != nil || optedOut {
		return send()
	}
	f := form{obj.GroupVersionKind(), asStruct}
	if _, isUnstructured := configuration.(runtime.Unstructured); isUnstructured {
		f.representation = asUnstructured
	}
	s, err := c.stores.main.ofForm(f)
	if err != nil {
		return send()
	}
	defer s.beginWrite(obj)()
	if err := send(); err != nil {
		return err
	}
	if obj, err = contentOf(configuration); err == nil {
		s.noteWrite(obj, s.writeOf(obj))
	}
	return err
}

func contentOf(configuration runtime.ApplyConfiguration) (*unstructured.Unstructured, error) {
	content, err := runtime.DefaultUnstructuredConverter.ToUnstructured(configuration)
	return &unstructured.Unstructured{Object: content}, err
}

func (c consistentClient) Create(ctx context.Context, obj client.Object, options ...client.CreateOption) error {
	return c.track(obj, new(client.CreateOptions).ApplyOptions(options).DisableReadYourWritesConsistency,
		func() error { return c.Client.Create(ctx, obj, options...) })
}

func (c consistentClient) Update(ctx context.Context, obj client.Object, options ...client.UpdateOption) error {
	return c.track(obj, new(client.UpdateOptions).ApplyOptions(options).DisableReadYourWritesConsistency,
		func() error { return c.Client.Update(ctx, obj, options...) })
}

func (c consistentClient) Patch(
	ctx context.Context, obj client.Object, patch client.Patch, options ...client.PatchOption,
) error {
	return c.track(obj, new(client.PatchOptions).ApplyOptions(options).DisableReadYourWritesConsistency,
		func() error { return c.Client.Patch(ctx, obj, patch, options...) })
}

func (c consistentClient) Apply(
	ctx context.Context, configuration runtime.ApplyConfiguration, options ...client.ApplyOption,
) error {
	return c.trackApply(configuration, new(client.ApplyOptions).ApplyOptions(options).DisableReadYourWritesConsistency,
		func() error { return c.Client.Apply(ctx, configuration, options...) })
}

func (c consistentClient) Delete(ctx context.Context, obj client.Object, options ...client.DeleteOption) error {
	applied := new(client.DeleteOptions).ApplyOptions(options)
	s := c.storeOf(obj, applied.DisableReadYourWritesConsistency || c.dryRun || len(applied.DryRun) > 0)
	if s == nil {
		return c.Client.Delete(ctx, obj, options...)
	}
	w, err := s.deletionOf(ctx, obj, applied.Preconditions)
	if err != nil {
		return err
	}
	defer s.beginWrite(obj)()
	switch err = c.Client.Delete(ctx, obj, options...); {
	case err != nil:
	case w.revision == 0 || w.deleted == "":
		s.noteUnknownWrite()
	default:
		s.noteWrite(obj, w)
	}
	return err
}

func (c consistentClient) DeleteAllOf(
	ctx context.Context, obj client.Object, options ...client.DeleteAllOfOption,
) error {
	applied := new(client.DeleteAllOfOptions).ApplyOptions(options)
	if s := c.storeOf(obj, applied.DeleteOptions.DisableReadYourWritesConsistency); s != nil {
		defer s.noteUnknownWrite() // One that fails may have deleted some objects.
	}
	return c.Client.DeleteAllOf(ctx, obj, options...)
}

func (c consistentClient) Status() client.SubResourceWriter { return c.SubResource("status") }

func (c consistentClient) SubResource(name string) client.SubResourceClient {
	return consistentSubResource{c.Client.SubResource(name), c}
}

type consistentSubResource struct {
	client.SubResourceClient
	parent consistentClient
}

func (c consistentSubResource) Update(
	ctx context.Context, obj client.Object, options ...client.SubResourceUpdateOption,
) error {
	optedOut := new(client.SubResourceUpdateOptions).ApplyOptions(options).DisableReadYourWritesConsistency
	return c.parent.track(obj, optedOut, func() error { return c.SubResourceClient.Update(ctx, obj, options...) })
}

func (c consistentSubResource) Patch(
	ctx context.Context, obj client.Object, patch client.Patch, options ...client.SubResourcePatchOption,
) error {
	optedOut := new(client.SubResourcePatchOptions).ApplyOptions(options).DisableReadYourWritesConsistency
	return c.parent.track(obj, optedOut, func() error { return c.SubResourceClient.Patch(ctx, obj, patch, options...) })
}

func (c consistentSubResource) Apply(
	ctx context.Context, configuration runtime.ApplyConfiguration, options ...client.SubResourceApplyOption,
) error {
	optedOut := new(client.SubResourceApplyOptions).ApplyOpts(options).DisableReadYourWritesConsistency
	return c.parent.trackApply(configuration, optedOut,
		func() error { return c.SubResourceClient.Apply(ctx, configuration, options...) })
}
