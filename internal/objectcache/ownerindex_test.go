package objectcache

import (
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

func byController(value func(client.Object, *metav1.OwnerReference) string) client.IndexerFunc {
	return func(obj client.Object) []string {
		if owner := metav1.GetControllerOf(obj); owner != nil {
			return []string{value(obj, owner)}
		}
		return nil
	}
}

var byControllerName = byController(func(_ client.Object, o *metav1.OwnerReference) string { return o.Name })

func TestOnlyIndexesOfTheControllerAreTakenForOne(t *testing.T) {
	parent := &Kind{GVK: corev1.SchemeGroupVersion.WithKind("ConfigMap"), Namespaced: true}
	for name, tc := range map[string]struct {
		extract client.IndexerFunc
		want    naming // zero if it is no owner index
	}{
		"by name": {byControllerName, naming{name: true}},
		"by UID": {byController(func(_ client.Object, o *metav1.OwnerReference) string { return string(o.UID) }),
			naming{uid: true}},
		"by namespace and name": {
			byController(func(obj client.Object, o *metav1.OwnerReference) string {
				return obj.GetNamespace() + "/" + o.Name
			}), naming{name: true, namespace: true},
		},
		"by the controller's kind": {byController(func(_ client.Object, o *metav1.OwnerReference) string {
			return o.Kind
		}), naming{}},
		"by every owner": {func(obj client.Object) (names []string) {
			for _, owner := range obj.GetOwnerReferences() {
				names = append(names, owner.Name)
			}
			return names
		}, naming{}},
		"by controller or a field": {func(obj client.Object) []string {
			return append(byControllerName(obj), obj.(*corev1.Pod).Spec.NodeName)
		}, naming{}},
		"by controller and a field": {byController(func(obj client.Object, o *metav1.OwnerReference) string {
			return o.Name + "/" + obj.(*corev1.Pod).Spec.NodeName
		}), naming{}},
		"by a field that may be nil": {func(obj client.Object) []string {
			return []string{*obj.(*corev1.Pod).Spec.RuntimeClassName}
		}, naming{}},
	} {
		got, ok := (&ownerIndex{example: &corev1.Pod{}, extract: tc.extract}).namesOnly(parent)
		if ok != (tc.want != naming{}) || ok && got != tc.want {
			t.Errorf("%s: got %+v, %v", name, got, ok)
		}
	}
}

// No probe can guess the key of a label, so real objects are checked too.
func TestARealObjectCanRefuteAnOwnerIndex(t *testing.T) {
	byNamespacedName := byController(func(obj client.Object, o *metav1.OwnerReference) string {
		return obj.GetNamespace() + "/" + o.Name
	})
	web := []metav1.OwnerReference{{Name: "web", UID: "1234", Controller: new(true)}}
	for name, tc := range map[string]struct {
		owners  []metav1.OwnerReference
		label   string
		refutes bool
	}{
		"an orphan":                     {},
		"a child":                       {owners: web},
		"a labelled orphan":             {label: "shop/web", refutes: true},
		"a child labelled as its own":   {owners: web, label: "shop/web"},
		"a child labelled as another's": {owners: web, label: "shop/web-canary", refutes: true},
	} {
		refuted := false
		index := &ownerIndex{
			example:  &corev1.Pod{},
			extract:  func(obj client.Object) []string { return append(byNamespacedName(obj), obj.GetLabels()["parent"]) },
			announce: func(string) { refuted = true },
		}
		index.extractAndCheck(&corev1.Pod{ObjectMeta: metav1.ObjectMeta{
			Namespace: "shop", OwnerReferences: tc.owners, Labels: map[string]string{"parent": tc.label},
		}})
		if refuted != tc.refutes {
			t.Errorf("%s: refuted is %v", name, refuted)
		}
	}
}
