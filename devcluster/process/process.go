// Package process runs child processes that do not outlive this one.
package process

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"time"
)

// Process is a running or ended child.
type Process struct {
	cmd  *exec.Cmd
	log  string
	done chan struct{}
	err  error // set before done is closed
}

// Start runs a program with its output in the file log. The child has its own
// process group, so Ctrl-C reaches only the parent, which then stops it in order.
func Start(binary string, args []string, log string) (*Process, error) {
	output, err := os.OpenFile(log, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return nil, err
	}
	defer output.Close()
	//nolint:noctx // Stop and Kill end it.
	p := &Process{cmd: exec.Command(binary, args...), log: log, done: make(chan struct{})}
	p.cmd.Stdout, p.cmd.Stderr, p.cmd.SysProcAttr = output, output, attributes()
	started := make(chan error)
	go func() {
		// The parent-death signal follows the thread that forked, so that thread must last.
		runtime.LockOSThread()
		defer close(p.done)
		err := p.cmd.Start()
		started <- err
		if err == nil {
			p.err = p.cmd.Wait()
		}
	}()
	if err := <-started; err != nil {
		return nil, err
	}
	return p, nil
}

// PID returns the process ID.
func (p *Process) PID() int { return p.cmd.Process.Pid }

// Done is closed when the process has ended.
func (p *Process) Done() <-chan struct{} { return p.done }

// Signal does nothing to a process that has ended.
func (p *Process) Signal(signal syscall.Signal) { _ = p.cmd.Process.Signal(signal) }

// Stop asks the process to end, and kills it after 15 seconds.
func (p *Process) Stop() {
	p.Signal(syscall.SIGTERM)
	select {
	case <-p.done:
	case <-time.After(15 * time.Second):
		p.Kill()
	}
}

// Kill ends the process at once.
func (p *Process) Kill() {
	p.Signal(syscall.SIGKILL)
	<-p.done
}

// Err waits for the end and returns nil if the exit status was 0.
func (p *Process) Err() error {
	<-p.done
	return p.err
}

// Failure waits for the end and describes it, with the last lines of the log.
func (p *Process) Failure() error {
	<-p.done
	data, _ := os.ReadFile(p.log) // Without the log, the status is still worth having.
	lines := strings.Split(strings.TrimSpace(string(data)), "\n")
	return fmt.Errorf("%s ended (%s). Its log, %s, ends:\n  %s",
		filepath.Base(p.cmd.Path), p.cmd.ProcessState, p.log, strings.Join(lines[max(0, len(lines)-3):], "\n  "))
}
