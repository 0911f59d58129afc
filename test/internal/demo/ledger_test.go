package demo

import (
	"strings"
	"testing"
)

func TestLedgerCatchesEachFault(t *testing.T) {
	a, b, c := delivery{"a", "1"}, delivery{"a", ""}, delivery{"c", "2"}
	for want, received := range map[string][]delivery{
		"":                         {b, a},
		"1 were lost":              {a},
		"1 arrived more than once": {a, b, b},
		"1 deliveries match no":    {a, b, c},
	} {
		l := newLedger()
		l.wrote(a)
		l.wrote(b)
		for _, d := range received {
			l.receive(d)
		}
		if _, err := l.check(); (err == nil) != (want == "") || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("after %v: %v, want %q", received, err, want)
		}
	}
}
