package cli

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/util/managedfields"
	"k8s.io/client-go/discovery"
	"k8s.io/client-go/openapi3"

	"github.com/kubeshard/kubeshard/internal/stream/capability"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// shortKeys spares people the brackets and quotes of a selector's spelling, which works too.
var shortKeys = map[string]shard.Key{
	"uid": shard.UID, "namespace": shard.Namespace, "name": shard.Name, "namespacedName": shard.NamespacedName,
	"owner.uid": shard.OwnerUID, "owner.name": shard.OwnerName, "owner.namespacedName": shard.OwnerNamespacedName,
}

// parseKey takes a key's name in any letter case. A label or a field path is taken as it is written.
func parseKey(text string) shard.Key {
	switch kind, argument, hasArgument := strings.Cut(text, ":"); {
	case hasArgument && strings.EqualFold(kind, "label"):
		return shard.Label(argument)
	case hasArgument && strings.EqualFold(kind, "field"):
		return shard.Field(strings.TrimPrefix(argument, "."))
	}
	for short, key := range shortKeys {
		if strings.EqualFold(text, short) || strings.EqualFold(text, string(key)) {
			return key
		}
	}
	return shard.Key(text)
}

func describe(locator shard.Locator) string {
	return fmt.Sprintf("%s with %s", shortKey(locator.Key()), locator.Hash())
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
	complete(cmd, "hash", cobra.FixedCompletions([]string{string(shard.FNV1a), string(shard.XXH64)},
		cobra.ShellCompDirectiveNoFileComp))
}

func (s *selection) locator() (shard.Locator, error) {
	if _, err := shard.NewLocator(parseKey(s.key), ""); err != nil {
		return shard.Locator{}, fmt.Errorf("--key %q is not valid; use %s, label:KEY or field:PATH",
			s.key, strings.Join(slices.Sorted(maps.Keys(shortKeys)), ", "))
	}
	return shard.NewLocator(parseKey(s.key), shard.Hash(strings.ToLower(s.hash)))
}

// needsWholeObjects reports whether the key lies outside the metadata.
func needsWholeObjects(locator shard.Locator) bool {
	_, err := locator.Point(&metav1.PartialObjectMetadata{})
	return err != nil
}

// advertised returns the collection's entry in discovery, or nil. It fails if the collection lacks
// the key's field, which is then most likely misspelt: every object would have the empty value.
func (a *app) advertised(ctx context.Context, c collection, locator shard.Locator) (*capability.Sharding, error) {
	client, err := a.client()
	if err != nil {
		return nil, err
	}
	entries, err := capability.Discover(ctx, client.Discovery().RESTClient(), c.Resource.GroupVersion())
	entry, found := entries[c.Resource.Resource]
	switch {
	case err != nil:
		return nil, err
	case !found && needsWholeObjects(locator):
		return nil, checkField(client.Discovery(), c, strings.TrimPrefix(shortKey(locator.Key()), "field:"))
	case !found:
		return nil, nil
	case needsWholeObjects(locator) && !entry.Supports(locator):
		return nil, fmt.Errorf("%s cannot be sharded by %s; their keys are %s",
			c.resourceName(), shortKey(locator.Key()), shortKeyList(entry.Keys))
	default:
		return &entry, nil
	}
}

// checkField fails if the server's schema of the collection has no field with this path.
func checkField(client discovery.DiscoveryInterface, c collection, path string) error {
	document, err := openapi3.NewRoot(client.OpenAPIV3()).GVSpec(c.Resource.GroupVersion())
	if err != nil {
		return fmt.Errorf("reading the schema of %s, to check the field %s: %w", c.resourceName(), path, err)
	}
	converter, err := managedfields.NewTypeConverter(document.Components.Schemas, false)
	if err != nil {
		return err
	}
	// Null is a valid value of every field that exists.
	probe := &unstructured.Unstructured{}
	probe.SetGroupVersionKind(c.GroupVersionKind)
	if err := unstructured.SetNestedField(probe.Object, nil, strings.Split(path, ".")...); err != nil {
		return err
	}
	if _, err := converter.ObjectToTyped(probe); err != nil {
		return fmt.Errorf("%s have no field %s; `kubectl explain %[1]s` shows their fields", c.resourceName(), path)
	}
	return nil
}

func shortKeyList(keys []string) string {
	short := make([]string, len(keys))
	for i, key := range keys {
		short[i] = shortKey(shard.Key(key))
	}
	return strings.Join(short, ", ")
}
