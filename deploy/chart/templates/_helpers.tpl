{{/* Each takes a list of the chart's context and a component's name. */}}

{{- define "giveway.selector" -}}
app.kubernetes.io/name: giveway
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "giveway.metadata" -}}
name: {{ (first .).Release.Name }}-{{ last . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "giveway.selector" . | nindent 2 }}
{{- end }}

{{/* The class keeps any rule by QoS off giveway's own pods. */}}
{{- define "giveway.podLabels" -}}
{{ include "giveway.selector" . }}
giveway/class: normal
{{- end }}

{{/* These take the chart's context alone. */}}

{{- define "giveway.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion | toString) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{- define "giveway.host" -}}
{{ .Release.Name }}-reporter.{{ .Release.Namespace }}.svc
{{- end }}

{{- define "giveway.onEachNode" -}}
hostNetwork: true
enableServiceLinks: false
imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
nodeSelector: {{ toJson .Values.nodes.nodeSelector }}
tolerations: {{ toJson .Values.nodes.tolerations }}
priorityClassName: {{ .Values.nodes.priorityClassName | quote }}
{{- end }}

{{/* How a client finds the leader, and proves who it is. The volume holds the two files. */}}
{{- define "giveway.accessVariables" -}}
- {name: GIVEWAY_REPORTER, value: "https://{{ include "giveway.host" . }}:9724"}
- {name: GIVEWAY_CA, value: /run/access/ca.crt}
- {name: GIVEWAY_TOKEN_FILE, value: /run/access/token}
{{- end }}

{{- define "giveway.accessVolume" -}}
- name: access
  projected:
    sources:
      - configMap: {name: {{ .Release.Name }}-ca}
      # With YARN, a link must go on reporting while the API server cannot renew its token.
      - serviceAccountToken: {audience: giveway, expirationSeconds: {{ if .Values.yarn.reporterArgs }}43200{{ else }}600{{ end }}, path: token}
{{- end }}

{{/* Empty if the webhook is off. A trial must change no pod. */}}
{{- define "giveway.hasWebhook" -}}
{{- if and (dig "enabled" true (.Values.webhook | default dict)) (not (has "--observe" .Values.agent.args)) (not (has "--dry-run" .Values.agent.args)) }}true{{ end }}
{{- end }}

{{/* The pods that need no privilege. OpenShift gives each namespace its own user ids. */}}
{{- define "giveway.unprivileged" -}}
serviceAccountName: {{ .Release.Name }}-reporter
enableServiceLinks: false
imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
nodeSelector: {{ toJson .Values.reporter.nodeSelector }}
tolerations: {{ toJson .Values.reporter.tolerations }}
priorityClassName: {{ .Values.reporter.priorityClassName | quote }}
securityContext:
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}
  {{- if not (.Capabilities.APIVersions.Has "security.openshift.io/v1") }}
  runAsUser: 65532
  runAsGroup: 65532
  {{- end }}
{{- end }}
