package leases

import (
	"fmt"
	"math"
	"strconv"
	"strings"

	"github.com/kubeshard/kubeshard/internal/group/slots"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// Ranges is a set of points with a text encoding. A set of whole slots is stored as runs of slots, as in "0-15,40-40",
// which is the only encoding of format 1. Any other set is stored as "@" and half-open ranges whose bounds are
// hexadecimal fractions of the hash space, as in "@0:8,a3f:". A range with no end reaches to the last point.
type Ranges struct{ shard.Set }

// IsZero lets JSON leave an empty set out.
func (r Ranges) IsZero() bool { return r.IsEmpty() }

// IsWholeSlots reports whether format 1 can store the set.
func (r Ranges) IsWholeSlots() bool { return slots.Touching(r.Set).Ranges().Equal(r.Set) }

// MarshalText implements encoding.TextMarshaler.
func (r Ranges) MarshalText() ([]byte, error) {
	if r.IsWholeSlots() {
		return slots.Touching(r.Set).MarshalText()
	}
	var parts []string
	for _, each := range r.Ranges() {
		end := ""
		if each.Last != math.MaxUint64 {
			end = fraction(each.Last + 1)
		}
		parts = append(parts, fraction(each.First)+":"+end)
	}
	return []byte("@" + strings.Join(parts, ",")), nil
}

// UnmarshalText implements encoding.TextUnmarshaler.
func (r *Ranges) UnmarshalText(text []byte) error {
	list, isFine := strings.CutPrefix(string(text), "@")
	if !isFine {
		var set slots.Set
		err := set.UnmarshalText(text)
		r.Set = set.Ranges()
		return err
	}
	var ranges []shard.Range
	for part := range strings.SplitSeq(list, ",") {
		from, to, isPair := strings.Cut(part, ":")
		first, firstOK := parseFraction(from)
		end, endOK := parseFraction(to)
		if !isPair || !firstOK || to != "" && (!endOK || end <= first) {
			return fmt.Errorf("%.40q is not a range", part)
		}
		ranges = append(ranges, shard.Range{First: first, Last: end - 1}) // With no end, zero wraps round to the last point.
	}
	r.Set = shard.NewSet(ranges...)
	return nil
}

// fraction writes a point as 16 hexadecimal digits, and drops the trailing zeros.
func fraction(point uint64) string {
	digits := fmt.Sprintf("%016x", point)
	return digits[:max(1, len(strings.TrimRight(digits, "0")))]
}

func parseFraction(digits string) (point uint64, ok bool) {
	value, err := strconv.ParseUint(digits, 16, 64)
	if err != nil || len(digits) > 16 {
		return 0, false
	}
	return value << (64 - 4*len(digits)), true
}
