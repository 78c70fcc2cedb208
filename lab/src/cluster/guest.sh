#!/usr/bin/env bash
# guest.sh INIT: gives the guest its network, a disk at /node and maybe systemd, and takes scripts.
set -euo pipefail

modprobe -a virtio_net ext4
echo guest >/etc/hostname
hostname guest
ip address add 10.77.0.2/24 dev eth0
ip address add 10.78.0.2/24 dev eth1
ip link set eth0 up
ip link set eth1 up
ip route add default via 10.77.0.1
mount --make-rshared /

# Overlays cannot stack on the root, which is one itself.
mkfs.ext4 -q -O ^has_journal /dev/vda
mkdir -p /node
mount /dev/vda /node
rm -f /etc/resolv.conf
: >/etc/resolv.conf
[ -s /etc/machine-id ] || echo 0123456789abcdef0123456789abcdef >/etc/machine-id

if [ "$1" = systemd ]; then
    mkdir -p /run/systemd/system
    printf '[Unit]\nDefaultDependencies=no\n' >/run/systemd/system/lab.target
    kill -USR1 1
    until [ -S /run/systemd/private ]; do sleep 0.2; done
fi
exec giveway-lab serve-scripts
