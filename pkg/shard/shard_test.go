package shard_test

import (
	"errors"
	"fmt"
	"math"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/kubeshard/kubeshard/internal/keyspace"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

func ExampleSelector_Text() {
	second, _ := shard.Of(1, 4)
	text, _ := shard.Selector{Key: shard.NamespacedName, Ranges: second}.Text()
	fmt.Println(text)
	// Output: shardRange(namespacedName(object), '0x4000000000000000', '0x8000000000000000', 'xxh64')
}

func ExampleLocator() {
	locator, _ := shard.NewLocator(shard.NamespacedName, shard.XXH64)
	point, _ := locator.PointOfName("shop", "cart")
	for i, part := range shard.All().Split(4) {
		if part.Contains(point) {
			fmt.Printf("%x is in shard %d\n", point, i)
		}
	}
	// Output: f369e6a826f72acd is in shard 3
}

func TestSplit(t *testing.T) {
	for _, n := range []int{1, 3, 1000} {
		for i, part := range shard.All().Split(n) {
			if want, err := shard.Of(i, n); err != nil || !part.Equal(want) {
				t.Fatalf("part %d of %d is %v, want %v (%v)", i, n, part, want, err)
			}
		}
	}
	scattered := shard.NewSet(shard.Range{First: 0, Last: 2}, shard.Range{First: 9, Last: 3},
		shard.Range{First: math.MaxUint64 - 4, Last: math.MaxUint64})
	for n, want := range map[int]string{
		0:  "[]",
		2:  "[3 1] [4]",
		3:  "[2] [1 2] [3]",
		10: "[] [1] [1] [1] [1] [] [1] [1] [1] [1]",
	} {
		var sizes []string
		union := shard.None()
		for _, part := range scattered.Split(n) {
			var lengths []uint64
			for _, r := range part.Ranges() {
				lengths = append(lengths, r.Last-r.First+1)
			}
			sizes, union = append(sizes, fmt.Sprint(lengths)), union.Union(part)
		}
		if got := strings.Join(sizes, " "); n > 0 && (got != want || !union.Equal(scattered)) || n == 0 && got != "" {
			t.Errorf("%d parts have the sizes %s, want %s", n, got, want)
		}
	}
}

func TestSelectorText(t *testing.T) {
	parts := shard.All().Split(600)
	ranges := parts[1].Union(parts[599])
	keys := []shard.Key{
		shard.UID, shard.Namespace, shard.Name, shard.NamespacedName, shard.OwnerUID, shard.OwnerName,
		shard.OwnerNamespacedName, shard.NodeName, shard.Label("a.io/b"), shard.Field("spec.x"),
	}
	for i, key := range keys {
		if i < 7 && string(key) != keyspace.MetadataKeys()[i].String() {
			t.Errorf("%s is not the server's spelling", key)
		}
		want := map[bool]shard.Hash{true: shard.FNV1a, false: shard.XXH64}[key == shard.UID || key == shard.OwnerUID]
		text, err := shard.Selector{Key: key, Ranges: ranges}.Text()
		back, parseErr := shard.Parse(text)
		if errors.Join(err, parseErr) != nil || back.Key != key || back.Hash != want || !back.Ranges.Equal(ranges) {
			t.Errorf("%s came back as %v (%v, %v)", key, back, err, parseErr)
		}
	}
	for i := 0; i < len(parts); i += 2 {
		ranges = ranges.Union(parts[i])
	}
	for want, selector := range map[string]shard.Selector{
		shard.ErrEmpty.Error(): {Key: shard.UID},
		"expected a key":       {Ranges: shard.All()},
		"unknown hash":         {Key: shard.UID, Hash: "md5", Ranges: shard.All()},
		"the end of the key":   {Key: shard.Label("a'], '0x0"), Ranges: shard.All()},
		"at most 256 ranges":   {Key: shard.UID, Ranges: ranges},
	} {
		if text, err := selector.Text(); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %q, %v; want an error with %q", text, err, want)
		}
	}
	if _, err := shard.Of(8, 8); err == nil || !strings.Contains(err.Error(), "from 0 to 7") {
		t.Errorf("shard 8 of 8: %v", err)
	}
}

func TestFieldValues(t *testing.T) {
	pod := &corev1.Pod{Spec: corev1.PodSpec{NodeName: "n1", Priority: new(int32(0)), EnableServiceLinks: new(true)}}
	custom := &unstructured.Unstructured{Object: map[string]any{"spec": map[string]any{"size": int64(7), "text": "x"}}}
	for _, tc := range []struct {
		obj        metav1.Object
		path, want string
		fails      bool
	}{
		{pod, "spec.nodeName", "n1", false},
		{pod, "spec.priority", "0", false},
		{pod, "spec.enableServiceLinks", "true", false},
		{pod, "spec.securityContext.runAsUser", "", false},
		{pod, "spec.securityContext.absent", "", true},
		{pod, "spec.hostNetwork", "", true},
		{&metav1.PartialObjectMetadata{}, "spec.nodeName", "", true},
		{custom, "spec.size", "7", false},
		{custom, "spec.text.deeper", "", false},
	} {
		locator, err := shard.NewLocator(shard.Field(tc.path), "")
		if err != nil {
			t.Fatal(err)
		}
		if got, err := locator.Value(tc.obj); got != tc.want || (err != nil) != tc.fails {
			t.Errorf("%s of %T = %q, %v; want %q", tc.path, tc.obj, got, err, tc.want)
		}
	}
}
