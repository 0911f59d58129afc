package objectcache

import (
	"errors"
	"net/http"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/kubeshard/kubeshard/internal/stream/feed"
)

// untilBroken is the patience of a wait that gives up on a broken informer: one whose requests the server keeps
// refusing, or whose objects cannot be decoded. A plain manager goes on with what such an informer holds.
//
// It never gives up for an outage, because the cache would then miss the last owner's writes for no lasting reason.
func (c *Cache) untilBroken(trouble feed.Trouble) bool {
	var status apierrors.APIStatus
	if errors.As(trouble.Err, &status) {
		code := status.Status().Code
		if code >= http.StatusInternalServerError || code == http.StatusTooManyRequests || code == http.StatusUnauthorized {
			return trouble.Steady < max(c.options.Outage, feed.Lasting)
		}
	}
	return !feed.IsRefusal(trouble.Err) || trouble.Steady < feed.Lasting
}

// A read that is not part of a reconcile may come from a transform or an index function, and so from the very call that
// an informer is waiting for. After selfWait in one such call, it goes on without that informer. If it can then only
// fail, it waits for stallWait.
const selfWait, stallWait = time.Second, 30 * time.Second

// unlessStalled returns the patience of a read.
func (r *read) unlessStalled(limit time.Duration) feed.Patience {
	if r.scope != nil {
		return nil
	}
	return func(trouble feed.Trouble) bool { return trouble.InProgram < limit }
}

// mayBeOwnFault reports whether another replica, with its own credentials and its own network, might not get the error.
func mayBeOwnFault(err error) bool {
	return apierrors.IsForbidden(err) || apierrors.IsUnauthorized(err) ||
		err != nil && !feed.IsRefusal(err) && !apierrors.IsTooManyRequests(err)
}
