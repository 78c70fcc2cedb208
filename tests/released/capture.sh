#!/bin/bash
# Wrote the samples in this folder. It ran in a checkout of the released commit, f7a64b1:
#   tools/vm --cpus 4,sockets=2 --numa --memory 1536 --disk 500 --share OUT -- bash capture.sh
set -eu
out=/run/shared cgroups=/sys/fs/cgroup
cd $cgroups
run_in() { sh -c 'echo 0 >"$0/cgroup.procs"; exec "$@"' "$cgroups/$1" "${@:2}" >/dev/null 2>&1 & }
await() { until giveway explain --json 2>/dev/null | grep -q "\"action\": \"$1\""; do sleep 0.5; done; }

mkfs.ext4 -qF -m 0 -E nodiscard,lazy_journal_init=1 -O quota,project /dev/vda 400M
mount -o prjquota,noinit_itable /dev/vda /mnt
mkdir /mnt/scratch /run/www
chattr +P -p 4711 /mnt/scratch
sh "$OLDPWD/lab/src/rig/link.sh" 20
echo +cpu +cpuset >cgroup.subtree_control
mkdir -p db.service web jobs/{spin,scan,fill} peer
echo 0 >db.service/cpuset.cpus
echo 300 >jobs/cpu.weight
giveway label /db.service latency
giveway label /web latency
giveway label /jobs batch
giveway label /jobs/spin batch --priority -3

cat >$out/config.toml <<'END'
version = 1

[[rule]]
path = "/other/*"
class = "batch"
priority = 10

[[rule]]
command = "redis-server *"
user = "nobody"
class = "latency"

[[service]]
unit = "db"
runq_p99 = "50ms"
io_p99 = "20ms"

[[service]]
path = "/web"
signal = { url = "http://127.0.0.1:8000/lag", series = "lag", target = 1 }

[scheduler]
smt_exclusive = true

[metrics]
listen = "127.0.0.1:9723"

[controller]
dry_run = false
state_dir = "/var/lib/giveway"
counters = "software"
step = "2s"
calm = "5s"
grace = "20s"

[lending]
margin = "20%"
cpu_reserve = "10%"
memory_reserve = "200MiB"

[windows]
open = ["00:00-24:00"]
time_zone = "UTC"
lead = "1m"
when_closed = "evict"

[network]
ceiling = "80%"
floor = "10%"
link = [{ name = "uplink", rate = "20Mbit" }]
cap = [{ prefixes = ["10.9.0.0/16"], rate = "1Mbit" }]

[storage]
reserve = "80MiB"
inode_reserve = "10%"
scratch = ["/mnt/scratch"]
ignore = ["/dev/shm"]

[cache]
enabled = false
path = "/sys/fs/resctrl"

[numa]
migrate = true
avoid = "cpus"
END
echo lag 0 >/run/www/lag
busybox httpd -p 127.0.0.1:8000 -h /run/www
run_in jobs/spin choom -n 7 -- giveway-lab load spin 1
run_in web sleep 900
giveway run --config $out/config.toml --record /run/recording.jsonl &
agent=$!
until giveway status >/dev/null 2>&1; do sleep 1; done
for port in 7001 7002; do run_in peer nsenter --net=/run/netns/peer giveway-lab load answer $port; done
sleep 3
run_in db.service giveway-lab load read /dev/vda --threads 10 --rate 5 --seconds 900
run_in db.service giveway-lab load ask 10.1.0.2:7002 --rate 10 --seconds 900
run_in jobs/scan giveway-lab load flood 1 10.1.0.2:7001
sleep 5
run_in jobs/scan fio --name=scan --filename=/dev/vda --direct=1 --ioengine=libaio --iodepth=64 --rw=randread --time_based --runtime=1h
await limit_disk
run_in jobs/fill sh -c 'fallocate -l 290M /mnt/fill; exec sleep 900'
await request_eviction

giveway status --json >$out/status.json
giveway status --json --histograms /jobs/fill >$out/histograms.json
giveway explain --json >$out/explain.json
curl -sS --noproxy '*' http://127.0.0.1:9723/metrics | grep '^# TYPE' >$out/metrics.txt
/usr/bin/python3 -c 'import socket
s = socket.socket(socket.AF_UNIX); s.connect("/run/giveway/giveway.sock")
s.sendall(b"{\"version\":1,\"command\":\"report\"}\n"); print(s.makefile().read(), end="")' >$out/node-report.json
echo lag 2 >/run/www/lag
until grep -qv '^max' jobs/spin/cpu.max 2>/dev/null; do sleep 0.2; done
kill -STOP $agent
getfattr --absolute-names -R -d -m trusted.giveway -e text $cgroups /mnt >$out/attributes.txt
for file in {.,jobs}/cgroup.subtree_control db.service/memory.low jobs/{cpu.idle,memory.high,io.max,cpuset.cpus} \
    jobs/*/{cgroup.freeze,cpu.max}; do grep -H . "$file" || true; done >$out/cgroup-files.txt
kill -CONT $agent
await kill
giveway trace --config $out/config.toml --over 1ms --duration 2s --json >/run/waits
for kind in cpu disk; do grep "\"kind\":\"$kind\"" /run/waits | grep -m 1 '"behind":{'; done >$out/trace.jsonl
giveway doctor --config $out/config.toml --json >$out/doctor.json
await acquit
kill $agent
wait $agent
cp /run/recording.jsonl /var/lib/giveway/history.json $out
cp /var/lib/giveway/labels/db.service $out/unit-label.json
cd $out
giveway replay recording.jsonl --config config.toml --json >replay.jsonl
giveway report recording.jsonl --config config.toml --json >report.json
