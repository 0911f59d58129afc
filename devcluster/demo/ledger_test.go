package demo

import (
	"strings"
	"testing"

	"github.com/kubeshard/kubeshard/pkg/shard"
)

func TestLedgerCatchesEachFault(t *testing.T) {
	// This UID hashes into the upper half.
	v1, v2 := delivery{"team-1", "1"}, delivery{"team-1", "2"}
	for want, tc := range map[string]struct{ lower, upper, held []delivery }{
		"":                 {nil, []delivery{v1, v2}, []delivery{v2}},
		"lost:1":           {nil, []delivery{v2}, []delivery{v2}},
		"repeated:1":       {nil, []delivery{v1, v2, v2}, []delivery{v2}},
		"misrouted:1":      {[]delivery{v1}, []delivery{v1, v2}, []delivery{v2}},
		"never written:1":  {nil, []delivery{v1, v2, {"team-1", "3"}}, []delivery{v2}},
		"wrongly cached:1": {nil, []delivery{v1, v2}, []delivery{v1, v2}},
		"not cached:1":     {nil, []delivery{v1, v2}, nil},
	} {
		l := newLedger(shard.All().Split(2))
		l.wrote(v1)
		l.wrote(v2)
		for index, received := range [][]delivery{tc.lower, tc.upper} {
			for _, d := range received {
				l.receive(index, d)
			}
		}
		if _, err := l.check([][]delivery{nil, tc.held}); (err == nil) != (want == "") ||
			err != nil && !strings.Contains(err.Error(), "["+want+"]") {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
