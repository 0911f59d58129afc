# kind asks for a /kubelet cgroup, which only its own images prepare.
cgroupRoot: /
