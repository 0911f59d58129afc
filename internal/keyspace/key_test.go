package keyspace

import (
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
)

func TestHashVectors(t *testing.T) {
	for input, want := range map[string][2]uint64{
		"":                                     {0xcbf29ce484222325, 0xef46db3751d8e999},
		"team-1":                               {0xde9053717d11cae6, 0xa608a339f9149075},
		"team-2":                               {0xde9052717d11c933, 0x7eae12580a53d0ff},
		"shop/cart":                            {0xfc103f47fef04eb8, 0xf369e6a826f72acd},
		"6f1c2a34-9b7e-4d10-8a55-0c3e5f7d9b21": {0x23957351c10839e7, 0x5b08eec3ef7fa670},
	} {
		if got := [2]uint64{FNV1a.Sum(input), XXH64.Sum(input)}; got != want {
			t.Errorf("hashes of %q = %x, want %x", input, got, want)
		}
	}
}

func TestKeysReadTheRightString(t *testing.T) {
	yes, no := true, false
	owners := []metav1.OwnerReference{
		{Name: "other", UID: "u0", Controller: &no}, {Name: "boss", UID: "u2", Controller: &yes},
	}
	long := strings.Repeat("n", 400)
	labels, fields := map[string]string{"team": "blue"}, map[string]string{"spec.nodeName": "node-1"}
	keys := append(MetadataKeys(), Key{Label, "team"}, Key{Label, "absent"}, Key{Field, "spec.nodeName"})
	for name, tc := range map[string]struct {
		meta metav1.ObjectMeta
		want []string
	}{
		"owned": {metav1.ObjectMeta{Namespace: "shop", Name: "cart", UID: "u1", OwnerReferences: owners},
			[]string{"u1", "shop", "cart", "shop/cart", "u2", "boss", "shop/boss"}},
		"no controller": {metav1.ObjectMeta{Namespace: "shop", Name: "cart", UID: "u1", OwnerReferences: owners[:1]},
			[]string{"u1", "shop", "cart", "shop/cart", "u1", "cart", "shop/cart"}},
		"cluster-scoped": {metav1.ObjectMeta{Name: "cart", UID: "u1", OwnerReferences: owners},
			[]string{"u1", "", "cart", "cart", "u2", "boss", "boss"}},
		"long name": {metav1.ObjectMeta{Namespace: "a", Name: long, UID: "u1"},
			[]string{"u1", "a", long, "a/" + long, "u1", long, "a/" + long}},
	} {
		u := &unstructured.Unstructured{}
		u.SetNamespace(tc.meta.Namespace)
		u.SetName(tc.meta.Name)
		u.SetUID(tc.meta.UID)
		u.SetOwnerReferences(tc.meta.OwnerReferences)
		for i, want := range append(tc.want, "blue", "", "node-1") {
			for _, obj := range []metav1.Object{&tc.meta, u} {
				if got := keys[i].Value(obj, labels, fields); got != want {
					t.Errorf("%s, %T: %s = %q, want %q", name, obj, keys[i], got, want)
				}
				for _, hash := range Hashes() {
					keyAndHash := KeyAndHash{keys[i], hash}
					if keyAndHash.Locate(obj, labels, fields) != hash.Sum(want) {
						t.Errorf("%s, %T: %v does not hash %q", name, obj, keyAndHash, want)
					}
					if n := testing.AllocsPerRun(10, func() { keyAndHash.Locate(obj, labels, fields) }); n > 0 && name != "long name" {
						t.Errorf("%s, %T: %v allocates %v times", name, obj, keyAndHash, n)
					}
				}
			}
		}
	}
}
