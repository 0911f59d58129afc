package controlplane

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
)

// A data directory holds:
//
//	format      the line below; also the lock
//	pki/        two authorities and the service account key, which last, and certificates reissued at each start
//	etcd/       etcd's data
//	kubeconfig  an administrator's credentials
//	*.log       the output of the last run
const dataFormat = "kubeshard-up 1"

// lockDataDir creates or opens a data directory. Closing the file releases it, as does the process's end.
func lockDataDir(dir string) (*os.File, error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, fmt.Errorf("cannot create the data directory: %w", err)
	}
	name := filepath.Join(dir, "format")
	if _, err := os.Stat(name); errors.Is(err, fs.ErrNotExist) {
		if entries, err := os.ReadDir(dir); err != nil || len(entries) > 0 {
			return nil, errors.Join(fmt.Errorf(
				"%s is not empty and is not a kubeshard-up data directory; choose another with --data-dir", dir), err)
		}
	}
	file, err := os.OpenFile(name, os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	if err := claim(file, dir); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return file, nil
}

func claim(file *os.File, dir string) error {
	switch err := syscall.Flock(int(file.Fd()), syscall.LOCK_EX|syscall.LOCK_NB); {
	case errors.Is(err, syscall.EWOULDBLOCK):
		return fmt.Errorf("%s is in use by another kubeshard-up; stop that one, or choose another directory with --data-dir",
			dir)
	case err != nil:
		return fmt.Errorf("cannot lock %s: %w", dir, err)
	}
	data, err := os.ReadFile(file.Name())
	switch format := strings.TrimSpace(string(data)); {
	case err != nil:
		return err
	case format == "":
		_, err = file.WriteString(dataFormat + "\n")
		return err
	case format != dataFormat:
		return fmt.Errorf("%s has the format %.40q, and this program reads %q; use the kubeshard-up that wrote it",
			dir, format, dataFormat)
	default:
		return nil
	}
}

// writePrivate replaces a file in one step, so that a crash cannot leave half of it.
func writePrivate(name string, data []byte) error {
	if err := os.WriteFile(name+".tmp", data, 0o600); err != nil {
		return err
	}
	return os.Rename(name+".tmp", name)
}
