package workloads

import (
	"context"
	"errors"
	"net/http"
	"net/http/httptest"
	"testing"
	"testing/synctest"
	"time"

	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/util/flowcontrol"
	"k8s.io/kubernetes/pkg/controller/job"
)

// slowServer answers after ten seconds.
type slowServer struct{}

func (slowServer) RoundTrip(request *http.Request) (*http.Response, error) {
	select {
	case <-time.After(10 * time.Second):
		return httptest.NewRecorder().Result(), nil
	case <-request.Context().Done():
		return nil, request.Context().Err()
	}
}

func post(f *fence, path string) <-chan error { return send(f, http.MethodPost, path) }

func send(f *fence, method, path string) <-chan error {
	result := make(chan error, 1)
	go func() {
		response, err := f.RoundTrip(httptest.NewRequestWithContext(context.Background(), method, path, nil))
		if err == nil {
			err = response.Body.Close()
		}
		result <- err
	}()
	synctest.Wait()
	return result
}

const shopPods = "/prefix/api/v1/namespaces/shop/pods"

func TestFence(t *testing.T) {
	for name, test := range map[string]struct {
		controller        Controller
		losesLease        bool
		inFlight, waiting error
	}{
		"a handoff":                 {waiting: errLeaving},
		"a handoff of a CronJob":    {controller: CronJob},
		"a handoff of a Deployment": {controller: Deployment},
		"a lost Lease":              {losesLease: true, inFlight: context.Canceled, waiting: errLeaving},
		"a lost Lease under a CronJob": {
			controller: CronJob, losesLease: true, inFlight: context.Canceled, waiting: errLeaving,
		},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				f := &fence{
					next:       slowServer{},
					limiter:    flowcontrol.NewTokenBucketRateLimiter(0.001, 1),
					controller: test.controller,
					syncs:      map[string]*syncs{},
				}
				owned, lose := context.WithCancel(t.Context())
				defer lose()
				untilHandoff, handOff := context.WithCancel(owned)
				defer f.open("shop", owned, untilHandoff)()
				start := time.Now()
				inFlight, waiting := post(f, shopPods), post(f, shopPods)
				if test.losesLease {
					lose()
				}
				handOff()
				if first, second := <-inFlight, <-waiting; !errors.Is(first, test.inFlight) || !errors.Is(second, test.waiting) {
					t.Errorf("the request in flight ended with %v, and the one that waited with %v", first, second)
				}
				if took := time.Since(start); took > 10*time.Second {
					t.Errorf("the sync took %v", took)
				}
			})
		})
	}
}

func fenceOf(controller Controller) *fence {
	return &fence{
		next: slowServer{}, limiter: flowcontrol.NewFakeAlwaysRateLimiter(), controller: controller,
		syncs: map[string]*syncs{},
	}
}

func TestAJobThatHasBegunToEndStoresItsOutcomeInAHandoff(t *testing.T) {
	const status = "/apis/batch/v1/namespaces/shop/jobs/a/status"
	for _, test := range []struct {
		controller  Controller
		firstMethod string
		want        error
	}{
		{Job, http.MethodDelete, nil},
		{Job, http.MethodPost, errLeaving},
		{ReplicaSet, http.MethodDelete, errLeaving},
	} {
		synctest.Test(t, func(t *testing.T) {
			f := fenceOf(test.controller)
			untilHandoff, handOff := context.WithCancel(t.Context())
			defer f.open("shop", t.Context(), untilHandoff)()
			first := send(f, test.firstMethod, shopPods+"/a")
			handOff()
			if err := <-first; err != nil {
				t.Fatal(err)
			}
			deleted, stored := <-send(f, http.MethodDelete, shopPods+"/b"), <-send(f, http.MethodPut, status)
			if created := <-post(f, shopPods); !errors.Is(deleted, test.want) || !errors.Is(stored, test.want) ||
				!errors.Is(created, errLeaving) {
				t.Errorf("%+v: a deletion gave %v, the status %v, and a new pod %v", test, deleted, stored, created)
			}
		})
	}
}

func TestAPodThatLostItsFinalizerIsDeletedInAHandoff(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := fenceOf(Job)
		untilHandoff, handOff := context.WithCancel(t.Context())
		defer f.open("shop", t.Context(), untilHandoff)()
		patch := send(f, http.MethodPatch, shopPods+"/a")
		handOff()
		if err := errors.Join(<-patch, <-send(f, http.MethodDelete, shopPods+"/a")); err != nil {
			t.Error(err)
		}
		if err := <-send(f, http.MethodDelete, shopPods+"/b"); !errors.Is(err, errLeaving) {
			t.Errorf("the deletion of an untouched pod gave %v", err)
		}
	})
}

func TestOnlyEventsAndReadsPassOutsideASync(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := fenceOf(Job)
		f.open("shop", t.Context(), t.Context())()
		if pod, event := <-post(f, shopPods), <-post(f, "/api/v1/namespaces/shop/events"); pod == nil || event != nil {
			t.Errorf("a pod gave %v, and an Event %v", pod, event)
		}
		if err := <-send(f, http.MethodGet, shopPods+"/a"); err != nil {
			t.Errorf("a read gave %v", err)
		}
	})
}

func TestOrphanKeysTravelByName(t *testing.T) {
	for _, name := range []string{"web-x2x9k", selectorPrefix + "batch.kubernetes.io/controller-uid=1234"} {
		key := orphansOfName(cache.NewObjectName("shop", name))
		kind, _, _ := key.Fields()
		if back := nameOfOrphans(key); back.Namespace != "shop" || back.Name != name ||
			(*kind == job.OrphanPodKeyKindName) != (name == "web-x2x9k") {
			t.Errorf("%q became %+v, and then %v", name, key, back)
		}
	}
}
