package cli

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
)

func (a *app) printPlan(result planResult) {
	const width = 40
	a.out.line(normal, fmt.Sprintf("%d %s, by %s with %s", result.Objects, result.Collection, shortKey(result.Key),
		result.Hash))
	fmt.Fprintln(a.out)
	most := max(1, slices.MaxFunc(result.Shards, func(x, y plannedShard) int { return x.Objects - y.Objects }).Objects)
	bars := []row{{cells: []string{"SHARD", "OBJECTS", "SHARE"}}}
	for i, s := range result.Shards {
		name := fmt.Sprintf("%d/%d", i, len(result.Shards))
		bar := row{
			cells: []string{
				name, fmt.Sprint(s.Objects), percent(float64(s.Objects) / float64(max(1, result.Objects))),
				strings.Repeat("█", (s.Objects*width+most-1)/most),
			},
		}
		if result.Skewed && s.Objects == most {
			bar.colour = yellow
		}
		bars = append(bars, bar)
	}
	a.out.table(bars)
	fmt.Fprintln(a.out)
	a.printSelectors(result.Shards)
	if b := result.ByLoad; b != nil {
		fmt.Fprintf(a.out, "\nThe largest share has %.2f times the mean by hash, and would have %.2f by load.\n",
			result.Largest, b.Largest)
	}
	if result.Skewed {
		a.out.line(yellow, fmt.Sprintf("Warning: skewed. The largest shard has %.1f times the mean.", result.Largest))
	}
	if b := result.Better; b != nil {
		fmt.Fprintf(a.out, "With --key %s --hash %s it would have %.2f times the mean.\n", shortKey(b.Key), b.Hash, b.Largest)
		fmt.Fprintf(a.out, "It keeps %s.\n", keepsTogether(b.Key))
	}
	a.printRecipe(result.Recipe)
}

// selectorBounds matches the last two numbers of a selector. A label key before them could look like one.
var selectorBounds = regexp.MustCompile(`'(0x[0-9a-f]+)', '(0x[0-9a-f]+)'(, '\w+')?\)$`)

// printSelectors gives their common form once, and each shard's bounds, if whole selectors do not fit the terminal.
func (a *app) printSelectors(shards []plannedShard) {
	whole, bounds := []row{{cells: []string{"SHARD", "SELECTOR"}}}, []row{{cells: []string{"SHARD", "START", "END"}}}
	for i, s := range shards {
		name, found := fmt.Sprintf("%d/%d", i, len(shards)), selectorBounds.FindStringSubmatch(s.Selector)
		whole = append(whole, row{cells: []string{name, s.Selector}})
		bounds = append(bounds, row{cells: []string{name, found[1], found[2]}})
	}
	if a.out.fits(whole) {
		a.out.table(whole)
		return
	}
	a.out.table(bounds)
	form := selectorBounds.ReplaceAllString(shards[0].Selector, "'START', 'END'$3)")
	a.out.line(normal, "Each selector is "+form+". -o yaml prints them whole.")
}
