package history

import "fmt"

// Abandoned names the objects whose last owner gave them up or died, and that nobody has reconciled since.
// Use it while some replica is still running.
func Abandoned(events []Event) (problems []error) {
	last, deleted, dead := map[string]Event{}, map[string]bool{}, map[string]bool{}
	for _, e := range events {
		switch e.Kind {
		case Started:
			if e.Token >= last[e.Object].Token {
				last[e.Object] = e
			}
		case Released:
			// A replica that was paused learns of its loss after the next owner has started.
			if owner := last[e.Object]; owner.Replica == e.Replica {
				e.Token = owner.Token
				last[e.Object] = e
			}
		case Deleted:
			deleted[e.Object] = true
		case Killed:
			dead[e.Replica] = true
		}
	}
	for object, e := range last {
		if !deleted[object] && (e.Kind == Released || dead[e.Replica]) {
			problems = append(problems, fmt.Errorf("%w: %+v", ErrAbandoned, e))
		}
	}
	return problems
}

// reconcilesOfAGain is how often a gain can have an object reconciled: by itself, and by the late events of
// the object and its child.
const reconcilesOfAGain = 3

// checkUndisturbed looks at the objects that were never changed. Under one token, nothing but their gain is a
// reason to reconcile them.
func checkUndisturbed(events []Event) (problems []error) {
	type tenure struct {
		object string
		token  uint64
	}
	changed, reconciles := map[string]bool{}, map[tenure]int{}
	for _, e := range events {
		switch {
		case e.Kind == Deleted, e.Generation > 1:
			changed[e.Object] = true
		case e.Kind == Ended && e.Generation == 1 && !e.Cancelled:
			reconciles[tenure{e.Object, e.Token}]++
		}
	}
	for t, count := range reconciles {
		if count > reconcilesOfAGain && !changed[t.object] {
			problems = append(problems, fmt.Errorf("%w: %s, %d times under the token %d",
				ErrDisturbed, t.object, count, t.token))
		}
	}
	return problems
}
