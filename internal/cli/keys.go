package cli

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeshard/kubeshard/internal/capability"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// shortKeys spares people the brackets and quotes of a selector's spelling, which works too.
var shortKeys = map[string]shard.Key{
	"uid": shard.UID, "namespace": shard.Namespace, "name": shard.Name, "namespacedName": shard.NamespacedName,
	"owner.uid": shard.OwnerUID, "owner.name": shard.OwnerName, "owner.namespacedName": shard.OwnerNamespacedName,
}

func parseKey(text string) shard.Key {
	if label, ok := strings.CutPrefix(text, "label:"); ok {
		return shard.Label(label)
	}
	if path, ok := strings.CutPrefix(text, "field:"); ok {
		return shard.Field(strings.TrimPrefix(path, "."))
	}
	if key, ok := shortKeys[text]; ok {
		return key
	}
	return shard.Key(text)
}

// shortKey is the reverse of parseKey, for keys and for discovery's entry for labels.
func shortKey(key shard.Key) string {
	for short, long := range shortKeys {
		if long == key {
			return short
		}
	}
	if label, ok := strings.CutPrefix(string(key), "object.metadata.labels["); ok {
		return "label:" + strings.Replace(strings.Trim(label, "']"), "*", "KEY", 1)
	}
	return "field:" + strings.TrimPrefix(string(key), "object.")
}

// selection holds the flags that choose objects and place them.
type selection struct {
	key, hash, labels string
	allNamespaces     bool
}

func (s *selection) addFlags(cmd *cobra.Command) {
	keys := append(slices.Sorted(maps.Keys(shortKeys)), "label:KEY", "field:PATH")
	cmd.Flags().StringVar(&s.key, "key", "namespacedName", "what to hash: "+strings.Join(keys, ", "))
	cmd.Flags().StringVar(&s.hash, "hash", "", "fnv1a or xxh64 (default fnv1a for UIDs, else xxh64)")
	cmd.Flags().StringVarP(&s.labels, "selector", "l", "", "only objects with these labels")
	cmd.Flags().BoolVarP(&s.allNamespaces, "all-namespaces", "A", false, "look in all namespaces")
	complete(cmd, "key", cobra.FixedCompletions(keys[:len(shortKeys)], cobra.ShellCompDirectiveNoFileComp))
	complete(cmd, "hash", cobra.FixedCompletions([]string{string(shard.FNV1a), string(shard.XXH64)}, cobra.ShellCompDirectiveNoFileComp))
}

func (s *selection) locator() (shard.Locator, error) {
	if _, err := shard.NewLocator(parseKey(s.key), ""); err != nil {
		return shard.Locator{}, fmt.Errorf("--key %q is not valid; use %s, label:KEY or field:PATH", s.key, strings.Join(slices.Sorted(maps.Keys(shortKeys)), ", "))
	}
	return shard.NewLocator(parseKey(s.key), shard.Hash(s.hash))
}

// needsWholeObjects reports whether the key lies outside the metadata.
func needsWholeObjects(locator shard.Locator) bool {
	_, err := locator.Point(&metav1.PartialObjectMetadata{})
	return err != nil
}

// advertised returns the collection's entry in discovery, or nil. It fails if that entry lacks
// the key's field, which is then most likely misspelt: every object would have the empty value.
func (a *app) advertised(ctx context.Context, c collection, locator shard.Locator) (*capability.Sharding, error) {
	client, err := a.client()
	if err != nil {
		return nil, err
	}
	entries, err := capability.Discover(ctx, client.Discovery().RESTClient(), c.Resource.GroupVersion())
	entry, ok := entries[c.Resource.Resource]
	if !ok {
		return nil, err
	}
	if needsWholeObjects(locator) && !entry.Supports(locator) {
		return nil, fmt.Errorf("%s cannot be sharded by %s; their keys are %s", c.Resource.GroupResource(), shortKey(locator.Key()), shortKeyList(entry.Keys))
	}
	return &entry, nil
}

func shortKeyList(keys []string) string {
	short := make([]string, len(keys))
	for i, key := range keys {
		short[i] = shortKey(shard.Key(key))
	}
	return strings.Join(short, ", ")
}
