package feed

import (
	"errors"
	"math"
	"net/http"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
)

// Patience says whether to go on waiting for a feed that is in trouble. Nil waits for as long as the context allows.
type Patience func(Trouble) bool

// UntilBroken is the patience of a wait that gives up on a broken informer: one whose requests the server keeps
// refusing, or whose objects cannot be decoded. An unsharded program goes on with what such an informer holds.
//
// It does not give up for a failure of the server that is shorter than outage, because the cache would then miss the
// last owner's writes for no lasting reason.
func UntilBroken(outage time.Duration) Patience {
	return func(trouble Trouble) bool {
		var status apierrors.APIStatus
		if errors.As(trouble.Err, &status) {
			code := status.Status().Code
			if code >= http.StatusInternalServerError || code == http.StatusTooManyRequests || code == http.StatusUnauthorized {
				return trouble.Steady < max(outage, Lasting)
			}
		}
		return !IsRefusal(trouble.Err) || trouble.Steady < Lasting
	}
}

// UntilRefused is UntilBroken for a wait that holds no work up, and so can outlast any failure of the server.
var UntilRefused = UntilBroken(math.MaxInt64)

// UnlessBroken returns nil in place of the error of a Patience that has run out.
func UnlessBroken(err error) error {
	if errors.Is(err, ErrTrouble) {
		return nil
	}
	return err
}

// MayBeOwnFault reports whether another replica, with its own credentials and its own network, might not get the error.
func MayBeOwnFault(err error) bool {
	return apierrors.IsForbidden(err) || apierrors.IsUnauthorized(err) ||
		err != nil && !IsRefusal(err) && !apierrors.IsTooManyRequests(err)
}
