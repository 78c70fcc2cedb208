# With these in place of flavor.yaml, Kueue admits a gang only when it has found a node for each pod.
apiVersion: kueue.x-k8s.io/v1beta2
kind: Topology
metadata: {name: hosts}
spec:
  levels: [{nodeLabel: kubernetes.io/hostname}]
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: ResourceFlavor
metadata: {name: giveway}
spec:
  topologyName: hosts
  nodeLabels: {kubernetes.io/os: linux}
