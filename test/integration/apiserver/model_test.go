package apiserver

import (
	"fmt"
	"hash/fnv"
	"maps"
	"math"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"

	"github.com/cespare/xxhash/v2"
)

// The model restates the wire contract, and shares no code with the server.

var metadataKeys = []string{
	"object.metadata.uid", "object.metadata.namespace", "object.metadata.name", "namespacedName(object)",
	"owner.uid", "owner.name", "namespacedName(owner)", "object.metadata.labels['team']",
}

var hashes = []string{"fnv1a", "xxh64"}

func (o *object) point(key, hash string) uint64 {
	ownerUID, ownerName := o.UID, o.Name
	for _, ref := range o.OwnerReferences {
		if ref.Controller != nil && *ref.Controller {
			ownerUID, ownerName = ref.UID, ref.Name
		}
	}
	value, ok := map[string]string{
		"object.metadata.uid":            string(o.UID),
		"object.metadata.namespace":      o.Namespace,
		"object.metadata.name":           o.Name,
		"namespacedName(object)":         strings.TrimPrefix(o.Namespace+"/"+o.Name, "/"),
		"owner.uid":                      string(ownerUID),
		"owner.name":                     ownerName,
		"namespacedName(owner)":          strings.TrimPrefix(o.Namespace+"/"+ownerName, "/"),
		"object.metadata.labels['team']": o.Labels["team"],
		"object.spec.nodeName":           o.Spec.NodeName,
		"object.spec.color":              o.Spec.Color,
	}[key]
	if !ok {
		panic("the model has no key " + key)
	}
	if hash == "xxh64" {
		return xxhash.Sum64String(value)
	}
	h := fnv.New64a()
	h.Write([]byte(value))
	return h.Sum64()
}

func (o *object) key() string { return o.Namespace + "/" + o.Name }

func revision(text string) uint64 {
	n, _ := strconv.ParseUint(text, 10, 64)
	return n
}

type shard struct {
	key, hash string
	ranges    [][2]uint64 // both ends included
}

// String is the canonical form.
func (s shard) String() string {
	var parts []string
	for _, r := range s.ranges {
		end, hash := fmt.Sprintf("%016x", r[1]+1), ""
		if r[1] == math.MaxUint64 {
			end = "1" + end
		}
		if s.hash != "fnv1a" {
			hash = ", '" + s.hash + "'"
		}
		parts = append(parts, fmt.Sprintf("shardRange(%s, '0x%016x', '0x%s'%s)", s.key, r[0], end, hash))
	}
	return strings.Join(parts, " || ")
}

func (s shard) holds(o *object) bool {
	point := o.point(s.key, s.hash)
	return slices.ContainsFunc(s.ranges, func(r [2]uint64) bool { return r[0] <= point && point <= r[1] })
}

// randomShard often puts a bound on or beside an object's own point.
func randomShard(rng *rand.Rand, key, hash string, near []*object) shard {
	bound := func() uint64 {
		switch n := rng.IntN(6); {
		case n == 0:
			return 0
		case n == 1:
			return math.MaxUint64
		case n == 2 || len(near) == 0:
			return rng.Uint64()
		default:
			return near[rng.IntN(len(near))].point(key, hash) + uint64(n) - 4
		}
	}
	s := shard{key: key, hash: hash}
	for range 1 + rng.IntN(3) {
		a, b := bound(), bound()
		s.ranges = append(s.ranges, [2]uint64{min(a, b), max(a, b)})
	}
	return s
}

// history is every write, in order.
type history []event

// at returns the objects at a revision, in key order.
func (h history) at(rv uint64) []*object {
	state := map[string]*object{}
	for i := 0; i < len(h) && revision(h[i].Object.ResourceVersion) <= rv; i++ {
		if o := &h[i].Object; h[i].Type == "DELETED" {
			delete(state, o.key())
		} else {
			state[o.key()] = o
		}
	}
	var objects []*object
	for _, key := range slices.Sorted(maps.Keys(state)) {
		objects = append(objects, state[key])
	}
	return objects
}

func describe(eventType string, o *object) string {
	return fmt.Sprintf("%s %s %s @%s", eventType, o.key(), o.UID, o.ResourceVersion)
}

// listed describes the answer to a list.
func (h history) listed(rv uint64, selects func(*object) bool) (lines []string) {
	for _, o := range h.at(rv) {
		if selects(o) {
			lines = append(lines, describe("ADDED", o))
		}
	}
	return lines
}

// watched describes the events of a watch from a revision.
func (h history) watched(from uint64, selects func(*object) bool) (lines []string) {
	selected := map[string]bool{}
	for i := range h {
		o := &h[i].Object
		was, is := selected[o.key()], h[i].Type != "DELETED" && selects(o)
		selected[o.key()] = is
		eventType := map[[2]bool]string{
			{false, true}: "ADDED", {true, true}: "MODIFIED", {true, false}: "DELETED",
		}[[2]bool{was, is}]
		if eventType != "" && revision(o.ResourceVersion) > from {
			lines = append(lines, describe(eventType, o))
		}
	}
	return lines
}
