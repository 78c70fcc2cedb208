# docs/reference/kubernetes.md explains the chart, and docs/reference/cluster.md the settings under `config`.

image:
  # No image is published. deploy/build-image makes one.
  repository: giveway
  # By default, the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# The cluster's config. An upgrade that changes only this restarts nothing.
config:
  # Stops all batch admission, and evicts every batch pod.
  drain: false
  # fleet:
  #   evictions_per_minute: 60
  # kubernetes:
  #   latency_namespaces: ["prod-*"]
  # pool:
  #   - name: web
  #     labels: example.org/pool=web
  #     cpu_watermark: 70%

# Where the agent and the link run.
nodes:
  nodeSelector:
    kubernetes.io/os: linux
  tolerations:
    - operator: Exists
  priorityClassName: system-node-critical

agent:
  # Each node's own config file, as text (docs/reference/config.md). A change restarts the agents.
  config: ""
  # For time windows that name no zone. A container does not see its host's.
  timeZone: UTC
  # Such as [--observe] or [--dry-run].
  args: []
  # No limits: it is needed most when the node is busiest.
  resources:
    requests: {cpu: 50m, memory: 128Mi}

link:
  # The folder on the host that holds the runtime's nri.sock.
  nriDirectory: /var/run/nri
  resources:
    requests: {cpu: 50m, memory: 32Mi}

reporter:
  replicas: 2
  nodeSelector:
    kubernetes.io/os: linux
  tolerations: []
  priorityClassName: system-cluster-critical
  resources:
    # About 30 KiB for each node, and 1.3 KiB for each batch pod.
    requests: {cpu: 200m, memory: 128Mi}
    limits: {memory: 1Gi}

# It converts the pods of the profile `batch`, and keeps batch pods within their quotas. It is always off
# while agent.args has --observe or --dry-run. docs/reference/webhook.md explains it.
webhook:
  enabled: true
  # With a StorageClass, batch pods' emptyDir volumes move to it. Each gets this size, or its own sizeLimit.
  scratch:
    storageClass: ""
    size: 10Gi

# Kueue itself needs no value. docs/reference/kueue.md explains how it is driven.
kueue:
  # On a MultiKueue manager: a Secret with a kubeconfig for each worker cluster.
  workersSecret: ""

# docs/reference/yarn.md explains these.
yarn:
  # The reporter's flags, such as [--yarn-site=/etc/hadoop/conf/yarn-site.xml].
  reporterArgs: []
  # A ConfigMap for /etc/hadoop/conf. A krb5.conf in it is used for Kerberos.
  configMap: ""
  # A Secret for /run/yarn, with a keytab or an authority.
  secret: ""
  # Where each node's NodeManager is: a pod, as in hadoop/nodemanager-*, or a cgroup of the host.
  # Either makes the link privileged, and shows it the host's processes.
  nodeManagerPod: ""
  nodeManagerCgroup: ""
  hierarchy: /hadoop-yarn
  # The cgroup of a DataNode that serves only batch. Its IO then gives way too.
  dataNodeCgroup: ""

# By default the chart makes a certificate for ten years, and keeps it across upgrades. That does not
# work with `helm template`, so give your own there: a kubernetes.io/tls Secret for the name
# RELEASE-reporter.NAMESPACE.svc, and its authority in PEM.
tls:
  secret: ""
  ca: ""
