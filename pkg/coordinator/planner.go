package coordinator

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"

	"github.com/kubeshard/kubeshard/internal/leases"
	"github.com/kubeshard/kubeshard/internal/slots"
)

// planner is the extra duty of the oldest member. Two members may both think that they are:
// each write is conditional on the version that it was based on.
type planner struct {
	// tried holds when each Lease version was last written over or deleted, so that
	// nothing is sent twice while the watch catches up.
	tried map[string]time.Time
}

func (s *session) isPlanner(c *census) bool {
	own := c.members[s.lease.name]
	for _, p := range c.members {
		if own == nil || older(p, own) {
			return false
		}
	}
	return own != nil
}

func (s *session) firstTry(name, resourceVersion string) bool {
	maps.DeleteFunc(s.tried, func(_ string, at time.Time) bool { return time.Since(at) > s.options.Timings.RenewPeriod })
	key := name + "@" + resourceVersion
	if _, tried := s.tried[key]; tried {
		return false
	}
	s.tried[key] = time.Now()
	return true
}

// plan makes at most one request, so that renewals are not held up.
func (s *session) plan(ctx context.Context, c *census) error {
	if !c.hasPlan() && !s.mayStartPlan(c) {
		return nil
	}
	if next, changed := nextPlan(c); changed {
		return s.writePlan(ctx, c, next)
	}
	for name, p := range c.peers {
		if !c.present[name] && s.firstTry(name, p.lease.ResourceVersion) {
			err := s.client.Delete(ctx, name, metav1.DeleteOptions{Preconditions: &metav1.Preconditions{UID: &p.lease.UID, ResourceVersion: &p.lease.ResourceVersion}})
			if apierrors.IsNotFound(err) {
				return nil
			}
			return err
		}
	}
	return nil
}

// mayStartPlan waits out anyone whose Lease was lost along with the plan. A group's
// first start looks just the same, and so waits too.
func (s *session) mayStartPlan(c *census) bool {
	if c.plan != nil && errors.Is(c.plan.err, leases.ErrFormat) {
		return false
	}
	return c.expired(c.damagedAt, max(c.longestLease, s.options.Timings.LeaseDuration))
}

func nextPlan(c *census) (plan leases.Plan, changed bool) {
	plan.Members = map[string]leases.Share{}
	var staying []string
	var shares []slots.Set
	changed = !c.hasPlan()
	for _, name := range slices.Sorted(maps.Keys(c.present)) {
		share, planned := c.planned()[name]
		member := c.members[name]
		switch {
		case member == nil && !planned:
			continue
		case member == nil:
			// Its share stays until it is back under a new name, or has expired.
		case member.record.State == leases.Leaving:
			changed = changed || !planned || !share.Slots.Empty()
			plan.Members[name] = leases.Share{Duration: member.record.Duration}
			continue
		case !planned:
			// It goes on with what it has, if the plan was lost, or with what it had under its last name.
			changed = true
			share = leases.Share{Slots: member.record.Claims.Or(c.planned()[member.record.Replaces].Slots), Duration: member.record.Duration}
		}
		plan.Members[name] = share
		staying, shares = append(staying, name), append(shares, share.Slots)
	}
	if changed = changed || len(plan.Members) != len(c.planned()); changed {
		for i, assigned := range slots.Assign(shares) {
			plan.Members[staying[i]] = leases.Share{Slots: assigned, Duration: plan.Members[staying[i]].Duration}
		}
	}
	return plan, changed
}

func (s *session) writePlan(ctx context.Context, c *census, plan leases.Plan) error {
	lease := &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Name: leases.PlanName(s.options.Group)}}
	if c.plan != nil {
		lease = c.plan.lease.DeepCopy()
	}
	if !s.firstTry(lease.Name, lease.ResourceVersion) {
		return nil
	}
	klog.FromContext(ctx).V(1).Info("Writing the plan", "members", len(plan.Members))
	leases.Write(lease, s.options.Group, plan)
	if c.plan != nil {
		_, err := s.client.Update(ctx, lease, metav1.UpdateOptions{})
		return err
	}
	_, err := s.client.Create(ctx, lease, metav1.CreateOptions{})
	if !apierrors.IsAlreadyExists(err) {
		return err
	}
	// If it has lost its label, putting that back brings it into view, to be judged like any other.
	found, err := s.client.Get(ctx, lease.Name, metav1.GetOptions{})
	switch {
	case err != nil || found.Labels[leases.GroupLabel] == s.options.Group:
	case leases.Fingerprint(found) == "":
		err = fmt.Errorf("the Lease %s is not this group's; delete it, or choose another group name", found.Name)
	default:
		metav1.SetMetaDataLabel(&found.ObjectMeta, leases.GroupLabel, s.options.Group)
		_, err = s.client.Update(ctx, found, metav1.UpdateOptions{})
	}
	return err
}
