#!/usr/bin/env bash
# Builds the disk of the machine that the `guest` tier boots: what a user's node image has, and nothing of ours.
# Usage: guest-disk.sh FOLDER. It needs root and Debian's package mirror, and takes the kubelet and kubeadm from PATH.
set -euo pipefail
folder=$1
programs=("$(command -v kubelet)" "$(command -v kubeadm)")
stamp=$(cat "$0" "${programs[@]}" | sha256sum)
[[ $(cat "$folder/stamp" 2>/dev/null) != "$stamp" ]] || exit 0

echo "Building the guest's disk in $folder"
root=$folder/root
rm -rf "$root" "$folder/stamp" "$folder/disk.img"
mkdir -p "$folder"
packages=linux-image-cloud-amd64,systemd-sysv,udev,dbus,cloud-init,containerd,curl,ca-certificates,iproute2,iptables
mmdebstrap --quiet --variant=minbase --include="$packages,ifupdown,isc-dhcp-client,kmod" bookworm "$root"

put() { install -D --mode 644 /dev/stdin "$root$1"; }
install "${programs[@]}" "$root/usr/bin/"
put /etc/fstab <<<'/dev/vda / ext4 defaults 0 1'
put /etc/resolv.conf </dev/null
put /etc/machine-id </dev/null
put /etc/sysctl.d/kubernetes.conf <<<'net.ipv4.ip_forward = 1'
# Use only NoCloud. With any other source, cloud-init would look for a metadata service.
put /etc/cloud/cloud.cfg.d/datasource.cfg <<<'datasource_list: [NoCloud]'
# These save minutes under emulation.
put /etc/cloud/cloud.cfg.d/modules.cfg <<'END'
cloud_init_modules: [bootcmd, write-files, set_hostname]
cloud_config_modules: [runcmd]
cloud_final_modules: [scripts-user]
END
put /etc/systemd/system.conf.d/stop.conf <<<$'[Manager]\nDefaultTimeoutStopSec=10s'
put /etc/cni/net.d/lo.conflist <<<'{"cniVersion": "0.4.0", "name": "lo", "plugins": [{"type": "loopback"}]}'
# containerd 1.x, which cannot tell the kubelet that it uses the systemd cgroup driver.
put /etc/containerd/config.toml <<'END'
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "test.invalid/hello:1"
disable_apparmor = true
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options = { SystemdCgroup = true }
END

# The kubelet's unit and kubeadm's drop-in, with the same effect as those of the Kubernetes packages.
put /usr/lib/systemd/system/kubelet.service <<'END'
[Unit]
StartLimitIntervalSec=0
[Service]
ExecStart=/usr/bin/kubelet
Restart=always
RestartSec=10
[Install]
WantedBy=multi-user.target
END
put /usr/lib/systemd/system/kubelet.service.d/10-kubeadm.conf <<'END'
[Service]
EnvironmentFile=-/var/lib/kubelet/kubeadm-flags.env
EnvironmentFile=-/etc/default/kubelet
ExecStart=
ExecStart=/usr/bin/kubelet --config=/var/lib/kubelet/config.yaml --kubeconfig=/etc/kubernetes/kubelet.conf \
  --bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf $KUBELET_KUBEADM_ARGS $KUBELET_EXTRA_ARGS
END

# The tests' way in: a root shell on the second serial port.
put /etc/systemd/system/test-shell.service <<'END'
[Unit]
DefaultDependencies=no
[Service]
# The port is opened once, since closing it would drop what the test has sent.
ExecStart=/bin/sh -c 'exec <>/dev/ttyS1 >&0 2>&0; stty raw -echo; echo shell-is-ready; PS1= exec sh'
Restart=always
[Install]
WantedBy=multi-user.target
END
systemctl --quiet --root "$root" enable test-shell.service

cp "$root"/boot/vmlinuz-* "$folder/kernel"
cp "$root"/boot/initrd.img-* "$folder/initrd"
mkfs.ext4 -q -d "$root" "$folder/disk.img" 4G
rm -rf "$root"
echo "$stamp" >"$folder/stamp"
