package slots

import "testing"

func FuzzText(f *testing.F) {
	for _, seed := range []string{"", "0-4095", "0-15,40-40", "63-64,127-191", "5-4", "0-4096", "3-9,1-2", "x"} {
		f.Add(seed, uint64(1)<<52)
	}
	f.Fuzz(func(t *testing.T, text string, point uint64) {
		var set, again Set
		if set.UnmarshalText([]byte(text)) != nil {
			return
		}
		written, _ := set.MarshalText()
		if err := again.UnmarshalText(written); err != nil || again != set {
			t.Fatalf("%q was written as %q: %v", text, written, err)
		}
		if Touching(set.Ranges()) != set || set.Has(Of(point)) != set.Ranges().Contains(point) {
			t.Fatalf("%q: slots and ranges disagree on %x", text, point)
		}
	})
}
