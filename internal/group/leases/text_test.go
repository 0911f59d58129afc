package leases

import (
	"encoding"
	"testing"
)

type text interface {
	encoding.TextMarshaler
	encoding.TextUnmarshaler
}

func TestFormat2Text(t *testing.T) {
	var ranges Ranges
	var pieces Pieces
	for written, into := range map[string]text{
		"@0:0000000000000001,8a3f:": &ranges, "0=12.5,8a!300,8a01=1.235e+04": &pieces,
	} {
		err := into.UnmarshalText([]byte(written))
		if again, _ := into.MarshalText(); err != nil || string(again) != written {
			t.Errorf("%q was written again as %q: %v", written, again, err)
		}
	}
	if !ranges.Contains(0) || ranges.Contains(1) || !ranges.Contains(0x8a3f<<48) || ranges.Contains(0x8a3f<<48-1) ||
		!ranges.Contains(1<<64-1) {
		t.Errorf("the ranges are %v", ranges)
	}
	if total, key := (Load{Pieces: pieces}).Total(); total != 12662.5 || key != 300 || pieces[1].First != 0x8a<<56 {
		t.Errorf("the pieces are %v", pieces)
	}
}

func FuzzText(f *testing.F) {
	for _, seed := range []string{"", "0-15,40-40", "@0:8,a3f:", "@8:8", "@:", "0=1,8!2", "8=1,0=1", "0=NaN", "="} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, input string) {
		var ranges, again Ranges
		if ranges.UnmarshalText([]byte(input)) == nil {
			written, _ := ranges.MarshalText()
			if err := again.UnmarshalText(written); err != nil || !again.Equal(ranges.Set) {
				t.Fatalf("%q was written as %q: %v", input, written, err)
			}
		}
		var pieces Pieces
		if pieces.UnmarshalText([]byte(input)) == nil {
			count := len(pieces)
			written, _ := pieces.MarshalText()
			if err := pieces.UnmarshalText(written); err != nil || len(pieces) != count {
				t.Fatalf("%q was written as %q: %v", input, written, err)
			}
		}
	})
}
