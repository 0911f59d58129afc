package guard

import (
	"runtime"
	"slices"
	"strings"
)

// sharedOrigins are the functions below which a request needs no forwarding. An informer's event reaches
// the replica that needs it, and InEveryReplica is the caller's word that its event does too.
var sharedOrigins = []string{
	"k8s.io/client-go/tools/cache.(*processorListener).",
	"github.com/kubeshard/kubeshard/internal/guard.InEveryReplica",
}

const privateOrigin = "github.com/kubeshard/kubeshard/internal/guard.InOneReplica"

// madeByEveryReplica tells the requests of event handlers from those that only this process knows of,
// such as one from a channel. A queue's Add has no context, and controller-runtime's builders hide their
// sources, so the call stack is the only evidence. If it is not recognised, the cost is a forwarded request.
func madeByEveryReplica() bool {
	var callers [64]uintptr
	frames := runtime.CallersFrames(callers[:runtime.Callers(2, callers[:])])
	for more := true; more; {
		var frame runtime.Frame
		frame, more = frames.Next()
		if frame.Function == privateOrigin {
			return false
		}
		if slices.ContainsFunc(sharedOrigins, func(prefix string) bool { return strings.HasPrefix(frame.Function, prefix) }) {
			return true
		}
	}
	return false
}

// InEveryReplica runs handle, whose requests for other replicas' objects are then not forwarded.
func InEveryReplica(handle func()) { handle() }

// InOneReplica runs handle, whose requests are forwarded even if an informer's event caused them.
func InOneReplica(handle func()) { handle() }
