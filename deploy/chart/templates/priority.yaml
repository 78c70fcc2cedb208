# The cluster autoscaler adds no node for a pod whose priority is under -10.
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata: {name: {{ .Release.Name }}-batch}
value: -100
preemptionPolicy: Never
description: Batch pods, which any service may preempt, and for which no node is added
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata: {name: {{ .Release.Name }}-batch-scale-up}
value: -10
preemptionPolicy: Never
description: Batch pods, which any service may preempt, and for which the cluster autoscaler may add nodes
