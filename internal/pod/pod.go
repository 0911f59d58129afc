// Package pod reads what a process can know of the pod that it runs in.
package pod

import (
	"os"
	"strings"
)

// Namespace fails outside a pod.
func Namespace() (string, error) {
	data, err := os.ReadFile("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
	return strings.TrimSpace(string(data)), err
}
