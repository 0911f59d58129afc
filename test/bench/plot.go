package main

import (
	"fmt"
	"math"
	"slices"
	"strings"
)

// A panel has one value of each series for each number of shards.
type panel struct {
	title       string
	stock, ours []float64
}

// plot draws the panels side by side on one logarithmic scale of seconds.
func plot(title string, shards []int, panels []panel) string {
	const left, top, width, gap, height = 55.0, 70.0, 230.0, 60.0, 220.0
	var all []float64
	for _, p := range panels {
		all = slices.Concat(all, p.stock, p.ours)
	}
	low, high := math.Floor(math.Log10(slices.Min(all))), math.Floor(math.Log10(slices.Max(all)))+1
	y := func(seconds float64) float64 { return top + height*(high-math.Log10(seconds))/(high-low) }

	var svg strings.Builder
	text := func(x, y float64, attributes, content string) {
		fmt.Fprintf(&svg, "<text x=\"%.0f\" y=\"%.0f\" %s>%s</text>\n", x, y, attributes, content)
	}
	fmt.Fprintf(&svg,
		"<svg xmlns=\"http://www.w3.org/2000/svg\" viewBox=\"0 0 %.0f %.0f\" font-family=\"sans-serif\" font-size=\"12\">\n",
		left+(width+gap)*float64(len(panels)), top+height+50)
	svg.WriteString("<rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n")
	text(left, 26, `font-size="16" font-weight="bold"`, title)
	for i, p := range panels {
		origin := left + (width+gap)*float64(i)
		x := func(n int) float64 { return origin + width*float64(n)/float64(len(shards)-1) }
		text(origin, top-12, `font-weight="bold"`, p.title)
		for power := low; power <= high; power++ {
			seconds := math.Pow(10, power)
			fmt.Fprintf(&svg, "<path d=\"M%.0f %.0fh%.0f\" stroke=\"#ddd\"/>\n", origin, y(seconds), width)
			if i == 0 {
				text(origin-8, y(seconds)+4, `text-anchor="end"`, fmt.Sprintf("%g s", seconds))
			}
		}
		for n, count := range shards {
			text(x(n), top+height+18, `text-anchor="middle"`, fmt.Sprint(count))
		}
		text(origin+width/2, top+height+38, `text-anchor="middle" fill="#555"`, "shards")
		for _, series := range []struct {
			name, colour string
			values       []float64
		}{{"stock", "#c2410c", p.stock}, {"kubeshard", "#1d4ed8", p.ours}} {
			var points []string
			for n, seconds := range series.values {
				points = append(points, fmt.Sprintf("%.1f,%.1f", x(n), y(seconds)))
				fmt.Fprintf(&svg, "<circle cx=\"%.1f\" cy=\"%.1f\" r=\"3\" fill=\"%s\"/>\n", x(n), y(seconds), series.colour)
			}
			fmt.Fprintf(&svg, "<polyline points=\"%s\" fill=\"none\" stroke=\"%s\" stroke-width=\"2\"/>\n",
				strings.Join(points, " "), series.colour)
			last := series.values[len(shards)-1]
			text(origin+width, y(last)-10, `text-anchor="end" fill="`+series.colour+`"`,
				fmt.Sprintf("%s %.1f s", series.name, last))
		}
	}
	return svg.String() + "</svg>\n"
}
