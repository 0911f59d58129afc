package workload

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

// variety draws the parts of one object. The same number gives the same object.
type variety struct{ *rand.Rand }

func varietyOf(i int) variety { return variety{rand.New(rand.NewPCG(uint64(i), 1))} }

var words = strings.Fields(
	`api auth batch billing cache cart catalog checkout config data edge events export feed gateway graph
	image index ingest ledger mail media metrics orders payments profile proxy queue
	reports search session shipping store sync users web`)

func (v variety) word() string { return words[v.IntN(len(words))] }

func (v variety) name() string { return fmt.Sprintf("%s-%s-%d", v.word(), v.word(), v.IntN(100)) }

func (v variety) hex(digits int) string {
	return fmt.Sprintf("%016x%016x%016x%016x", v.Uint64(), v.Uint64(), v.Uint64(), v.Uint64())[:digits]
}

func (v variety) uid() types.UID {
	return types.UID(fmt.Sprintf("%s-%s-4%s-a%s-%s", v.hex(8), v.hex(4), v.hex(3), v.hex(3), v.hex(12)))
}

func (v variety) time() metav1.Time { return metav1.Unix(1.79e9+v.Int64N(5e6), 0) }

func (v variety) address() string {
	return fmt.Sprintf("10.%d.%d.%d", v.IntN(64), v.IntN(256), v.IntN(256))
}

// Vary turns a copy of a stored pod into the i-th of a collection whose pods differ in size, and in all that
// real ones differ in.
func Vary(pod *corev1.Pod, i int) {
	v := varietyOf(i)
	app, hash := v.name(), v.hex(10)
	pod.Name, pod.UID, pod.ResourceVersion, pod.CreationTimestamp = PodName(i), v.uid(), "", v.time()
	pod.Labels = map[string]string{"app": app, "pod-template-hash": hash, "tier": v.word()}
	pod.OwnerReferences = []metav1.OwnerReference{
		{APIVersion: "apps/v1", Kind: "ReplicaSet", Name: app + "-" + hash, UID: v.uid(), Controller: new(true)},
	}
	pod.Status.PodIP, pod.Status.HostIP = v.address(), v.address()
	template := pod.Spec.Containers[0]
	pod.Spec.Containers = nil
	for n := range 1 + v.IntN(5)/4 {
		c := *template.DeepCopy()
		c.Name, c.Image, c.Env = fmt.Sprint(v.word(), n), fmt.Sprintf("example.com/%s:v1.%d.%d",
			v.name(), v.IntN(30), v.IntN(10)), nil
		for range v.IntN(9) {
			c.Env = append(c.Env, corev1.EnvVar{
				Name:  strings.ToUpper(v.word() + "_" + v.word()),
				Value: []string{v.name(), v.hex(16), v.address()}[v.IntN(3)],
			})
		}
		c.Resources.Requests = corev1.ResourceList{
			corev1.ResourceCPU: *resource.NewMilliQuantity(50+50*v.Int64N(20), resource.DecimalSI),
		}
		pod.Spec.Containers = append(pod.Spec.Containers, c)
		pod.Status.ContainerStatuses = append(pod.Status.ContainerStatuses, corev1.ContainerStatus{
			Name: c.Name, Image: c.Image, ContainerID: "containerd://" + v.hex(64), Ready: true,
			State: corev1.ContainerState{Running: &corev1.ContainerStateRunning{StartedAt: v.time()}},
		})
	}
}

// The custom resource of the benchmarks.
const (
	RecordVersion = "bench.kubeshard.io/v1"
	RecordKind    = "Record"
)

// object is JSON.
type object = map[string]any

// Record returns the i-th custom resource as a server stores it, with the managed fields of a user and a controller.
func Record(i int) map[string]any {
	v := varietyOf(i)
	stamp := func() string { return v.time().UTC().Format(time.RFC3339) }
	settings, managedSettings := object{}, object{".": object{}}
	for range v.IntN(8) {
		key := v.word() + "." + v.word()
		settings[key], managedSettings["f:"+key] = []any{v.name(), v.hex(24), v.Int64N(1e5), v.IntN(2) == 0}[v.IntN(4)],
			object{}
	}
	var endpoints, conditions []any
	for range 1 + v.IntN(4) {
		endpoints = append(endpoints,
			object{"host": v.name() + ".example.com", "port": 1024 + v.Int64N(30000), "weight": v.Int64N(100)})
	}
	for _, condition := range []string{"Ready", "Synced", "Healthy"}[:1+v.IntN(3)] {
		conditions = append(conditions, object{
			"type": condition, "status": "True", "reason": "Reconciled", "lastTransitionTime": stamp(),
			"message": fmt.Sprintf("The %s of %q is at revision %s", v.word(), v.name(), v.hex(8)),
		})
	}
	managed := func(manager string, fields object) object {
		return object{
			"apiVersion": RecordVersion,
			"fieldsType": "FieldsV1",
			"manager":    manager,
			"operation":  "Update",
			"time":       stamp(),
			"fieldsV1":   fields,
		}
	}
	fields := func(names ...string) object {
		set := object{".": object{}}
		for _, name := range names {
			set["f:"+name] = object{}
		}
		return set
	}
	managedSpec := fields("endpoints", "replicas", "secretRef")
	managedSpec["f:settings"] = managedSettings
	return object{
		"apiVersion": RecordVersion, "kind": RecordKind,
		"metadata": object{
			"name": fmt.Sprintf("%s-%d", v.name(), i), "namespace": fmt.Sprint("team-", v.IntN(200)), "uid": v.uid(),
			"generation": 1 + v.Int64N(9), "creationTimestamp": stamp(), "finalizers": []any{"bench.kubeshard.io/cleanup"},
			"labels": object{"app": v.name(), "tier": v.word()}, "annotations": object{"example.com/checksum": v.hex(64)},
			"managedFields": []any{
				managed("deployer", object{
					"f:metadata": object{"f:labels": fields("app", "tier"), "f:annotations": fields("example.com/checksum")},
					"f:spec":     managedSpec,
				}),
				managed("controller", object{"f:status": fields("conditions", "externalID")}),
			},
		},
		"spec": object{
			"replicas":  1 + v.Int64N(9),
			"secretRef": object{"name": v.name()},
			"settings":  settings,
			"endpoints": endpoints,
		},
		"status": object{"conditions": conditions, "externalID": v.uid()},
	}
}
