{{- if include "giveway.hasWebhook" . }}
{{- $batch := list "batch" "Batch" "BATCH" | toJson }}
apiVersion: v1
kind: Service
metadata:
  {{- include "giveway.metadata" (list . "webhook") | nindent 2 }}
spec:
  selector:
    {{- include "giveway.selector" (list . "reporter") | nindent 4 }}
  ports:
    - {name: https, port: 443, targetPort: webhook}
---
# The reporter fills in each caBundle. A batch pod is refused while the webhook is down, since it would
# otherwise escape its quota or run as a service. The API server itself decides that a pod is not batch.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata: {name: {{ .Release.Name }}-webhook}
webhooks:
  {{- range $scope := list "pod" "namespace" }}
  - name: {{ $scope }}.batch.giveway
    clientConfig:
      service: {name: {{ $.Release.Name }}-webhook, namespace: {{ $.Release.Namespace | quote }}, path: /v1/mutate/{{ $scope }}}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Fail
    timeoutSeconds: 10
    # A later webhook may add a sidecar.
    reinvocationPolicy: IfNeeded
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: [kube-system, {{ $.Release.Namespace | quote }}]}
        {{- if eq $scope "namespace" }}
        - {key: giveway/profile, operator: In, values: {{ $batch }}}
        {{- end }}
    matchConditions:
      - name: not-a-static-pod
        expression: "!request.userInfo.username.startsWith('system:node:')"
      - name: is-batch
        expression: >-
          {{- if eq $scope "pod" }}
          (object.spec.containers + object.spec.?initContainers.orValue([])).exists(container,
            [container.?resources.?requests.orValue({}), container.?resources.?limits.orValue({})].exists(list,
              'kubernetes.io/batch-cpu' in list || 'kubernetes.io/batch-memory' in list))
          || object.metadata.?labels[?'giveway/class'].orValue('').lowerAscii() == 'batch'
          || object.metadata.?labels[?'giveway/profile'].orValue('').lowerAscii() == 'batch'
          {{- else }}
          object.metadata.?labels[?'giveway/profile'].orValue('batch').lowerAscii() == 'batch'
          {{- end }}
          && object.metadata.?labels[?'spark-role'].orValue('') != 'driver'
          && [object.metadata.?labels.orValue({}), object.metadata.?annotations.orValue({})].all(markers,
            markers.all(key,
              !(key.lowerAscii() in ['giveway/class', 'koordinator.sh/qosclass', 'katalyst.kubewharf.io/qos_level', 'volcano.sh/qos-level'])
              || markers[key].trim().lowerAscii() in ['batch', 'be', 'reclaimed_cores', '-1']))
  {{- end }}
---
# Whoever may edit a pod could otherwise take it past its quota.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: {{ .Release.Name }}-quota}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [UPDATE]}
  matchConditions:
    - name: is-counted
      expression: "'giveway/quota' in oldObject.metadata.?annotations.orValue({})"
    - name: not-the-reporter
      expression: request.userInfo.username != 'system:serviceaccount:{{ .Release.Namespace }}:{{ .Release.Name }}-reporter'
  validations:
    - message: only giveway may remove a pod's annotation or scheduling gate giveway/quota
      expression: >-
        'giveway/quota' in object.metadata.?annotations.orValue({})
        && object.spec.?schedulingGates.orValue([]).exists(gate, gate.name == 'giveway/quota')
        == oldObject.spec.?schedulingGates.orValue([]).exists(gate, gate.name == 'giveway/quota')
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: {{ .Release.Name }}-quota}
spec:
  policyName: {{ .Release.Name }}-quota
  validationActions: [Deny]
{{- end }}
