{{/* Of every object, and of the store. A Service's name starts with a letter and has no dots. */}}
{{- define "gradcoord.name" -}}
{{- $release := .Release.Name | replace "." "-" -}}
{{- hasPrefix "gradcoord" $release | ternary $release (print "gradcoord-" $release) -}}
{{- end -}}

{{/* The name that workers are given, and that a certificate must have. */}}
{{- define "gradcoord.host" -}}
{{ include "gradcoord.name" . }}.{{ .Release.Namespace }}.svc
{{- end -}}

{{- define "gradcoord.selector" -}}
app.kubernetes.io/name: gradcoord
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "gradcoord.labels" -}}
{{ include "gradcoord.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{/* Takes a list: the root, then optionally more labels and a suffix for the name. */}}
{{- define "gradcoord.metadata" -}}
{{- $root := first . -}}
{{- $more := concat (rest .) (list nil nil) -}}
metadata:
  name: {{ include "gradcoord.name" $root }}{{ index $more 1 | default "" }}
  namespace: {{ $root.Release.Namespace | quote }}
  labels:
    {{- merge (include "gradcoord.labels" $root | fromYaml) (index $more 0 | default dict) | toYaml | nindent 4 }}
{{- end -}}

{{- define "gradcoord.tokenSecret" -}}
{{ .Values.auth.existingSecret | default (include "gradcoord.name" .) }}
{{- end -}}
