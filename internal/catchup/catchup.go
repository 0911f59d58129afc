// Package catchup waits for a stock client-go informer to show every write that has finished.
package catchup

import (
	"context"
	"maps"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/resourceversion"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/tools/pager"
)

const (
	pollPeriod = 10 * time.Millisecond
	// relistPeriod is how long to wait before listing again. That matters where resourceVersions cannot be ordered: the
	// store must then show exactly the listed version, and may already have moved past it.
	relistPeriod = 5 * time.Second
)

// Wait lists what the informer follows, and returns once its store is at least as recent. A quiet
// watch may not reach the list's revision for a minute, so the objects are compared one by one.
func Wait(ctx context.Context, lister cache.ListerWithContext, store cache.Store) error {
	var behind map[string]string // the listed version of each object that the store lacks, or "" if none was listed
	for {
		listed, listedAt, err := list(ctx, lister, store)
		if err != nil {
			return err
		}
		if behind == nil {
			behind = maps.Clone(listed)
			for _, key := range store.ListKeys() {
				behind[key] = listed[key]
			}
		}
		for key := range behind {
			behind[key] = listed[key]
		}
		err = wait.PollUntilContextTimeout(ctx, pollPeriod, relistPeriod, true, func(context.Context) (bool, error) {
			reached := store.LastStoreSyncResourceVersion()
			maps.DeleteFunc(behind, func(key, version string) bool { return shows(store, key, version, listedAt, reached) })
			if len(behind) == 0 {
				// While we waited, the watch may have added objects that were deleted before the list. Wait for those
				// to go too.
				for _, key := range store.ListKeys() {
					if listed[key] == "" && !shows(store, key, "", listedAt, reached) && isOrdered(listedAt) {
						behind[key] = ""
					}
				}
			}
			return len(behind) == 0 || atLeast(reached, listedAt), nil
		})
		if err == nil || ctx.Err() != nil {
			return ctx.Err()
		}
	}
}

// list returns the version of each object. It stops early once the store has passed the list's revision.
func list(
	ctx context.Context, lister cache.ListerWithContext, store cache.Store,
) (versions map[string]string, listedAt string, err error) {
	versions = map[string]string{}
	pages := pager.New(func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
		page, err := lister.ListWithContext(ctx, options)
		if err != nil {
			return nil, err
		}
		listMeta, err := meta.ListAccessor(page)
		if err != nil {
			return nil, err
		}
		listedAt = listMeta.GetResourceVersion()
		if atLeast(store.LastStoreSyncResourceVersion(), listedAt) {
			listMeta.SetContinue("")
		}
		return page, nil
	})
	pages.PageBufferSize = 0
	err = pages.EachListItem(ctx, metav1.ListOptions{}, func(obj runtime.Object) error {
		accessor, err := meta.Accessor(obj)
		if err == nil {
			versions[cache.MetaObjectToName(accessor).String()] = accessor.GetResourceVersion()
		}
		return err
	})
	if err != nil {
		return nil, "", err
	}
	return versions, listedAt, nil
}

// shows reports whether the store has an object at its listed version or a later one, or has seen its deletion. An
// empty version means that the list did not contain the object. reached is the store's own resourceVersion.
func shows(store cache.Store, key, version, listedAt, reached string) bool {
	obj, found, _ := store.GetByKey(key)
	if !found {
		return version == "" || atLeast(reached, version)
	}
	stored := obj.(metav1.Object).GetResourceVersion()
	if version == "" {
		return atLeast(stored, listedAt)
	}
	return stored == version || atLeast(stored, version)
}

// atLeast is false for versions that cannot be ordered.
func atLeast(a, b string) bool {
	order, err := resourceversion.CompareResourceVersion(a, b)
	return err == nil && order >= 0
}

func isOrdered(version string) bool { return atLeast(version, version) }
