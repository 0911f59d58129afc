package memserver

import (
	"io"
	"path"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/kubeshard/kubeshard/internal/keyspace"
	"github.com/kubeshard/kubeshard/internal/stream/capability"
)

type resource struct {
	schema.GroupVersionResource
	kind       string
	namespaced bool
}

var (
	core         = schema.GroupVersion{Version: "v1"}
	coordination = schema.GroupVersion{Group: "coordination.k8s.io", Version: "v1"}

	resources = []resource{
		{core.WithResource("namespaces"), "Namespace", false},
		{core.WithResource("configmaps"), "ConfigMap", true},
		{core.WithResource("secrets"), "Secret", true},
		{core.WithResource("serviceaccounts"), "ServiceAccount", true},
		{core.WithResource("events"), "Event", true},
		{coordination.WithResource("leases"), "Lease", true},
	}

	patchedSharding = capability.Sharding{
		Keys: []string{
			"object.metadata.uid", "object.metadata.namespace", "object.metadata.name", "namespacedName(object)",
			"owner.uid", "owner.name", "namespacedName(owner)", "object.metadata.labels[*]",
		},
		Hashes: []string{"fnv1a", "xxh64"}, MaxRanges: keyspace.MaxRanges, Indexed: true,
	}
)

func (r resource) prefix() string {
	if r.Group == "" {
		return "/api/" + r.Version
	}
	return path.Join("/apis", r.Group, r.Version)
}

func (s *Server) discover(requested string) (io.ReadCloser, error) {
	switch requested {
	case "/api":
		return bodyOf(metav1.APIVersions{Versions: []string{core.Version}}), nil
	case "/apis":
		version := metav1.GroupVersionForDiscovery{GroupVersion: coordination.String(), Version: coordination.Version}
		return bodyOf(metav1.APIGroupList{Groups: []metav1.APIGroup{{
			Name: coordination.Group, Versions: []metav1.GroupVersionForDiscovery{version}, PreferredVersion: version,
		}}}), nil
	}
	type entry struct {
		metav1.APIResource
		Sharding *capability.Sharding `json:"sharding,omitempty"`
	}
	var document struct {
		GroupVersion string  `json:"groupVersion"`
		Resources    []entry `json:"resources"`
	}
	for _, r := range resources {
		if r.prefix() != requested {
			continue
		}
		e := entry{APIResource: metav1.APIResource{
			Name: r.Resource, Kind: r.kind, Namespaced: r.namespaced,
			Verbs: []string{"create", "delete", "get", "list", "patch", "update", "watch"},
		}}
		if s.kind == Patched {
			e.Sharding = &patchedSharding
		}
		document.GroupVersion, document.Resources = r.GroupVersion().String(), append(document.Resources, e)
	}
	if len(document.Resources) == 0 {
		return nil, apierrors.NewNotFound(schema.GroupResource{}, requested)
	}
	return bodyOf(document), nil
}
