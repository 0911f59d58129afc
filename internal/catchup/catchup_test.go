package catchup

import (
	"context"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/tools/cache"
)

// pods reads "name@version name@version".
func pods(text string) (items []corev1.Pod) {
	for field := range strings.FieldsSeq(text) {
		name, version, _ := strings.Cut(field, "@")
		items = append(items, corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: name, ResourceVersion: version}})
	}
	return items
}

func TestWait(t *testing.T) {
	for name, tc := range map[string]struct {
		stored, listed, listedAt string
		current                  bool
	}{
		"equal, on a quiet watch":   {"a@1 b@2", "a@1 b@2", "9", true},
		"ahead of the list":         {"a@1 c@10", "a@1 b@2", "9", true},
		"an update is missing":      {"a@1 b@2", "a@3 b@2", "9", false},
		"a creation is missing":     {"a@1", "a@1 b@2", "9", false},
		"a deletion is missing":     {"a@1 b@2", "a@1", "9", false},
		"opaque versions, equal":    {"a@x", "a@x", "z", true},
		"opaque versions, an older": {"a@x", "a@y", "z", false},
	} {
		synctest.Test(t, func(t *testing.T) {
			store := cache.NewStore(cache.MetaNamespaceKeyFunc)
			for _, pod := range pods(tc.stored) {
				if err := store.Add(&pod); err != nil {
					t.Fatal(err)
				}
			}
			lister := &cache.ListWatch{ListWithContextFunc: func(context.Context, metav1.ListOptions) (runtime.Object, error) {
				return &corev1.PodList{ListMeta: metav1.ListMeta{ResourceVersion: tc.listedAt}, Items: pods(tc.listed)}, nil
			}}
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
			defer cancel()
			if err := Wait(ctx, lister, store); (err == nil) != tc.current {
				t.Errorf("%s: %v", name, err)
			}
		})
	}
}
