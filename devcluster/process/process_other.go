//go:build !linux

package process

import (
	"errors"
	"syscall"
	"time"
)

func attributes() *syscall.SysProcAttr { return &syscall.SysProcAttr{Setpgid: true} }

// CPU works on Linux only.
func (p *Process) CPU() (time.Duration, error) {
	return 0, errors.New("measuring another process's CPU time needs Linux")
}
