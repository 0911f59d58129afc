package assignment

import (
	"fmt"
	"slices"
	"testing"

	"github.com/kubeshard/kubeshard/internal/keyspace"
)

// FNV-1a puts all these names in one narrow range.
func TestNamespacesWithSimilarNamesAreDividedEvenly(t *testing.T) {
	for _, tc := range []struct{ namespaces, objects, replicas, most int }{
		{2, 1, 2, 1}, {100, 50, 4, 26}, {100, 50, 16, 7}, {10000, 3, 64, 165},
	} {
		loads := map[uint64]float64{}
		for i := range tc.namespaces {
			loads[keyspace.FNV1a.Sum(fmt.Sprint("team-", i))] = float64(tc.objects)
		}
		if largest := int(slices.Max(Preview(loads, tc.replicas))) / tc.objects; largest > tc.most {
			t.Errorf("%+v: one replica has %d namespaces", tc, largest)
		}
	}
}
