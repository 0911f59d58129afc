// Package cgroup gives processes a real memory limit. It needs Linux, and the right to make cgroups.
package cgroup

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
)

// Group is a cgroup with a memory limit and no swap.
type Group struct{ dir string }

var memoryController = regexp.MustCompile(`(?m)^\d+:memory:(.*)$`)

// New makes a Group. With cgroup v1 it lies within this process's own.
func New(limit int64) (Group, error) {
	own, err := os.ReadFile("/proc/self/cgroup")
	parent, limitFile, swapFile := "/sys/fs/cgroup", "memory.max", "memory.swap.max"
	if v1 := memoryController.FindSubmatch(own); v1 != nil {
		parent, limitFile, swapFile = "/sys/fs/cgroup/memory"+string(v1[1]), "memory.limit_in_bytes", "memory.swappiness"
	}
	var g Group
	if err == nil {
		g.dir, err = os.MkdirTemp(parent, "kubeshard-")
	}
	if err != nil {
		return g, fmt.Errorf("making a cgroup, which usually needs root: %w", err)
	}
	return g, errors.Join(g.write(limitFile, limit), g.write(swapFile, 0))
}

func (g Group) write(file string, value int64) error {
	return os.WriteFile(filepath.Join(g.dir, file), []byte(strconv.FormatInt(value, 10)), 0o600)
}

// Wrapper returns a command that runs the rest of its arguments in the Group.
func (g Group) Wrapper() []string {
	return []string{"/bin/sh", "-c", `echo $$ > "$0" && exec "$@"`, filepath.Join(g.dir, "cgroup.procs")}
}

// Remove fails while a process is in the Group.
func (g Group) Remove() error { return os.Remove(g.dir) }
