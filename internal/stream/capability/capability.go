// Package capability reads what discovery says about sharding. Stock client-go
// drops that field when it decodes, so the document is read here.
package capability

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/rest"

	"github.com/kubeshard/kubeshard/internal/keyspace"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// Sharding is a resource's entry in discovery.
type Sharding struct {
	Keys      []string `json:"keys"`
	Hashes    []string `json:"hashes"`
	MaxRanges int      `json:"maxRanges"`
	Indexed   bool     `json:"indexed"`
}

// Upstream is what a stock server with the gate on applies, without advertising it.
var Upstream = Sharding{
	Keys:      []string{string(shard.UID), string(shard.Namespace)},
	Hashes:    []string{string(shard.FNV1a)},
	MaxRanges: keyspace.MaxRanges,
}

// Supports reports whether the entry lists the locator's key and hash.
func (s Sharding) Supports(locator shard.Locator) bool {
	key, err := keyspace.ParseKey(string(locator.Key()))
	return err == nil && slices.Contains(s.Keys, key.DiscoveryName()) && slices.Contains(s.Hashes, string(locator.Hash()))
}

// Discover returns the advertised resources of a group version, by name.
func Discover(ctx context.Context, client rest.Interface, gv schema.GroupVersion) (map[string]Sharding, error) {
	all, err := read(ctx, client, gv)
	advertised := map[string]Sharding{}
	for name, entry := range all {
		if entry != nil {
			advertised[name] = *entry
		}
	}
	return advertised, err
}

// read returns all resources of a group version, with nil for those that are not advertised.
func read(ctx context.Context, client rest.Interface, gv schema.GroupVersion) (map[string]*Sharding, error) {
	path := []string{"/apis", gv.Group, gv.Version}
	if gv.Group == "" {
		path = []string{"/api", gv.Version}
	}
	var document struct {
		Resources []struct {
			Name     string    `json:"name"`
			Sharding *Sharding `json:"sharding"`
		} `json:"resources"`
	}
	body, err := client.Get().AbsPath(path...).SetHeader("Accept", "application/json").DoRaw(ctx)
	if err == nil {
		err = json.Unmarshal(body, &document)
	}
	if err != nil {
		return nil, fmt.Errorf("reading discovery for %s: %w", gv, err)
	}
	entries := map[string]*Sharding{}
	for _, resource := range document.Resources {
		entries[resource.Name] = resource.Sharding
	}
	return entries, nil
}

// IsRejection reports whether a server refused a request for its selector. Stock v1.37 does so with a 500.
func IsRejection(err error) bool {
	var status apierrors.APIStatus
	return errors.As(err, &status) && strings.Contains(strings.ToLower(status.Status().Message), "shard selector")
}
