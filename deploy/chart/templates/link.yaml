{{- $hasYarn := or .Values.yarn.nodeManagerPod .Values.yarn.nodeManagerCgroup -}}
{{- if and .Values.yarn.nodeManagerPod .Values.yarn.nodeManagerCgroup }}
{{- fail "set yarn.nodeManagerPod or yarn.nodeManagerCgroup, not both" }}
{{- end -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "giveway.metadata" (list . "link") | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "giveway.selector" (list . "link") | nindent 6 }}
  minReadySeconds: 5
  template:
    metadata:
      labels:
        {{- include "giveway.podLabels" (list . "link") | nindent 8 }}
    spec:
      {{- include "giveway.onEachNode" . | nindent 6 }}
      dnsPolicy: ClusterFirstWithHostNet
      {{- if $hasYarn }}
      hostPID: true
      {{- end }}
      serviceAccountName: {{ .Release.Name }}-link
      containers:
        - name: link
          {{- include "giveway.image" . | nindent 10 }}
          command:
            - giveway-cluster
            - link
            - --kubernetes
            - --config=/etc/giveway/cluster.toml
            - --cgroup-root=/host/cgroup
            - --nri-socket=/host/nri/nri.sock
            {{- with .Values.yarn.nodeManagerPod }}
            - {{ print "--yarn-pod=" . | quote }}
            {{- end }}
            {{- with .Values.yarn.nodeManagerCgroup }}
            - {{ print "--yarn-cgroup=" . | quote }}
            {{- end }}
            {{- with .Values.yarn.dataNodeCgroup }}
            - {{ print "--hdfs-cgroup=" . | quote }}
            {{- end }}
            {{- if $hasYarn }}
            - {{ print "--yarn-hierarchy=" .Values.yarn.hierarchy | quote }}
            {{- end }}
          env:
            - {name: GIVEWAY_NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            {{- include "giveway.accessVariables" . | nindent 12 }}
          securityContext:
            readOnlyRootFilesystem: true
            {{- if $hasYarn }}
            # Only a privileged container is in the host's cgroup namespace, as moving a process needs.
            privileged: true
            {{- else }}
            # Labels are trusted attributes, which take SYS_ADMIN.
            capabilities: {drop: [ALL], add: [SYS_ADMIN]}
            {{- end }}
            seLinuxOptions: {type: spc_t}
          resources: {{ toJson .Values.link.resources }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: access, mountPath: /run/access, readOnly: true}
            - {name: config, mountPath: /etc/giveway, readOnly: true}
            - {name: socket, mountPath: /run/giveway, readOnly: true}
            - {name: nri, mountPath: /host/nri, readOnly: true}
            - {name: cgroups, mountPath: /host/cgroup}
      volumes:
        {{- include "giveway.accessVolume" . | nindent 8 }}
        - {name: config, configMap: {name: {{ .Release.Name }}-cluster}}
        - {name: socket, hostPath: {path: /run/giveway, type: DirectoryOrCreate}}
        - {name: nri, hostPath: {path: {{ .Values.link.nriDirectory | quote }}, type: DirectoryOrCreate}}
        - {name: cgroups, hostPath: {path: /sys/fs/cgroup, type: Directory}}
