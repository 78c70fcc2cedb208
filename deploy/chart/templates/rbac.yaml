{{- $name := .Release.Name }}
{{- range list "agent" "link" "reporter" }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "giveway.metadata" (list $ .) | nindent 2 }}
---
{{- end }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: {{ $name }}-agent}
rules:
  # To tell whether its DaemonSet still selects its node.
  - {apiGroups: [""], resources: [nodes], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: {{ $name }}-link}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: {{ $name }}-reporter}
rules:
  - {apiGroups: [""], resources: [nodes, pods], verbs: [list, watch]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  - {apiGroups: [""], resources: [pods/eviction, events], verbs: [create]}
  # To set quotas and to requeue gangs, if the cluster has Kueue.
  - {apiGroups: [kueue.x-k8s.io], resources: [clusterqueues, workloads], verbs: [list, watch, patch]}
  # To check links' tokens.
  - {nonResourceURLs: [/.well-known/openid-configuration, /openid/v1/jwks], verbs: [get]}
  # To check those who ask for the status or the metrics.
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
  - {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
  # For `giveway-cluster status` in its own pod.
  - {nonResourceURLs: [/v1/status], verbs: [get]}
  {{- if include "giveway.hasWebhook" . }}
  - {apiGroups: [""], resources: [resourcequotas, limitranges], verbs: [list, watch]}
  # To lift the quota's scheduling gate.
  - {apiGroups: [""], resources: [pods], verbs: [patch]}
  # To publish its certificates.
  - {apiGroups: [admissionregistration.k8s.io], resources: [mutatingwebhookconfigurations], resourceNames: [{{ $name }}-webhook], verbs: [get, patch]}
  {{- end }}
---
# For you to bind to whoever may see the fleet.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: {{ $name }}-viewer}
rules:
  - {nonResourceURLs: [/v1/status, /metrics], verbs: [get]}
  # For the reporter of a MultiKueue manager.
  - {apiGroups: [kueue.x-k8s.io], resources: [clusterqueues], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "giveway.metadata" (list . "reporter") | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [configmaps], resourceNames: [{{ $name }}-cluster], verbs: [get]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [{{ $name | quote }}], verbs: [get, update]}
  # RBAC cannot tie `create` to a name.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  # For `giveway-cluster uninstall`.
  - {apiGroups: [apps], resources: [deployments/scale], resourceNames: [{{ $name }}-reporter], verbs: [get, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "giveway.metadata" (list . "agent") | nindent 2 }}
rules:
  # To tell an upgrade from an uninstall.
  - {apiGroups: [apps], resources: [daemonsets], resourceNames: [{{ $name }}-agent], verbs: [get]}
{{- range list "agent" "reporter" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "giveway.metadata" (list $ .) | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-{{ . }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}-{{ . }}, namespace: {{ $.Release.Namespace | quote }}}
{{- end }}
{{- range list "agent" "link" "reporter" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: {{ $name }}-{{ . }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}-{{ . }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}-{{ . }}, namespace: {{ $.Release.Namespace | quote }}}
{{- end }}
