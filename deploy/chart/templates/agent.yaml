apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "giveway.metadata" (list . "agent") | nindent 2 }}
data:
  config.toml: {{ .Values.agent.config | quote }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "giveway.metadata" (list . "agent") | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "giveway.selector" (list . "agent") | nindent 6 }}
  # An agent that cannot start then stops the rollout.
  minReadySeconds: 10
  template:
    metadata:
      labels:
        {{- include "giveway.podLabels" (list . "agent") | nindent 8 }}
      annotations:
        checksum/config: {{ .Values.agent.config | sha256sum }}
    spec:
      {{- include "giveway.onEachNode" . | nindent 6 }}
      hostPID: true
      serviceAccountName: {{ .Release.Name }}-agent
      # Undoing a setting can take the kernel seconds, and the hook waits for the API server.
      terminationGracePeriodSeconds: 120
      containers:
        - name: agent
          {{- include "giveway.image" . | nindent 10 }}
          command: {{ concat (list "giveway" "run") .Values.agent.args | toJson }}
          env:
            - {name: GIVEWAY_NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: TZ, value: {{ .Values.agent.timeZone | quote }}}
          lifecycle:
            preStop:
              exec: {command: [giveway-cluster, hand-over, {{ .Release.Name }}-agent]}
          securityContext: {privileged: true, readOnlyRootFilesystem: true}
          resources: {{ toJson .Values.agent.resources }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: config, mountPath: /etc/giveway, readOnly: true}
            - {name: cgroups, mountPath: /sys/fs/cgroup}
            - {name: socket, mountPath: /run/giveway}
            - {name: state, mountPath: /var/lib/giveway}
            # For the kernel's build options.
            - {name: boot, mountPath: /boot, readOnly: true}
      volumes:
        - {name: config, configMap: {name: {{ .Release.Name }}-agent}}
        - {name: cgroups, hostPath: {path: /sys/fs/cgroup, type: Directory}}
        - {name: socket, hostPath: {path: /run/giveway, type: DirectoryOrCreate}}
        - {name: state, hostPath: {path: /var/lib/giveway, type: DirectoryOrCreate}}
        - {name: boot, hostPath: {path: /boot}}
