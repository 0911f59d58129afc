package apiserver

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	ranged "github.com/kubeshard/kubeshard/pkg/shard"
	. "github.com/kubeshard/kubeshard/test/internal/testenv"
)

func TestMoveBetweenShardsIsAModificationOnRequest(t *testing.T) {
	const key = "object.metadata.labels['team']"
	locator := Must(ranged.NewLocator(key, ""))(t)
	inside := Must(locator.Point(Parse(t, `{metadata: {labels: {team: inside}}}`)))(t)
	selector := Must(ranged.Selector{Key: key, Ranges: ranged.NewSet(ranged.Range{First: inside, Last: inside})}.Text())(t)
	for _, source := range sources {
		a := shared(t, source)
		r := a.namespace(t, "moves-"+source, 0).with("shardSelector", selector, "labelSelector", "shown=yes")
		r = r.with("resourceVersion", a.list(t, r).ResourceVersion)
		watches := map[string]*stream{
			"ADDED inside, DELETED inside, ADDED inside, DELETED inside, ADDED inside, DELETED inside": a.watch(t, r),
			"MODIFIED inside, MODIFIED outside, MODIFIED inside, DELETED inside, ADDED inside, DELETED inside": a.watch(t,
				r.with("shardMoves", "true")),
		}
		for _, labels := range []string{
			"team: outside, shown: 'yes'", "team: inside, shown: 'yes'", "team: outside, shown: 'yes'",
			"team: elsewhere, shown: 'yes'", "team: inside, shown: 'yes'",
			// An object that stops or starts matching the label selector is still deleted or added.
			"team: outside, shown: 'no'", "team: inside, shown: 'yes'",
		} {
			a.Apply(t, ConfigMaps, Parse(t,
				`{apiVersion: v1, kind: ConfigMap, metadata: {name: c, namespace: %s, labels: {%s}}}`, r.namespace, labels))
		}
		a.fetch(t, http.MethodDelete, "/api/v1/namespaces/"+r.namespace+"/configmaps/c")
		for want, events := range watches {
			var got []string
			for range 6 {
				e := Must(events.next())(t)
				got = append(got, e.Type+" "+e.Object.Labels["team"])
			}
			events.stop()
			if strings.Join(got, ", ") != want {
				t.Errorf("%s: got %q, want %s", source, got, want)
			}
		}
	}
}

func TestLongSelectorIsNotRepeatedInAHeader(t *testing.T) {
	a := shared(t, "index")
	r := a.namespace(t, "long-selector", 0)
	for ranges, wantHeader := range map[int]bool{30: true, 51: false} {
		selector := strings.Repeat(lowerHalf+" || ", ranges-1) + lowerHalf
		events := a.watch(t, r.with("shardSelector", selector))
		events.stop()
		if size := len(fmt.Sprint(events.header)); size > 4<<10 || (events.header.Get(proofHeader) != "") != wantHeader {
			t.Errorf("%d ranges: the headers have %d bytes, and the proof %d", ranges, size, len(events.header.Get(proofHeader)))
		}
	}
}
