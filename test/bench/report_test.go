package main

import "testing"

func TestMedian(t *testing.T) {
	for want, samples := range map[float64][]float64{7: {7}, 2: {9, 1, 2}, 2.5: {4, 1, 3, 2}} {
		if got := median(samples); got != want {
			t.Errorf("the median of %v is %v, want %v", samples, got, want)
		}
	}
}

func TestReplaceSectionLeavesTheRest(t *testing.T) {
	const page = "<!-- a -->\nold\n<!-- end -->\ntext\n<!-- b -->\nkept\n<!-- end -->\n"
	if got, err := replaceSection(page, "a", "new\n"); err != nil ||
		got != "<!-- a -->\nnew\n<!-- end -->\ntext\n<!-- b -->\nkept\n<!-- end -->\n" {
		t.Errorf("got %q, %v", got, err)
	}
	if _, err := replaceSection(page, "c", ""); err == nil {
		t.Error("a missing section was not reported")
	}
}

func TestOnlyTargetsAreLeftOutOfTheManual(t *testing.T) {
	for last, want := range map[string]string{
		"target on stock": "| case |\n| --- |\n| a |\n",
		"result":          "| case | result |\n| --- | --- |\n| a | b |\n",
	} {
		r := newReport("case", last)
		r.add("a", "b")
		if got := r.withoutTargets().markdown(); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}
