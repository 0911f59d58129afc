package coordinator

import (
	"context"
	"fmt"
	"math"
	"slices"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	coordinationclient "k8s.io/client-go/kubernetes/typed/coordination/v1"

	"github.com/kubeshard/kubeshard/internal/leases"
)

// ownLease writes one member's Lease.
type ownLease struct {
	client      coordinationclient.LeaseInterface
	group, name string

	stored *coordinationv1.Lease // nil until it is created
	record leases.Member
	// unconfirmed holds the records that failed writes may have stored.
	unconfirmed []string
	// writes are the recent ones, oldest first.
	writes []write
}

type write struct {
	revision uint64
	sentAt   time.Time
}

// write stores the record. It fails with ErrLeaseLost if someone else has changed or deleted it.
func (l *ownLease) write(ctx context.Context, record leases.Member) (write, error) {
	sentAt := time.Now()
	stored, err := l.send(ctx, record)
	if apierrors.IsConflict(err) || apierrors.IsAlreadyExists(err) {
		if err = l.reload(ctx); err == nil {
			stored, err = l.send(ctx, record)
		}
	}
	if apierrors.IsNotFound(err) && l.stored != nil {
		err = fmt.Errorf("%w: Lease %s was deleted", ErrLeaseLost, l.name)
	}
	if err != nil {
		return write{}, err
	}
	l.stored, l.record, l.unconfirmed = stored, record, nil
	l.writes = append(l.writes[max(0, len(l.writes)-63):], write{revisionOf(stored), sentAt})
	return l.writes[len(l.writes)-1], nil
}

func (l *ownLease) send(ctx context.Context, record leases.Member) (*coordinationv1.Lease, error) {
	now := metav1.NowMicro()
	lease := &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Name: l.name}, Spec: coordinationv1.LeaseSpec{AcquireTime: &now}}
	if l.stored != nil {
		lease = l.stored.DeepCopy()
	}
	lease.Spec.HolderIdentity, lease.Spec.RenewTime = &record.Identity, &now
	lease.Spec.LeaseDurationSeconds = new(int32(math.Ceil(record.Duration.Seconds())))
	leases.Write(lease, l.group, record)
	if fingerprint := leases.Fingerprint(lease); !slices.Contains(l.unconfirmed, fingerprint) {
		l.unconfirmed = append(l.unconfirmed, fingerprint)
	}
	if l.stored == nil {
		return l.client.Create(ctx, lease, metav1.CreateOptions{})
	}
	// The UID in it keeps an update from creating the Lease again.
	return l.client.Update(ctx, lease, metav1.UpdateOptions{})
}

// reload accepts a Lease that was changed by a write of ours that seemed to fail, or only in its metadata.
func (l *ownLease) reload(ctx context.Context) error {
	found, err := l.client.Get(ctx, l.name, metav1.GetOptions{})
	if err != nil {
		return err
	}
	ours := slices.Contains(l.unconfirmed, leases.Fingerprint(found))
	if l.stored != nil {
		ours = found.UID == l.stored.UID && (ours || leases.Fingerprint(found) == leases.Fingerprint(l.stored))
	}
	if !ours {
		return fmt.Errorf("%w: someone else changed Lease %s", ErrLeaseLost, l.name)
	}
	l.stored = found
	return nil
}

// echo returns the latest of our writes that the snapshot includes. The snapshot
// shows everything that anyone wrote before that one was sent.
func (l *ownLease) echo(s snapshot) (write, bool) {
	if own := s.peers[l.name]; own != nil {
		for _, w := range slices.Backward(l.writes) {
			if w.revision <= revisionOf(own.lease) {
				return w, true
			}
		}
	}
	return write{}, false
}
