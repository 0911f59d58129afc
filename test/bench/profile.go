package main

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"
)

// profile repeats work while the server records a CPU profile, if -profile asks for that.
func (s *server) profile(ctx context.Context, name string, work func() error) error {
	if !s.lab.profiles {
		return nil
	}
	var profile []byte
	done := make(chan error, 1)
	go func() {
		var err error
		profile, err = s.Get(ctx, "/debug/pprof/profile?seconds=5")
		done <- err
	}()
	for len(done) == 0 {
		if err := work(); err != nil {
			return err
		}
	}
	dir := filepath.Join(s.lab.root, "_output", "bench")
	file := filepath.Join(dir, strings.ReplaceAll(name, " ", "-")+".pprof")
	return errors.Join(<-done, os.MkdirAll(dir, 0o755), os.WriteFile(file, profile, 0o644))
}
