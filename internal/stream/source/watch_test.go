package source

import (
	"testing"
	"testing/synctest"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
)

func TestStopEndsAFilterThatHoldsAnEvent(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server := watch.NewFake()
		stream := &Stream{Interface: watch.Filter(server, func(e watch.Event) (watch.Event, bool) { return e, true })}
		server.Add(&metav1.PartialObjectMetadata{})
		stream.Stop()
		synctest.Wait()
		if _, open := <-stream.ResultChan(); open {
			t.Error("the filter was still waiting to deliver its event")
		}
	})
}
