package cli

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"k8s.io/apimachinery/pkg/util/duration"

	"github.com/kubeshard/kubeshard/internal/group/leases"
	"github.com/kubeshard/kubeshard/internal/group/slots"
	groupstatus "github.com/kubeshard/kubeshard/internal/group/status"
)

// maxHandoffs is how many are listed, except with -o wide.
const maxHandoffs = 8

var stateColours = map[string]colour{
	groupstatus.Stale: red, groupstatus.Unable: red,
	groupstatus.Joining: yellow, groupstatus.Leaving: yellow, groupstatus.Draining: yellow,
}

func (o statusOptions) printsTable() bool { return o.format == "" || o.format == "wide" }

func (a *app) printStatus(groups []groupstatus.Group, o statusOptions) error {
	if o.format == "yaml" && o.watch {
		fmt.Fprintln(a.out, "---")
	}
	if !o.printsTable() {
		return encode(a.out, o.format, map[string][]groupstatus.Group{"groups": groups})
	}
	if len(groups) == 0 {
		fmt.Fprintf(a.err, "No groups found %s.\n", o.whereElse())
	}
	for i, g := range groups {
		if i > 0 || o.watch && !a.out.terminal {
			fmt.Fprintln(a.out)
		}
		a.printGroup(g, o.format == "wide")
	}
	return nil
}

func (a *app) printGroup(g groupstatus.Group, wide bool) {
	title := "Group " + g.Name + " in namespace " + g.Namespace
	if g.Key != "" {
		title += fmt.Sprintf(", by %s with %s", shortKey(g.Key), g.Hash)
	}
	a.out.line(normal, plain(title))
	a.printReplicas(g, wide)
	for _, r := range g.Replicas {
		a.printNotes(r)
	}
	if slices.ContainsFunc(g.Replicas, func(r groupstatus.Replica) bool {
		return r.State == groupstatus.Stale && r.Reason == ""
	}) {
		a.out.line(red, "A stale replica that still runs logs why. It may have lost its rights on Leases.")
	}
	if slices.ContainsFunc(g.Replicas, groupstatus.Replica.IsCounting) {
		a.out.line(normal, "Shares have just changed. A - is filled in within a few seconds.")
	}
	a.printWholeCaches(g.Replicas)
	for i, h := range g.Handoffs {
		if i == maxHandoffs && !wide {
			a.out.line(yellow, fmt.Sprintf("And %d more handoffs", len(g.Handoffs)-i))
			break
		}
		a.out.line(yellow, plain(fmt.Sprintf("Handoff: %s from %s to %s, %s", percent(h.Share), h.From, h.To, h.Phase)))
	}
	if g.NoRoom != "" {
		a.out.line(red, plain("No worker: "+g.NoRoom))
	}
	for _, problem := range g.Problems {
		a.out.line(yellow, plain("Note: "+problem))
	}
}

// printReplicas prints one table, or two if the wide one does not fit the terminal.
func (a *app) printReplicas(g groupstatus.Group, wide bool) {
	usual, more := replicaRows(g)
	var joined []row
	for i, r := range usual {
		joined = append(joined, row{r.colour, slices.Concat(r.cells, more[i].cells[1:])})
	}
	if wide && a.out.fits(joined) {
		a.out.table(joined)
		return
	}
	a.out.narrowTable(usual)
	if wide {
		fmt.Fprintln(a.out)
		a.out.narrowTable(more)
	}
}

// replicaRows returns the usual columns, and those that -o wide adds. Both begin with the replica's name.
func replicaRows(g groupstatus.Group) (usual, more []row) {
	add := func(c colour, cells []string, wideCells ...string) {
		usual, more = append(usual, row{c, cells}), append(more, row{c, slices.Concat(cells[:1], wideCells)})
	}
	add(normal, []string{"REPLICA", "STATE", "SHARE", "OBJECTS", "LOAD", "VERSION", "FILTER"},
		"WAITING", "RENEWED", "HASH SPACE")
	for _, r := range g.Replicas {
		load := "-"
		if r.Load != nil {
			load = fmt.Sprintf("%.2g%%", 100**r.Load)
			if *r.Load >= 0.1 {
				load = fmt.Sprintf("%.0f%%", 100**r.Load)
			}
		}
		version, filter := cmp.Or(r.Version, "-"), cmp.Or(string(r.Filtering), "-")
		add(stateColours[r.State], []string{
			r.Identity, r.State, percent(r.Owns.Share), count(r.Objects), load, version, filter,
		},
			count(r.Waiting), age(r.Renewed)+" ago", drawSlots(r.Owns.Slots))
	}
	if !g.Gaps.Points.IsEmpty() {
		add(red, []string{"(nobody)", "gap", percent(g.Gaps.Share), "", "", "", ""}, "", "", drawSlots(g.Gaps.Slots))
	}
	return usual, more
}

func count(n *int) string {
	if n == nil {
		return "-"
	}
	return strconv.Itoa(*n)
}

func age(t time.Time) string { return duration.HumanDuration(max(0, time.Since(t))) }

func (a *app) printNotes(r groupstatus.Replica) {
	switch {
	case r.State == groupstatus.Stale:
		note := r.Identity + " last renewed its Lease " + age(r.Renewed) + " ago"
		if r.Reason != "" {
			note += ", and " + r.Reason
		}
		a.out.line(red, plain(note))
	case r.State == groupstatus.Unable:
		a.out.line(red, plain(r.Identity+" is unable to work: "+r.Reason))
	case r.State == groupstatus.Standby:
		a.out.line(yellow, plain(r.Identity+" is standing by: "+r.Reason))
	case r.Full:
		a.out.line(yellow, plain(r.Identity+" is full: it is near its memory limit"))
	case r.HotKey != "":
		a.out.line(yellow, plain(fmt.Sprintf("Hot key: %q, on %s, is too much to share a replica", r.HotKey, r.Identity)))
	}
	if r.Pool != "" {
		a.out.line(normal, plain(r.Identity+" is in the pool "+r.Pool))
	}
}

// printWholeCaches gives a line to each type that some replica caches for all shards, with its largest copy.
func (a *app) printWholeCaches(replicas []groupstatus.Replica) {
	largest, holders := map[string]leases.WholeCache{}, map[string]int{}
	for _, r := range replicas {
		for _, w := range r.Whole {
			if holders[w.Resource]++; w.Bytes >= largest[w.Resource].Bytes {
				largest[w.Resource] = w
			}
		}
	}
	for _, w := range slices.SortedFunc(maps.Values(largest), func(a, b leases.WholeCache) int {
		return cmp.Or(cmp.Compare(b.Bytes, a.Bytes), cmp.Compare(a.Resource, b.Resource))
	}) {
		where := "1 replica"
		if count := holders[w.Resource]; count > 1 {
			where = fmt.Sprint(count, " replicas")
		}
		a.out.line(normal, plain(fmt.Sprintf("Whole in %s: %d %s, %s", where, w.Objects, w.Resource,
			humanize.Bytes(uint64(w.Bytes)))))
	}
}

func drawSlots(set slots.Set) string {
	const width, each = 32, slots.Count / 32
	var counts [width]int
	for slot := range set.All() {
		counts[slot/each]++
	}
	var line strings.Builder
	for _, count := range counts {
		switch count {
		case 0:
			line.WriteString("·")
		case each:
			line.WriteString("█")
		default:
			line.WriteString("▒")
		}
	}
	return line.String()
}
