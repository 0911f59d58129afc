package workloads

import (
	"net/http"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/kubernetes"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/flowcontrol"
)

// client is one controller's clientset, behind its fence.
type client struct {
	kubernetes.Interface
	fence *fence
}

func newClient(config *rest.Config, name Controller, unguarded bool) (*client, error) {
	config = rest.AddUserAgent(rest.CopyConfig(config), string(name)+"-controller")
	f := &fence{controller: name, limiter: flowcontrol.NewFakeAlwaysRateLimiter(), syncs: map[string]*syncs{}}
	if config.QPS > 0 {
		f.limiter = flowcontrol.NewTokenBucketRateLimiter(config.QPS, config.Burst)
	}
	if !unguarded {
		config.QPS = -1
		config.Wrap(func(next http.RoundTripper) http.RoundTripper {
			f.next = next
			return f
		})
	}
	clients, err := kubernetes.NewForConfig(config)
	return &client{clients, f}, err
}

// CoreV1 drops the Events that report a request which gave way to a handoff. They would look like a workload's failure.
func (c *client) CoreV1() corev1client.CoreV1Interface { return quietCore{c.Interface.CoreV1()} }

type quietCore struct{ corev1client.CoreV1Interface }

func (c quietCore) Events(namespace string) corev1client.EventInterface {
	return quietEvents{c.CoreV1Interface.Events(namespace)}
}

type quietEvents struct{ corev1client.EventInterface }

func isAboutHandoff(event *corev1.Event) bool {
	return strings.Contains(event.Message, errLeaving.Error())
}

func (e quietEvents) CreateWithEventNamespace(event *corev1.Event) (*corev1.Event, error) {
	if isAboutHandoff(event) {
		return event, nil
	}
	return e.EventInterface.CreateWithEventNamespace(event) //nolint:staticcheck // The recorder calls this form.
}

func (e quietEvents) PatchWithEventNamespace(event *corev1.Event, patch []byte) (*corev1.Event, error) {
	if isAboutHandoff(event) {
		return event, nil
	}
	return e.EventInterface.PatchWithEventNamespace(event, patch) //nolint:staticcheck // The recorder calls this form.
}
