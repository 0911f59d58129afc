package leases

import (
	"errors"
	"maps"
	"reflect"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeshard/kubeshard/internal/group/slots"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

func stored(name, record, sum string) *coordinationv1.Lease {
	return &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Name: name, Annotations: map[string]string{
		"kubeshard.io/format": "1", "kubeshard.io/record": record, "kubeshard.io/checksum": sum,
	}}}
}

// These are Leases as format 1 stores them. Every later version must read them.
var (
	memberV1 = stored("g.a",
		`{"identity":"pod-1","key":"namespacedName(object)","hash":"xxh64","duration":"15s","claims":"0-1,4095-4095",`+
			`"state":"leaving","replaces":"g.b"}`, "0315938a")
	planV1 = stored("g.plan", `{"members":{"g.a":{"slots":"0-1,4095-4095","duration":"15s"}}}`, "e272514e")
)

func TestFormat1(t *testing.T) {
	claims := Ranges{shard.NewSet(slots.Run{First: 0, Last: 1}.Range(), slots.Run{First: 4095, Last: 4095}.Range())}
	duration := metav1.Duration{Duration: 15 * time.Second}
	want := Member{
		Identity: "pod-1",
		Key:      shard.NamespacedName,
		Hash:     shard.XXH64,
		Duration: duration,
		Claims:   claims,
		State:    Leaving,
		Replaces: "g.b",
	}
	if got, err := Read[Member](memberV1); err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("read %+v, %v", got, err)
	}
	if got, err := Read[Plan](planV1); err != nil ||
		!reflect.DeepEqual(got.Members, map[string]Share{"g.a": {Slots: claims, Duration: duration}}) {
		t.Errorf("read %+v, %v", got, err)
	}
	written := &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Name: "g.a"}}
	Write(written, "g", want)
	if !maps.Equal(written.Annotations, memberV1.Annotations) {
		t.Errorf("wrote %v", written.Annotations)
	}
}

func TestDamageIsNoticed(t *testing.T) {
	for annotation, value := range map[string]string{
		formatAnnotation: "x", recordAnnotation: `{"claims":""}`, checksumAnnotation: "",
	} {
		lease := memberV1.DeepCopy()
		lease.Annotations[annotation] = value
		if _, err := Read[Member](lease); err == nil || errors.Is(err, ErrFormat) {
			t.Errorf("%s=%s: %v", annotation, value, err)
		}
	}
	newer := memberV1.DeepCopy()
	newer.Annotations[formatAnnotation] = "3"
	if _, err := Read[Member](newer); !errors.Is(err, ErrFormat) {
		t.Errorf("format 3: %v", err)
	}
}

func TestBulletinGivesEachMemberItsOwnOrder(t *testing.T) {
	lease := &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Name: BulletinName("g")}}
	orders := map[string]Order{"g.a": {Plan: 3, Share: Ranges{shard.All()}}, "g.ab": {Standby: "two\nlines\ng.b {}"}}
	WriteBulletin(lease, "g", Bulletin{Planner: "g.a"}, orders)
	for _, name := range []string{"g.a", "g.ab", "g.b", "a"} {
		bulletin, order, err := ReadBulletin(lease, name)
		want, wanted := orders[name]
		if err != nil || bulletin.Planner != "g.a" || wanted != (order != nil) || wanted && !reflect.DeepEqual(*order, want) {
			t.Errorf("%s: read %+v, %v", name, order, err)
		}
	}
	lease.Annotations[ordersAnnotation] += "g.b {}\n"
	if _, _, err := ReadBulletin(lease, "g.b"); err == nil {
		t.Error("an order that was added by hand was read")
	}
}
