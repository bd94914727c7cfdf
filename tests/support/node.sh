#!/usr/bin/env bash
# A machine for a real kubelet, kept from the host by namespaces and child cgroups. It ends when stdin closes.
# Usage: node.sh FOLDER. Making FOLDER/start-kubelet, with the kubelet's flags in it, starts the kubelet.
set -euo pipefail
folder=$1

# Prints each cgroup hierarchy's mount point, type and options.
hierarchies() { awk '$3 ~ /^cgroup2?$/ { print $2, $3, $4 }' /proc/self/mounts; }

if [[ ${2:-} != inside ]]; then
    children=()
    while read -r point type options; do
        own=$(awk -F: -v type="$type" -v options=",$options," \
            'type == "cgroup2" ? $1 == 0 : $2 != "" && index(options, "," $2 ",") { print $3 }' /proc/self/cgroup)
        # In a container, the mount's root is often our own cgroup already.
        [[ -d $point$own ]] || own=
        child=$point$own/test-node-$$
        mkdir "$child"
        children+=("$child")
        for file in cpuset.cpus cpuset.mems; do
            if [[ $type = cgroup && -f $child/$file ]]; then cat "$child/../$file" >"$child/$file"; fi
        done
    done < <(hierarchies)
    (
        for child in "${children[@]}"; do echo $BASHPID >"$child/cgroup.procs"; done
        exec unshare --mount --pid --uts --ipc --cgroup --net --fork --kill-child --mount-proc "$0" "$folder" inside
    ) </dev/null &
    echo $! >"$folder/pid"
    read -r _ || true
    kill -9 $! || true
    for _ in $(seq 50); do
        find "${children[@]}" -depth -type d -exec rmdir {} + 2>/dev/null || true
        [[ -n $(ls -d "${children[@]}" 2>/dev/null) ]] || break
        sleep 0.1
    done
    exit
fi

mounts=$(hierarchies)
umount --recursive --lazy /sys/fs/cgroup
mount -t tmpfs tmpfs /sys/fs/cgroup
while read -r point type options; do
    mkdir -p "$point"
    mount -t "$type" -o "$(sed -E 's/,(release_agent=[^,]*|nsdelegate|memory_recursiveprot)//g' <<<"$options")" cgroup "$point"
done <<<"$mounts"
if [[ -f /sys/fs/cgroup/cgroup.controllers ]]; then
    # In cgroup v2, a group that has processes cannot hand controllers down.
    mkdir /sys/fs/cgroup/init
    echo 1 >/sys/fs/cgroup/init/cgroup.procs
fi

cp -a /etc "$folder/etc"
rm -rf "$folder"/etc/{kubernetes,cni,containerd,resolv.conf}
touch "$folder/etc/resolv.conf"
mkdir -p "$folder"/{var/lib,var/log,opt,sysctl} "$folder/etc/cni/net.d"
for path in /etc /var/lib /var/log; do mount --bind "$folder$path" "$path"; done
mount -t tmpfs tmpfs /run

# Use a host name that differs from EC2's, as a VPC's DHCP options can give.
hostname ip-10-0-0-5.corp.example
ip link set lo up

# The kubelet writes these host-wide settings unless they already have these values.
mount --bind /proc/sys /proc/sys
mount -o remount,bind,ro /proc/sys
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    file=$folder/sysctl/${setting//\//.}
    echo "${setting#*=}" >"$file"
    mount --bind "$file" "/proc/sys/${setting%=*}"
done

echo '{"cniVersion": "0.4.0", "name": "lo", "plugins": [{"type": "loopback"}]}' >/etc/cni/net.d/lo.conflist
cat >/etc/containerd.toml <<EOF
version = 2
[plugins."io.containerd.grpc.v1.cri"]
restrict_oom_score_adj = true
disable_apparmor = true
sandbox_image = "test.invalid/hello:1"
[plugins."io.containerd.grpc.v1.cri".containerd]
snapshotter = "native"
[plugins."io.containerd.internal.v1.opt"]
path = "$folder/opt"
EOF
cat >/etc/kubelet.yaml <<EOF
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
cgroupDriver: cgroupfs
failSwapOn: false
makeIPTablesUtilChains: false
oomScoreAdj: 0
imageGCHighThresholdPercent: 100
evictionHard: {memory.available: 1Mi}
nodeStatusUpdateFrequency: 2s
nodeLeaseDurationSeconds: 4
syncFrequency: 2s
rotateCertificates: true
EOF
containerd --config /etc/containerd.toml >/var/log/containerd.log 2>&1 &
until [[ -S /run/containerd/containerd.sock ]]; do sleep 0.05; done
touch "$folder/booted"

# Act as the kubelet's unit: run any FOLDER/before-kubelet, read node.env, start the kubelet, and repeat if it exits.
set +e
while sleep 0.1; do
    [[ -s $folder/start-kubelet ]] || continue
    [[ ! -f $folder/before-kubelet ]] || sh "$folder/before-kubelet" || continue
    # shellcheck disable=SC1091
    . /var/lib/node-authorizer/node.env
    # shellcheck disable=SC2046
    kubelet --config /etc/kubelet.yaml --hostname-override "$NODE_NAME" --provider-id "$PROVIDER_ID" \
        $(cat "$folder/start-kubelet") >>/var/log/kubelet.log 2>&1 &
    echo $! >"$folder/kubelet-pid"
    wait $!
    rm "$folder/kubelet-pid"
done
