#!/bin/bash
# Wrote cluster-status.json, with the released giveway-cluster on the PATH. It ran in this folder.
set -eu
keys=$(mktemp -d)
new() { openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj "/CN=$1" -keyout "$keys/$1.key" -out "$keys/$1.crt" "${@:2}"; }
new ca
new web-1 -CA "$keys/ca.crt" -CAkey "$keys/ca.key" -addext subjectAltName=DNS:web-1,IP:127.0.0.1 -addext basicConstraints=CA:FALSE
own=(--cert "$keys/web-1.crt" --key "$keys/web-1.key")
giveway-cluster reporter --listen 127.0.0.1:9724 --config cluster.toml --client-ca "$keys/ca.crt" "${own[@]}" &
trap 'kill $!; rm -r "$keys"' EXIT
sleep 3
report=$(sed 's/^{"report"://; s/}$//' node-report.json) ticket=
for _ in 1 2; do
    ticket=$(curl -sS --noproxy '*' --cacert "$keys/ca.crt" "${own[@]}" https://127.0.0.1:9724/v1/report \
        --json "{\"version\":1,\"node\":\"web-1\",\"ticket\":\"$ticket\",\"report\":$report}" | grep -oP '"ticket":"\K[^"]*')
done
sleep 3
giveway-cluster status --json >cluster-status.json
