package apiserver

import (
	"encoding/json"
	"fmt"
	"math"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/discovery"

	. "github.com/kubeshard/kubeshard/test/internal/testenv"
)

type sharding struct {
	Keys, Hashes []string
	MaxRanges    int
	Indexed      bool
}

type discoveryEntry struct {
	Name, Resource string // in legacy and in aggregated discovery
	Namespaced     bool
	Verbs          []string
	Sharding       *sharding
}

// discover returns legacy discovery, once aggregated discovery agrees with it.
func discover(t *testing.T, a *api) map[schema.GroupVersionResource]discoveryEntry {
	t.Helper()
	entries := map[schema.GroupVersionResource]discoveryEntry{}
	Eventually(t, func() error {
		for _, root := range []string{"/api", "/apis"} {
			var aggregated struct {
				Items []struct {
					Metadata struct{ Name string }
					Versions []struct {
						Version   string
						Resources []discoveryEntry
					}
				}
			}
			Check(t, json.Unmarshal(a.fetch(t, http.MethodGet, root, "Accept", discovery.AcceptV2).body, &aggregated))
			for _, group := range aggregated.Items {
				for _, version := range group.Versions {
					gv := schema.GroupVersion{Group: group.Metadata.Name, Version: version.Version}
					var legacy struct{ Resources []discoveryEntry }
					if err := json.Unmarshal(a.fetch(t, http.MethodGet, root+"/"+gv.String()).body, &legacy); err != nil {
						return err
					}
					for _, entry := range legacy.Resources {
						entries[gv.WithResource(entry.Name)] = entry
					}
					for _, entry := range version.Resources {
						if diff := cmp.Diff(entries[gv.WithResource(entry.Resource)].Sharding, entry.Sharding); diff != "" {
							return fmt.Errorf("%v %s (-legacy +aggregated):\n%s", gv, entry.Resource, diff)
						}
					}
				}
			}
		}
		return nil
	})
	return entries
}

func TestEveryAdvertisedKeyPartitionsItsResource(t *testing.T) {
	a := shared(t, "index")
	a.namespace(t, "walk", 0)
	for i := range 8 {
		a.Apply(t, Widgets, Parse(t,
			`{apiVersion: test.example.com/v1, kind: Widget, metadata: {name: w%d, namespace: walk, labels: {team: t%[1]d}}, `+
				`spec: {color: c%[1]d}}`, i))
		a.Apply(t, Pods,
			Parse(t,
				`{apiVersion: v1, kind: Pod, metadata: {name: p%d, namespace: walk}, spec: {nodeName: n%[1]d, containers: `+
					`[{name: c, image: i}]}}`, i))
	}
	advertised, objects := 0, 0
	for resource, entry := range discover(t, a) {
		if watchable := slices.Contains(entry.Verbs, "watch"); watchable != (entry.Sharding != nil) {
			t.Errorf("%v: verbs %v, sharding %v", resource, entry.Verbs, entry.Sharding)
		}
		if entry.Sharding == nil || resource.Group == Widgets.Group && resource != Widgets {
			continue
		}
		want := sharding{
			Keys:      append(slices.Clone(metadataKeys[:7]), "object.metadata.labels[*]"),
			Hashes:    hashes,
			MaxRanges: 256,
		}
		want.Indexed = resource.Resource != "events" // They have no watch cache.
		if !entry.Namespaced {
			want.Keys = slices.Delete(want.Keys, 1, 2)
		}
		want.Keys = append(want.Keys,
			map[schema.GroupVersionResource][]string{
				Pods: {"object.spec.nodeName"}, Widgets: {"object.spec.color"},
			}[resource]...)
		if diff := cmp.Diff(want, *entry.Sharding); diff != "" {
			t.Errorf("%v (-want +got):\n%s", resource, diff)
		}
		r := request{resource: resource}
		r.headers = []string{"Accept", "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"}
		if resource == Pods || resource == Widgets {
			r.headers = nil // The model needs their specs.
		}
		all := a.list(t, r)
		advertised, objects = advertised+1, objects+len(all.Items)
		r = r.with("resourceVersion", all.ResourceVersion, "resourceVersionMatch", "Exact")
		for _, key := range entry.Sharding.Keys {
			for _, hash := range entry.Sharding.Hashes {
				for _, part := range [][2]uint64{{0, 1<<63 - 1}, {1 << 63, math.MaxUint64}} {
					s := shard{strings.Replace(key, "[*]", "['team']", 1), hash, [][2]uint64{part}}
					var want, got []types.UID
					for i := range all.Items {
						if s.holds(&all.Items[i]) {
							want = append(want, all.Items[i].UID)
						}
					}
					list := a.list(t, r.with("shardSelector", s.String()))
					for _, o := range list.Items {
						got = append(got, o.UID)
					}
					if !slices.Equal(want, got) || list.proof() != s.String() {
						t.Errorf("%v, %v: got %v with proof %q, want %v", resource, s, got, list.proof(), want)
					}
				}
			}
		}
		s := a.watch(t, request{resource: resource}.with("shardSelector", lowerHalf))
		if s.header.Get(proofHeader) != lowerHalf {
			t.Errorf("%v: a watch has no proof", resource)
		}
		s.stop()
	}
	t.Logf("%d resources, %d objects", advertised, objects)
	if advertised < 50 {
		t.Error("too few resources are advertised")
	}
}

