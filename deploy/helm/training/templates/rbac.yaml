{{- $name := include "training.name" . }}
{{- $workload := include "training.workload" . | fromYaml }}
apiVersion: v1
kind: ServiceAccount
{{ include "training.metadata" (list . $name) }}
  {{- with .Values.serviceAccountAnnotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
automountServiceAccountToken: false
---
# For `gradcoord scale-to-zero`.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "training.metadata" (list . $name) }}
rules:
  - apiGroups: [apps]
    resources: [{{ lower $workload.kind }}s/scale]
    resourceNames: [{{ quote $workload.name }}]
    verbs: [get, update]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
{{ include "training.metadata" (list . $name) }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ quote $name }}
subjects:
  - kind: ServiceAccount
    name: {{ quote $name }}
    namespace: {{ .Release.Namespace | quote }}
