package guard

import (
	"runtime"
	"slices"
	"strings"
)

// A request needs no forwarding if one of sharedOrigins is on its call stack. An informer's event also reaches the
// replica that owns the object, and a caller of InEveryReplica promises the same of its own event.
var sharedOrigins = []string{
	"k8s.io/client-go/tools/cache.(*processorListener).",
	"github.com/kubeshard/kubeshard/internal/queue/guard.InEveryReplica",
}

const privateOrigin = "github.com/kubeshard/kubeshard/internal/queue/guard.InOneReplica"

// madeByEveryReplica reports whether the request that is being added comes from an event that the object's owner gets
// too, such as an informer's. A request from a channel, say, is known only to this process. A queue's Add has no
// context, and controller-runtime's builders hide their sources, so the call stack is the only evidence. If a stack is
// not recognised, the only cost is a request that is forwarded needlessly.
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