func TestDiscoveryFollowsACRD(t *testing.T) {
	a := shared(t, "index")
	const key = "object.spec.max-size"
	for _, fields := range [][]string{nil, {".spec.max-size"}, nil} {
		r := a.installCRD(t, "gadgets", "Gadget", fields...)
		a.Apply(t, r.resource, Parse(t,
			`{apiVersion: test.example.com/v1, kind: Gadget, metadata: {name: g, namespace: default}, spec: {max-size: 7}}`))
		seven := (&object{Spec: struct{ NodeName, Color string }{Color: "7"}}).point("object.spec.color", "xxh64")
		r = r.with("shardSelector", shard{key, "xxh64", [][2]uint64{{seven, seven}}}.String())
		Eventually(t, func() error {
			entry, resp := discover(t, a)[r.resource], a.do(t, r)
			if entry.Sharding == nil || slices.Contains(entry.Sharding.Keys, key) != (fields != nil) ||
				(resp.code == http.StatusOK) != (fields != nil) {
				return fmt.Errorf("with the fields %v, discovery says %v and a list gets %d", fields, entry.Sharding, resp.code)
			}
			return nil
		})
		if fields != nil && len(a.list(t, r).Items) != 1 {
			t.Error("an integer field is not hashed as its decimal text")
		}
	}
}

func TestStockClientsReadDiscoveryAndOpenAPI(t *testing.T) {
	a := shared(t, "index")
	for _, legacy := range []bool{false, true} {
		client := Must(discovery.NewDiscoveryClientForConfig(a.Config()))(t)
		client.UseLegacyDiscovery = legacy
		if _, lists, err := client.ServerGroupsAndResources(); err != nil || len(lists) < 15 {
			t.Errorf("legacy=%v: %d groups, %v", legacy, len(lists), err)
		}
	}
	client := Must(discovery.NewDiscoveryClientForConfig(a.Config()))(t)
	var envelope runtime.Unknown
	var list metav1.APIResourceList
	Check(t, envelope.Unmarshal(a.fetch(t, http.MethodGet, "/api/v1", "Accept", runtime.ContentTypeProtobuf).
		body[len("k8s\x00"):]))
	if err := list.Unmarshal(envelope.Raw); err != nil || len(list.APIResources) < 15 ||
		!strings.Contains(string(envelope.Raw), "namespacedName(owner)") {
		t.Errorf("protobuf discovery decodes as %v, %v", list, err)
	}
	if body := a.fetch(t, http.MethodGet, "/openapi/v3/api/v1").
		body; !strings.Contains(string(body), "v1.APIResourceSharding") {
		t.Error("OpenAPI does not describe the sharding entry")
	}
	if version := Must(client.ServerVersion())(t); !strings.HasPrefix(version.GitVersion, "v1."+version.Minor+".") ||
		!strings.Contains(version.GitVersion, "+kubeshard.") {
		t.Errorf("the version is %#v", version)
	}
}
