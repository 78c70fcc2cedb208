#!/usr/bin/env bash
# node.sh TOOLS DRIVER PLANE RELEASE: makes the guest a node of Kubernetes 1.RELEASE. PLANE is the control plane's folder.
set -euo pipefail
tools=$1 driver=$2 plane=$3 release=$4

modprobe -a veth bridge br_netfilter nf_conntrack
echo 1 >/proc/sys/net/ipv4/ip_forward
cd /node
mkdir cni manifests log
cp "$plane"/{ca.crt,kubelet.conf,proxy.conf} .

cat >lab.conflist <<END
{"cniVersion": "1.0.0", "name": "lab", "plugins": [{"type": "bridge", "isDefaultGateway": true, "hairpinMode": true,
  "ipam": {"type": "host-local", "subnet": "10.244.0.0/24"}}]}
END
cat >containerd.toml <<END
version = 2
root = "/node/containerd"
disabled_plugins = ["io.containerd.snapshotter.v1.aufs", "io.containerd.snapshotter.v1.btrfs", "io.containerd.snapshotter.v1.zfs"]
# With its usual few seconds, a restart under emulation gives up on running pods, and kills them.
timeouts = { "io.containerd.timeout.shim.load" = "2m", "io.containerd.timeout.task.state" = "2m" }
[plugins."io.containerd.nri.v1.nri"]
disable = false
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "lab/busybox:1"
disable_apparmor = true
cni = { bin_dir = "$tools/cni", conf_dir = "/node/cni" }
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options = { SystemdCgroup = $([ "$driver" = systemd ] && echo true || echo false) }
END
# Rare housekeeping leaves the emulated CPUs something to lend.
cat >kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
cgroupDriver: $driver
cgroupRoot: $([ "$driver" = systemd ] && echo / || echo /kubelet)
staticPodPath: /node/manifests
podLogsDir: /node/log
clusterDNS: [10.77.0.1]
clusterDomain: cluster.local
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
imageGCHighThresholdPercent: 100
localStorageCapacityIsolation: false
makeIPTablesUtilChains: false
evictionHard: {memory.available: 10Mi}
END
# Older kubelets wait longer before they restart a container.
if [ "$release" -ge 32 ]; then
    printf '%s\n' 'crashLoopBackOff: {maxContainerRestartPeriod: 2s}' \
        'featureGates: {KubeletCrashLoopBackOffMax: true}' >>kubelet.yaml
fi

cat >/run/lab/bin/restart <<'END'
#!/bin/sh
cd /node
if [ -e "$1.pid" ]; then kill -9 "$(cat "$1.pid")" && sleep 1; fi
case $1 in
containerd) flags="--config containerd.toml" ;;
kubelet) flags="--config kubelet.yaml --kubeconfig kubelet.conf --root-dir /node/kubelet --node-ip 10.77.0.2 --housekeeping-interval 60s" ;;
kube-proxy) flags="--kubeconfig proxy.conf --conntrack-max-per-core 0 --iptables-sync-period 10m" ;;
esac
# It would exit, and nothing here would start it again.
while [ "$1" = kubelet ] && ! ctr version >/dev/null 2>&1; do sleep 1; done
# Emulated CPUs waste much time waiting for each other, and the rest must be left to lend.
GOGC=400 taskset -c 0,1 "$1" $flags >>"$1.log" 2>&1 </dev/null &
echo $! >"$1.pid"
END
chmod +x /run/lab/bin/restart

if [ "$driver" != systemd ]; then
    # A nested root, as in kind.
    echo +cpu +cpuset +memory +io +pids +hugetlb >/sys/fs/cgroup/cgroup.subtree_control
    mkdir /sys/fs/cgroup/kubelet
fi
restart containerd
restart kube-proxy
restart kubelet
for image in busybox example giveway; do taskset -c 0,1 ctr -n k8s.io images import "$plane/$image.tar" >/dev/null; done
# The node is not Ready without this, so no pod asks for an image before it is there.
cp lab.conflist cni
