{{- if ne (toString .Values.admissionPolicy) "false" }}
{{- if semverCompare "<1.30.0-0" .Capabilities.KubeVersion.Version }}
{{- fail "admissionPolicy needs Kubernetes 1.30. Set it to false, and keep other programs' ConfigMaps out of this namespace" }}
{{- end }}
{{- $name := include "gradcoord.name" . }}
{{- $policy := print $name "." .Release.Namespace }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $policy }}
  labels:
    {{- include "gradcoord.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    namespaceSelector:
      matchLabels:
        kubernetes.io/metadata.name: {{ .Release.Namespace | quote }}
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [configmaps]
        operations: [CREATE, UPDATE, DELETE]
      - apiGroups: [coordination.k8s.io]
        apiVersions: [v1]
        resources: [leases]
        operations: [CREATE]
  matchConditions:
    - name: by-the-coordinator
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:{{ $name }}'
  variables:
    - name: metadata
      expression: "request.operation == 'CREATE' ? object.metadata : oldObject.metadata"
  validations:
    # Whatever has the store's label is listed as a record, and is set aside if it is none.
    - expression: >-
        request.resource.resource == 'leases' ? variables.metadata.name == '{{ $name }}' :
        variables.metadata.name.matches('^{{ $name }}-(job|damaged)-[0-9a-f]{32}$') ||
        (request.operation == 'DELETE' &&
        variables.metadata.?labels[?'gradcoord/store'].orValue('') == '{{ $name }}')
      reason: Forbidden
      message: the coordinator may change only its own records and Lease
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $policy }}
  labels:
    {{- include "gradcoord.labels" . | nindent 4 }}
spec:
  policyName: {{ $policy }}
  validationActions: [Deny]
{{- end }}
