package membership

import (
	"slices"

	"github.com/kubeshard/kubeshard/internal/group/leases"
)

// Lacks returns the duties (guarded controllers) that other has and member does not. If neither lists any duty, it
// compares instead the resources that each shards by the group's key.
func Lacks(member, other leases.Member) []string {
	own, wanted := member.Duties, other.Duties
	if len(own)+len(wanted) == 0 {
		own, wanted = placedResources(member), placedResources(other)
	}
	lacking := slices.Clone(wanted)
	for _, duty := range own {
		if i := slices.Index(lacking, duty); i >= 0 {
			lacking = slices.Delete(lacking, i, i+1)
		}
	}
	return lacking
}

// Differs returns the duties for which the two members would not work on the same objects. A member that does not say
// is taken to agree.
func Differs(member, other leases.Member) (duties []string) {
	for _, duty := range member.Duties {
		key := leases.Digest(duty)
		if own, theirs := member.Scopes[key], other.Scopes[key]; own != "" && theirs != "" && own != theirs {
			duties = append(duties, duty)
		}
	}
	return slices.Compact(duties)
}

func placedResources(m leases.Member) (resources []string) {
	for resource, key := range m.Resources {
		if key == m.Key {
			resources = append(resources, resource)
		}
	}
	slices.Sort(resources)
	return resources
}
