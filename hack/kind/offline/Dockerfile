# A kind node image that needs no registry: one node, a bridge, no DNS and no storage.
FROM scratch
ADD debian.tar /
COPY root/ /
# The node is privileged, so the masked units would act on the host's kernel and terminals.
RUN systemctl enable containerd.service kubelet.service api-address.service && \
    systemctl mask getty.target console-getty.service systemd-binfmt.service systemd-modules-load.service systemd-pstore.service systemd-sysctl.service && \
    systemctl set-default multi-user.target
ENV container=docker
STOPSIGNAL SIGRTMIN+3
ENTRYPOINT ["/usr/local/sbin/boot"]
