#!/bin/sh
# Makes systemd the guest's first process, with a journal, a bus and none of the machine's own services.
set -eu
rm -rf /usr/sbin/policy-rc.d /var/lib/man-db/auto-update /etc/dpkg/dpkg.cfg.d/* /.dockerenv \
    /etc/systemd/system/*.wants /lib/systemd/system/*.target.wants
: >/etc/fstab
echo 0123456789abcdef0123456789abcdef >/etc/machine-id
mkdir -p /run/systemd/system /run/operator/bin
cd /run/systemd/system
printf '[Unit]\nDefaultDependencies=no\nWants=systemd-journald.service\n' >lab.target
# The manual's service, and its sudo.
printf '[Service]\nExecStart=/run/lab/bin/giveway-lab load service --rate 100 --seconds 9999\n' >nginx.service
printf '#!/bin/sh\nexec "$@"\n' | install /dev/stdin /run/operator/bin/sudo
printf 'all:\n\ttimeout 5 /run/lab/bin/giveway-lab load spin 4 || true\n' >/run/operator/Makefile
cp "$GIVEWAY_INSTALLS"/*.deb /run/operator
if [ -e "$GIVEWAY_INSTALLS/criu" ]; then
    cp -rL "$GIVEWAY_INSTALLS/criu" /opt/criu
    cp /opt/criu/criu /usr/local/sbin
fi
kill -USR1 1
until [ -S /run/systemd/private ]; do sleep 0.2; done
systemctl start dbus nginx
