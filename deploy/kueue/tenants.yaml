# Two tenants that share the lent capacity 3 to 1. giveway fills in each nominalQuota.
apiVersion: v1
kind: Namespace
metadata: {name: analytics}
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: ClusterQueue
metadata: {name: analytics}
spec:
  cohortName: lent
  fairSharing: {weight: 3}
  namespaceSelector:
    matchLabels: {kubernetes.io/metadata.name: analytics}
  preemption: {reclaimWithinCohort: Any, withinClusterQueue: LowerPriority}
  resourceGroups:
    - coveredResources: [kubernetes.io/batch-cpu, kubernetes.io/batch-memory]
      flavors:
        - name: giveway
          resources:
            - {name: kubernetes.io/batch-cpu, nominalQuota: 0}
            - {name: kubernetes.io/batch-memory, nominalQuota: 0}
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: LocalQueue
metadata: {name: lent, namespace: analytics}
spec: {clusterQueue: analytics}
---
apiVersion: v1
kind: Namespace
metadata: {name: hadoop}
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: ClusterQueue
metadata: {name: hadoop}
spec:
  cohortName: lent
  fairSharing: {weight: 1}
  namespaceSelector:
    matchLabels: {kubernetes.io/metadata.name: hadoop}
  preemption: {reclaimWithinCohort: Any, withinClusterQueue: LowerPriority}
  resourceGroups:
    - coveredResources: [kubernetes.io/batch-cpu, kubernetes.io/batch-memory]
      flavors:
        - name: giveway
          resources:
            - {name: kubernetes.io/batch-cpu, nominalQuota: 0}
            - {name: kubernetes.io/batch-memory, nominalQuota: 0}
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: LocalQueue
metadata: {name: lent, namespace: hadoop}
spec: {clusterQueue: hadoop}
