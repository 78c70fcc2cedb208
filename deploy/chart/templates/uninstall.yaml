apiVersion: batch/v1
kind: Job
metadata:
  {{- include "giveway.metadata" (list . "uninstall") | nindent 2 }}
  annotations:
    helm.sh/hook: pre-delete
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 0
  template:
    metadata:
      labels:
        {{- include "giveway.podLabels" (list . "uninstall") | nindent 8 }}
    spec:
      {{- include "giveway.unprivileged" . | nindent 6 }}
      restartPolicy: Never
      containers:
        - name: uninstall
          {{- include "giveway.image" . | nindent 10 }}
          command: [giveway-cluster, uninstall, --deployment={{ .Release.Name }}-reporter]
          securityContext: {readOnlyRootFilesystem: true, allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          resources: {{ toJson .Values.reporter.resources }}
          terminationMessagePolicy: FallbackToLogsOnError
