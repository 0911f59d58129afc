package demo

import (
	"fmt"
	"io"
	"os"
	"strings"
	"sync"
	"time"

	"golang.org/x/term"
)

// progress draws a bar that moves on a terminal, and prints only the finished bar elsewhere.
type progress struct {
	out   io.Writer
	label string
	total int
	start time.Time
	live  bool

	mu   sync.Mutex
	done int
}

func newProgress(out io.Writer, label string, total int) *progress {
	file, ok := out.(*os.File)
	return &progress{out: out, label: label, total: total, start: time.Now(), live: ok && term.IsTerminal(int(file.Fd()))}
}

func (p *progress) step() {
	const width = 30
	p.mu.Lock()
	defer p.mu.Unlock()
	p.done++
	end := "\n"
	if p.done < p.total {
		if !p.live || p.done%max(1, p.total/100) != 0 {
			return
		}
		end = "\r"
	}
	filled := width * p.done / p.total
	fmt.Fprintf(p.out, "%-16s [%s%s] %d/%d  %.1fs%s", p.label, strings.Repeat("#", filled),
		strings.Repeat("-", width-filled), p.done, p.total, time.Since(p.start).Seconds(), end)
}
