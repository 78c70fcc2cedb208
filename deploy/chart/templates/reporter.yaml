{{- $workers := dig "workersSecret" "" (.Values.kueue | default dict) }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "giveway.metadata" (list . "cluster") | nindent 2 }}
data:
  cluster.toml: |
    {{- toToml .Values.config | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "giveway.metadata" (list . "reporter") | nindent 2 }}
spec:
  selector:
    {{- include "giveway.selector" (list . "reporter") | nindent 4 }}
  ports:
    - {name: https, port: 9724, targetPort: https}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "giveway.metadata" (list . "reporter") | nindent 2 }}
spec:
  replicas: {{ .Values.reporter.replicas }}
  selector:
    matchLabels:
      {{- include "giveway.selector" (list . "reporter") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "giveway.podLabels" (list . "reporter") | nindent 8 }}
    spec:
      {{- include "giveway.unprivileged" . | nindent 6 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "giveway.selector" (list . "reporter") | nindent 14 }}
      containers:
        - name: reporter
          {{- include "giveway.image" . | nindent 10 }}
          command:
            - giveway-cluster
            - reporter
            - --kubernetes
            - --config-map={{ .Release.Name }}-cluster
            - --lease={{ .Release.Name }}
            - --link-account={{ .Release.Name }}-link
            - --cert=/run/tls/tls.crt
            - --key=/run/tls/tls.key
            {{- if include "giveway.hasWebhook" . }}
            - --webhook={{ .Release.Name }}-webhook
            - --priority-class={{ .Release.Name }}-batch
            {{- with dig "scratch" "storageClass" "" (.Values.webhook | default dict) }}
            - {{ print "--scratch-class=" . | quote }}
            - {{ print "--scratch-size=" (dig "scratch" "size" "10Gi" $.Values.webhook) | quote }}
            {{- end }}
            {{- end }}
            {{- if $workers }}
            - --kueue-workers=/run/workers
            {{- end }}
            {{- range .Values.yarn.reporterArgs }}
            - {{ quote . }}
            {{- end }}
          # For `kubectl exec ... giveway-cluster status`.
          env:
            {{- include "giveway.accessVariables" . | nindent 12 }}
            - {name: KRB5_CONFIG, value: /etc/hadoop/conf/krb5.conf}
          ports:
            - {name: https, containerPort: 9724}
            - {name: webhook, containerPort: 10250}
          # No route is open to a probe. A standby is ready too: it sends its clients on.
          readinessProbe: {tcpSocket: {port: https}, periodSeconds: 5}
          securityContext: {readOnlyRootFilesystem: true, allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          resources: {{ toJson .Values.reporter.resources }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: access, mountPath: /run/access, readOnly: true}
            - {name: tls, mountPath: /run/tls, readOnly: true}
            {{- if $workers }}
            - {name: workers, mountPath: /run/workers, readOnly: true}
            {{- end }}
            {{- if .Values.yarn.configMap }}
            - {name: hadoop, mountPath: /etc/hadoop/conf, readOnly: true}
            {{- end }}
            {{- if .Values.yarn.secret }}
            - {name: yarn, mountPath: /run/yarn, readOnly: true}
            {{- end }}
      volumes:
        {{- include "giveway.accessVolume" . | nindent 8 }}
        - {name: tls, secret: {secretName: {{ .Values.tls.secret | default (print .Release.Name "-tls") | quote }}}}
        {{- with $workers }}
        - {name: workers, secret: {secretName: {{ quote . }}}}
        {{- end }}
        {{- with .Values.yarn.configMap }}
        - {name: hadoop, configMap: {name: {{ quote . }}}}
        {{- end }}
        {{- with .Values.yarn.secret }}
        - {name: yarn, secret: {secretName: {{ quote . }}}}
        {{- end }}
{{- if gt (int .Values.reporter.replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "giveway.metadata" (list . "reporter") | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      {{- include "giveway.selector" (list . "reporter") | nindent 6 }}
{{- end }}
