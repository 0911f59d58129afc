package bundles

import (
	"cmp"
	"fmt"
	"path/filepath"
	"slices"

	"k8s.io/client-go/tools/clientcmd"

	"github.com/kubeshard/kubeshard/internal/devcluster/controlplane"
	"github.com/kubeshard/kubeshard/internal/devcluster/process"
)

// Account is who a program's replicas are to the cluster.
type Account struct{ User, LeaseNamespace, Group string }

// Fleet runs replicas as processes, with no more rights than their RBAC gives.
type Fleet struct {
	// As is the example's account unless it is set.
	As     Account
	Binary string
	Args   []string
	// Dir receives each replica's kubeconfig and log.
	Dir    string
	Server *controlplane.Server

	Running []*Replica
	started int
}

// Replica is one process of a Fleet.
type Replica struct {
	*process.Process
	Identity string
}

// Account returns As, or its default.
func (f *Fleet) Account() Account { return cmp.Or(f.As, example) }

var example = Account{User, LeaseNamespace, Group}

// Add starts a replica that reaches the server at an address, or directly if that is empty.
func (f *Fleet) Add(address string) (*Replica, error) {
	f.started++
	return f.AddAs(fmt.Sprint("replica-", f.started), address, nil)
}

// AddAs is Add with an identity, and a command that is to run the replica.
func (f *Fleet) AddAs(identity, address string, wrapper []string) (*Replica, error) {
	r := &Replica{Identity: identity}
	config := f.Server.Kubeconfig()
	for _, user := range config.AuthInfos {
		user.Impersonate = f.Account().User
	}
	for _, cluster := range config.Clusters {
		if address != "" {
			cluster.Server = "https://" + address
		}
	}
	base := filepath.Join(f.Dir, r.Identity)
	err := clientcmd.WriteToFile(*config, base+".kubeconfig")
	if err != nil {
		return nil, err
	}
	command := slices.Concat(wrapper, []string{
		f.Binary, "--kubeconfig", base + ".kubeconfig", "--namespace", f.Account().LeaseNamespace, "--identity", r.Identity,
	}, f.Args)
	r.Process, err = process.Start(command[0], command[1:], base+".log")
	if err != nil {
		return nil, err
	}
	f.Running = append(f.Running, r)
	return r, nil
}

// Grow starts n replicas that reach the server directly.
func (f *Fleet) Grow(n int) (err error) {
	for ; n > 0 && err == nil; n-- {
		_, err = f.Add("")
	}
	return err
}

// Remove takes a replica off the list. The caller stops or kills it.
func (f *Fleet) Remove(r *Replica) *Replica {
	f.Running = slices.DeleteFunc(f.Running, func(other *Replica) bool { return other == r })
	return r
}

// Identities names the running replicas.
func (f *Fleet) Identities() (identities []string) {
	for _, r := range f.Running {
		identities = append(identities, r.Identity)
	}
	return identities
}

// Crashed fails if a replica on the list has ended.
func (f *Fleet) Crashed() error {
	for _, r := range f.Running {
		select {
		case <-r.Done():
			return r.Failure()
		default:
		}
	}
	return nil
}

// Kill ends all replicas at once.
func (f *Fleet) Kill() {
	for _, r := range f.Running {
		r.Kill()
	}
	f.Running = nil
}
