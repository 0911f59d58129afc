package process

import (
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

func attributes() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
}

// CPU returns the processor time that the process has used, in all its threads.
func (p *Process) CPU() (time.Duration, error) {
	var now unix.Timespec
	err := unix.ClockGettime(int32(^p.PID()<<3|2), &now) // the clock that clock_getcpuclockid names
	return time.Duration(now.Nano()), err
}
