package leases

import (
	"fmt"
	"slices"
	"strings"
)

// Pressure says how near a member is to its memory limit. It is empty if there is none.
type Pressure string

// The values of Pressure.
const (
	Limited Pressure = "limited"
	Tight   Pressure = "tight"
)

// Shortage is the ranges that have no worker because no member has room for them.
type Shortage struct {
	Ranges Ranges `json:"ranges,omitzero"`
	// Namespaces is how many are known to lie in the ranges, and Largest names the first few.
	Namespaces int      `json:"namespaces,omitempty"`
	Largest    []string `json:"largest,omitempty"`
}

// IsZero lets JSON leave out a shortage of nothing.
func (s Shortage) IsZero() bool { return s.Ranges.IsEmpty() }

// Equal reports whether both say the same.
func (s Shortage) Equal(other Shortage) bool {
	return s.Ranges.Equal(other.Ranges.Set) && s.Namespaces == other.Namespaces && slices.Equal(s.Largest, other.Largest)
}

// String says what is wrong and what to do, or is empty.
func (s Shortage) String() string {
	what := fmt.Sprintf("%.3g%% of the hash space", 100*s.Ranges.Fraction())
	switch names := strings.Join(s.Largest, ", "); {
	case s.IsZero():
		return ""
	case s.Namespaces == 1:
		what = "the namespace " + names
	case s.Namespaces > len(s.Largest):
		what = fmt.Sprintf("the namespaces %s and %d more", names, s.Namespaces-len(s.Largest))
	case s.Namespaces > 1:
		what = "the namespaces " + names
	}
	return "no replica has room for " + what + "; add replicas or memory"
}
