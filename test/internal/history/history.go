// Package history records what replicas do, and checks it afterwards against each guarantee.
package history

import (
	"bytes"
	"cmp"
	"encoding/json"
	"os"
	"slices"
	"time"
)

// Kind says what an Event is.
type Kind string

// Replicas record the first group, and the test the second.
const (
	Started  Kind = "started"  // a reconcile, with its Token and the Generation that it read
	Ended    Kind = "ended"    // the same reconcile; Cancelled tells its context's state
	Creating Kind = "creating" // a Child that the cache did not show
	Created  Kind = "created"
	Missing  Kind = "missing" // a reconcile or a handler took the Object for deleted
	Released Kind = "released"
	Heap     Kind = "heap" // the live heap, in Bytes

	Wrote   Kind = "wrote" // a Generation of the Object
	Deleted Kind = "deleted"
	Killed  Kind = "killed"
	Paused  Kind = "paused"
	Resumed Kind = "resumed"
)

// Event is one line of the history. All processes are on one machine, so their times compare.
type Event struct {
	Kind       Kind
	Time       time.Time
	Replica    string `json:",omitempty"`
	Object     string `json:",omitempty"`
	Child      string `json:",omitempty"`
	Reconcile  int64  `json:",omitempty"` // numbers a replica's reconciles
	Token      uint64 `json:",omitempty"`
	Generation int64  `json:",omitempty"`
	Bytes      uint64 `json:",omitempty"`
	Cancelled  bool   `json:",omitempty"`
}

// Log is a file that many processes append to. Each event is one write, so SIGKILL loses none.
type Log struct{ file *os.File }

// Open creates the file or appends to it.
func Open(name string) (*Log, error) {
	file, err := os.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	return &Log{file}, err
}

// Record stamps the event with the time, unless it has one. It panics on failure, as a history with a hole
// proves nothing.
func (l *Log) Record(e Event) {
	e.Time = cmp.Or(e.Time, time.Now())
	if err := json.NewEncoder(l.file).Encode(e); err != nil {
		panic(err)
	}
}

// Close closes the file.
func (l *Log) Close() error { return l.file.Close() }

// Read returns the events so far, in order of time.
func (l *Log) Read() ([]Event, error) {
	data, err := os.ReadFile(l.file.Name())
	if err != nil {
		return nil, err
	}
	var events []Event
	for line := range bytes.Lines(data[:bytes.LastIndexByte(data, '\n')+1]) {
		var e Event
		if err := json.Unmarshal(line, &e); err != nil {
			return nil, err
		}
		events = append(events, e)
	}
	slices.SortStableFunc(events, func(a, b Event) int { return a.Time.Compare(b.Time) })
	return events, nil
}
