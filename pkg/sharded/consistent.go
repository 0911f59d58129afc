package sharded

import (
	"context"
	"slices"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

// consistentClient implements read-your-writes consistency for the sharded types, in place of controller-runtime. Its
// implementation waits for each write to arrive on the watch, and a write to another shard's object never does.
type consistentClient struct {
	client.Client
	stores *stores
	dryRun bool
}

// takenOver is the option that turns controller-runtime's own consistency off for a request.
const takenOver = client.DisableReadYourWritesConsistency

// sharded returns the store of a sharded type, or nil for a type that is left to controller-runtime.
func (c consistentClient) sharded(obj runtime.Object) *store {
	if s, err := c.stores.of(obj); err == nil && s.kind != nil {
		return s
	}
	return nil
}

func (c consistentClient) Get(
	ctx context.Context, key client.ObjectKey, obj client.Object, options ...client.GetOption,
) error {
	if s := c.sharded(obj); s != nil && !new(client.GetOptions).ApplyOptions(options).DisableReadYourWritesConsistency {
		if err := s.awaitWrites(ctx, key); err != nil {
			return err
		}
		options = append(slices.Clip(options), takenOver)
	}
	return c.Client.Get(ctx, key, obj, options...)
}

func (c consistentClient) List(ctx context.Context, list client.ObjectList, options ...client.ListOption) error {
	if s := c.sharded(list); s != nil && !new(client.ListOptions).ApplyOptions(options).DisableReadYourWritesConsistency {
		if err := s.awaitWrites(ctx, client.ObjectKey{}); err != nil {
			return err
		}
		options = append(slices.Clip(options), takenOver)
	}
	return c.Client.List(ctx, list, options...)
}

// target is what a write changes. Its store is nil if the type is not sharded.
type target struct {
	store  *store
	object client.Object
}

func (c consistentClient) targetOf(obj client.Object) target { return target{c.sharded(obj), obj} }

// tracked sends a write with controller-runtime's consistency turned off, and records the result for later reads to
// wait for. If the type is not sharded or the caller has opted out, it just sends the write.
func tracked[Option any](
	t target, optedOut bool, options []Option, own Option, send func(...Option) error, note func(*store) error,
) error {
	if t.store == nil || optedOut {
		return send(options...)
	}
	defer t.store.beginWrite(t.object)()
	if err := send(append(slices.Clip(options), own)...); err != nil {
		return err
	}
	return note(t.store)
}

func returned(obj client.Object) func(*store) error {
	return func(s *store) error {
		s.noteWrite(obj, "")
		return nil
	}
}

func (c consistentClient) Create(ctx context.Context, obj client.Object, options ...client.CreateOption) error {
	optedOut := new(client.CreateOptions).ApplyOptions(options).DisableReadYourWritesConsistency
	send := func(options ...client.CreateOption) error { return c.Client.Create(ctx, obj, options...) }
	return tracked[client.CreateOption](c.targetOf(obj), optedOut, options, takenOver, send, returned(obj))
}

func (c consistentClient) Update(ctx context.Context, obj client.Object, options ...client.UpdateOption) error {
	optedOut := new(client.UpdateOptions).ApplyOptions(options).DisableReadYourWritesConsistency
	send := func(options ...client.UpdateOption) error { return c.Client.Update(ctx, obj, options...) }
	return tracked[client.UpdateOption](c.targetOf(obj), optedOut, options, takenOver, send, returned(obj))
}

func (c consistentClient) Patch(
	ctx context.Context, obj client.Object, patch client.Patch, options ...client.PatchOption,
) error {
	optedOut := new(client.PatchOptions).ApplyOptions(options).DisableReadYourWritesConsistency
	send := func(options ...client.PatchOption) error { return c.Client.Patch(ctx, obj, patch, options...) }
	return tracked[client.PatchOption](c.targetOf(obj), optedOut, options, takenOver, send, returned(obj))
}

func (c consistentClient) Delete(ctx context.Context, obj client.Object, options ...client.DeleteOption) error {
	applied := new(client.DeleteOptions).ApplyOptions(options)
	t := c.targetOf(obj)
	var deleted types.UID
	if t.store != nil && !c.dryRun && len(applied.DryRun) == 0 && !applied.DisableReadYourWritesConsistency {
		var err error
		if deleted, err = t.store.uidToDelete(ctx, obj, applied.Preconditions); err != nil {
			return err
		}
	}
	send := func(options ...client.DeleteOption) error { return c.Client.Delete(ctx, obj, options...) }
	return tracked[client.DeleteOption](t, applied.DisableReadYourWritesConsistency, options, takenOver, send,
		func(s *store) error {
			s.noteWrite(obj, deleted)
			return nil
		})
}

func (c consistentClient) Apply(
	ctx context.Context, configuration runtime.ApplyConfiguration, options ...client.ApplyOption,
) error {
	optedOut := new(client.ApplyOptions).ApplyOptions(options).DisableReadYourWritesConsistency
	send := func(options ...client.ApplyOption) error { return c.Client.Apply(ctx, configuration, options...) }
	return tracked[client.ApplyOption](c.targetOfApply(configuration), optedOut, options, takenOver, send,
		applied(configuration))
}

func (c consistentClient) targetOfApply(configuration runtime.ApplyConfiguration) target {
	obj, err := contentOf(configuration)
	if err != nil || c.stores.kinds[obj.GroupVersionKind().GroupKind()] == nil {
		return target{}
	}
	if _, isUnstructured := configuration.(runtime.Unstructured); isUnstructured {
		return c.targetOf(obj)
	}
	return target{c.stores.ofForm(form{obj.GroupVersionKind(), asStruct}), obj}
}

func applied(configuration runtime.ApplyConfiguration) func(*store) error {
	return func(s *store) error {
		obj, err := contentOf(configuration)
		if err == nil {
			s.noteWrite(obj, "")
		}
		return err
	}
}

func contentOf(configuration runtime.ApplyConfiguration) (*unstructured.Unstructured, error) {
	content, err := runtime.DefaultUnstructuredConverter.ToUnstructured(configuration)
	return &unstructured.Unstructured{Object: content}, err
}

func (c consistentClient) Status() client.SubResourceWriter { return c.SubResource("status") }

func (c consistentClient) SubResource(name string) client.SubResourceClient {
	return consistentSubResource{c.Client.SubResource(name), c}
}

type consistentSubResource struct {
	client.SubResourceClient
	parent consistentClient
}

// takenOverSubResource is takenOver for subresources.
type takenOverSubResource struct{}

func (takenOverSubResource) ApplyToSubResourceUpdate(o *client.SubResourceUpdateOptions) {
	takenOver.ApplyToUpdate(&o.UpdateOptions)
}

func (takenOverSubResource) ApplyToSubResourcePatch(o *client.SubResourcePatchOptions) {
	takenOver.ApplyToPatch(&o.PatchOptions)
}

func (takenOverSubResource) ApplyToSubResourceApply(o *client.SubResourceApplyOptions) {
	takenOver.ApplyToApply(&o.ApplyOptions)
}

func (c consistentSubResource) Update(
	ctx context.Context, obj client.Object, options ...client.SubResourceUpdateOption,
) error {
	optedOut := new(client.SubResourceUpdateOptions).ApplyOptions(options).DisableReadYourWritesConsistency
	send := func(options ...client.SubResourceUpdateOption) error {
		return c.SubResourceClient.Update(ctx, obj, options...)
	}
	return tracked[client.SubResourceUpdateOption](c.parent.targetOf(obj), optedOut, options, takenOverSubResource{},
		send, returned(obj))
}

func (c consistentSubResource) Patch(
	ctx context.Context, obj client.Object, patch client.Patch, options ...client.SubResourcePatchOption,
) error {
	optedOut := new(client.SubResourcePatchOptions).ApplyOptions(options).DisableReadYourWritesConsistency
	send := func(options ...client.SubResourcePatchOption) error {
		return c.SubResourceClient.Patch(ctx, obj, patch, options...)
	}
	return tracked[client.SubResourcePatchOption](c.parent.targetOf(obj), optedOut, options, takenOverSubResource{},
		send, returned(obj))
}

func (c consistentSubResource) Apply(
	ctx context.Context, configuration runtime.ApplyConfiguration, options ...client.SubResourceApplyOption,
) error {
	optedOut := new(client.SubResourceApplyOptions).ApplyOpts(options).DisableReadYourWritesConsistency
	send := func(options ...client.SubResourceApplyOption) error {
		return c.SubResourceClient.Apply(ctx, configuration, options...)
	}
	return tracked[client.SubResourceApplyOption](c.parent.targetOfApply(configuration), optedOut, options,
		takenOverSubResource{}, send, applied(configuration))
}
