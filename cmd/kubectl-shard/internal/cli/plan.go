package cli

import (
	"context"
	"fmt"
	"math"
	"slices"
	"sort"

	"github.com/spf13/cobra"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/tools/pager"

	"github.com/kubeshard/kubeshard/internal/stream/capability"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

const maxPlannedShards = 65536

type planOptions struct {
	selection
	shards    int
	chunkSize int64
	format    string
}

type planResult struct {
	Collection string         `json:"collection"`
	Key        shard.Key      `json:"key"`
	Hash       shard.Hash     `json:"hash"`
	Objects    int            `json:"objects"`
	Shards     []plannedShard `json:"shards"`
	// Largest is the largest shard over the mean.
	Largest float64      `json:"largest"`
	Skewed  bool         `json:"skewed"`
	Better  *alternative `json:"better,omitempty"`
	// ByLoad is what replicas that balance would come to, if each object is the same load.
	ByLoad *balancedPlan `json:"byLoad,omitempty"`
	// Recipe is given only for the objects of all namespaces.
	Recipe *recipe `json:"recipe,omitempty"`
}

type plannedShard struct {
	Objects  int    `json:"objects"`
	Selector string `json:"selector"`
}

type alternative struct {
	Key     shard.Key  `json:"key"`
	Hash    shard.Hash `json:"hash"`
	Largest float64    `json:"largest"`
}

func (a *app) planCommand() *cobra.Command {
	var o planOptions
	cmd := &cobra.Command{
		Use:   "plan RESOURCE --shards COUNT",
		Short: "Show how the real objects would spread over some number of shards",
		Example: `  kubectl shard plan pods -A --shards 8
  kubectl shard plan pods -A --shards 4 --key namespace --hash fnv1a
  kubectl shard plan cm --shards 16 -o json`,
		Args:              needs("RESOURCE"),
		ValidArgsFunction: a.completeResources,
		RunE: func(cmd *cobra.Command, args []string) error {
			result, err := a.plan(cmd.Context(), args[0], o)
			if err != nil {
				return err
			}
			if o.format != "" {
				return encode(a.out, o.format, result)
			}
			a.printPlan(result)
			return nil
		},
	}
	o.addFlags(cmd)
	cmd.Flags().IntVar(&o.shards, "shards", 0, "the number of shards")
	cmd.Flags().Int64Var(&o.chunkSize, "chunk-size", 2000, "the number of objects in each request")
	outputFlag(cmd, &o.format, "json", "yaml")
	return cmd
}

// tally counts objects by shard.
type tally struct {
	locator shard.Locator
	counts  []int
}

func (t tally) total() (n int) {
	for _, count := range t.counts {
		n += count
	}
	return n
}

func (t tally) largest() float64 {
	return float64(slices.Max(t.counts)*len(t.counts)) / float64(max(1, t.total()))
}

// skewed reports whether the largest shard is a fifth above the mean, and more than chance explains.
func (t tally) skewed() bool {
	mean := float64(t.total()) / float64(len(t.counts))
	deviations := 2 + math.Sqrt(2*math.Log(float64(len(t.counts)))) // The largest of many strays further.
	return t.largest() > 1.2 && float64(slices.Max(t.counts)) > mean+deviations*math.Sqrt(mean)+1
}

// candidates returns the chosen key and hash, and then what to suggest, the smallest change first.
func candidates(chosen shard.Locator, shards int) []tally {
	tallies := []tally{{chosen, make([]int, shards)}}
	for _, c := range []alternative{
		{Key: chosen.Key(), Hash: shard.XXH64}, {Key: shard.NamespacedName}, {Key: shard.UID},
	} {
		locator, _ := shard.NewLocator(c.Key, c.Hash) // These are all valid.
		tallies = append(tallies, tally{locator, make([]int, shards)})
	}
	return tallies
}

func (a *app) plan(ctx context.Context, resource string, o planOptions) (result planResult, err error) {
	if o.shards < 1 || o.shards > maxPlannedShards || o.chunkSize < 1 {
		return result, fmt.Errorf("--shards must be from 1 to %d, and --chunk-size at least 1", maxPlannedShards)
	}
	locator, err := o.locator()
	if err != nil {
		return result, err
	}
	c, err := a.resolveType(resource, o.allNamespaces)
	if err != nil {
		return result, err
	}
	entry, err := a.advertised(ctx, c, locator)
	if err != nil {
		return result, err
	}
	if !a.serverFilters(ctx, entry, locator) {
		a.noteOnce(fmt.Sprintf("Warning: the server does not shard by %s, so clients would filter locally.",
			describe(locator)))
	}
	parts, tallies := shard.All().Split(o.shards), candidates(locator, o.shards)
	points, byNamespace := &histogram{counts: map[uint64]float64{}}, map[string]int{}
	if err := a.count(ctx, c, o, parts, tallies, points, byNamespace); err != nil {
		return result, err
	}
	chosen := tallies[0]
	result = planResult{
		Collection: c.String(),
		Key:        locator.Key(),
		Hash:       locator.Hash(),
		Objects:    chosen.total(),
		Largest:    chosen.largest(),
		Skewed:     chosen.skewed(),
	}
	for i, part := range parts {
		selector, err := shard.Selector{Key: result.Key, Hash: result.Hash, Ranges: part}.Text()
		if err != nil {
			return result, err
		}
		result.Shards = append(result.Shards, plannedShard{chosen.counts[i], selector})
	}
	if i := slices.IndexFunc(tallies, func(t tally) bool { return !t.skewed() }); i > 0 {
		result.Better = &alternative{tallies[i].locator.Key(), tallies[i].locator.Hash(), tallies[i].largest()}
	}
	result.ByLoad = points.balance(o.shards)
	if c.namespaced() && o.allNamespaces {
		result.Recipe = recommend(byNamespace, o.shards)
	}
	return result, nil
}

// serverFilters reports whether the server would apply a selector. entry is the collection's in discovery, or nil.
func (a *app) serverFilters(ctx context.Context, entry *capability.Sharding, locator shard.Locator) bool {
	if entry != nil {
		return entry.Supports(locator)
	}
	if !capability.Upstream.Supports(locator) {
		return false
	}
	sharding, err := a.probe(ctx)
	if err != nil {
		a.noteOnce("Warning: " + err.Error())
	}
	return sharding != "none"
}

func (a *app) count(
	ctx context.Context, c collection, o planOptions, parts []shard.Set, tallies []tally, points *histogram,
	byNamespace map[string]int,
) error {
	lister, err := c.listWatch(needsWholeObjects(tallies[0].locator))
	if err != nil {
		return err
	}
	starts := make([]uint64, len(parts))
	for i, part := range parts {
		starts[i] = part.Ranges()[0].First
	}
	pages := pager.New(lister.ListWithContext)
	pages.PageSize, pages.PageBufferSize = o.chunkSize, 0
	read := int64(0)
	defer a.err.control("\r\x1b[K")
	return pages.EachListItem(ctx, metav1.ListOptions{LabelSelector: o.labels}, func(obj runtime.Object) error {
		read++
		byNamespace[obj.(metav1.Object).GetNamespace()]++
		if read%o.chunkSize == 0 {
			a.err.control(fmt.Sprintf("\rRead %d objects", read))
		}
		for i, t := range tallies {
			point, err := t.locator.Point(obj.(metav1.Object))
			if err != nil {
				return err
			}
			if i == 0 {
				points.add(point)
			}
			t.counts[sort.Search(len(starts), func(i int) bool { return starts[i] > point })-1]++
		}
		return nil
	})
}
