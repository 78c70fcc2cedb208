{{- if .Capabilities.APIVersions.Has "networking.gke.io/v1" }}
# Outside kube-system, GKE admits a pod of a system priority class only under a quota for that class.
apiVersion: v1
kind: ResourceQuota
metadata:
  {{- include "giveway.metadata" (list . "critical-pods") | nindent 2 }}
spec:
  hard: {pods: 1M}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [system-node-critical, system-cluster-critical]}
{{- end }}
{{- if .Capabilities.APIVersions.Has "security.openshift.io/v1" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "giveway.metadata" (list . "privileged") | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "system:openshift:scc:privileged"}
subjects:
  {{- range list "agent" "link" }}
  - {kind: ServiceAccount, name: {{ $.Release.Name }}-{{ . }}, namespace: {{ $.Release.Namespace | quote }}}
  {{- end }}
{{- end }}
