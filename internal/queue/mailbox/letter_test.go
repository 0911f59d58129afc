package mailbox

import (
	"fmt"
	"maps"
	"slices"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
)

func leaseWith(text string) *coordinationv1.Lease {
	lease := &coordinationv1.Lease{}
	lease.Annotations = map[string]string{Label: text}
	return lease
}

// This is how 0.2.0 stored a request.
const released = `[{"queue":"configmaps/configmap","namespace":"shop","name":"cart","point":"18446744073709551615"}]`

func TestLetterOfTheLastReleaseOpens(t *testing.T) {
	letters, _, err := decode(leaseWith(released), time.Now())
	want := Letter{Queue: "configmaps/configmap", Namespace: "shop", Name: "cart", Point: 1<<64 - 1}
	if got := slices.Collect(maps.Values(letters)); err != nil || !slices.Equal(got, []Letter{want}) {
		t.Errorf("got %+v, %v", got, err)
	}
}

func TestCompressedLettersOpenUpToTheLimit(t *testing.T) {
	for count, fits := range map[int]bool{1000: true, 100000: false} {
		var texts []string
		for i := range count {
			texts = append(texts, string(encode(Letter{Queue: "sites/site", Name: fmt.Sprint("site-", i)}, time.Now())))
		}
		lease := leaseWith(released)
		setLetters(lease, texts, true)
		letters, _, err := decode(lease, time.Now())
		if size := len(lease.Annotations[gzipAnnotation]); fits && (len(letters) != count || size > 10*count) {
			t.Errorf("%d letters in %d bytes became %d: %v", count, size, len(letters), err)
		}
		if !fits && err == nil {
			t.Errorf("%d letters were accepted", count)
		}
	}
}

// Whatever can be read is the same after a rewrite of its Lease, and is not due earlier after being forwarded again.
func FuzzLetters(f *testing.F) {
	for _, text := range []string{
		released, `[]`, `[null]`, `{}`, `[{"name":"\u2028\"","point":"1","after":5000,"priority":-100,"backoff":true}]`,
		`[{"point":"1","after":9223372036854775807}]`,
	} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		now, lease := time.Unix(1e9, 0), leaseWith(text)
		letters, _, err := decode(lease, now)
		if err != nil {
			return
		}
		setLetters(lease, slices.Sorted(maps.Keys(letters)), len(text) <= maxLetterBytes)
		if again, _, err := decode(lease, now); err != nil || !maps.Equal(letters, again) {
			t.Fatalf("a rewrite made %+v of %+v: %v", again, letters, err)
		}
		for _, l := range letters {
			if !l.Due.IsZero() && !l.Due.After(now) {
				t.Fatalf("a delay has wrapped around: %+v", l)
			}
			setLetters(lease, []string{string(encode(l, now))}, false)
			again, _, err := decode(lease, now)
			for _, forwarded := range again {
				if forwarded.Due.Before(l.Due) {
					t.Fatalf("%+v became %+v", l, forwarded)
				}
				if forwarded.Due = l.Due; forwarded != l {
					t.Fatalf("%+v became %+v", l, forwarded)
				}
			}
			if err != nil || len(again) != 1 {
				t.Fatalf("%+v became %+v: %v", l, again, err)
			}
		}
	})
}
