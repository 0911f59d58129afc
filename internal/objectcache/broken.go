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
			return trouble.For < max(c.options.Outage, feed.Lasting)
		}
	}
	return !feed.IsRefusal(trouble.Err) || trouble.For < feed.Lasting
}

// selfWait is how long a read waits for an informer that is inside the program's transform or index function.
const selfWait = time.Second

// untilStalled is the patience of a read that is not part of a reconcile. Such a read may come from the very call that
// the informer is waiting for.
func untilStalled(trouble feed.Trouble) bool { return trouble.InProgram < selfWait }

// mayBeOwnFault reports whether another replica, with its own credentials and its own network, might not get the error.
func mayBeOwnFault(err error) bool {
	return apierrors.IsForbidden(err) || apierrors.IsUnauthorized(err) ||
		err != nil && !feed.IsRefusal(err) && !apierrors.IsTooManyRequests(err)
}
