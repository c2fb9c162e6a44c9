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

{{/* The Service that has an IP address. The training chart forms the same name. */}}
{{- define "gradcoord.ipService" -}}
{{ include "gradcoord.name" . | trunc 60 | trimSuffix "-" }}-ip
{{- end -}}

{{/* What workers are given. */}}
{{- define "gradcoord.address" -}}
{{ include "gradcoord.host" . }}:{{ .Values.ports.grpc }},
{{- include "gradcoord.ipService" . }}.{{ .Release.Namespace }}.svc:{{ .Values.ports.grpc }}
{{- end -}}

{{/* The Secret of the serving certificate. Empty if there is no TLS. */}}
{{- define "gradcoord.tlsSecret" -}}
{{- if ne (toString .Values.tls.enabled) "false" -}}
{{ .Values.tls.existingSecret | default (print (include "gradcoord.name" .) "-tls") }}
{{- end -}}
{{- end -}}

{{/* Where the trusted authorities are: a `kind` of volume source, a `name` and a `key`. */}}
{{- define "gradcoord.trust" -}}
{{- with .Values.tls.trustBundle -}}
{{ dict "kind" "configMap" "name" . "key" ($.Values.tls.trustBundleKey | default "ca.crt") | toYaml }}
{{- else -}}
{{ dict "kind" "secret" "name" (include "gradcoord.tlsSecret" .) "key" "ca.crt" | toYaml }}
{{- end -}}
{{- end -}}

{{/* A volume `trust` with those as ca.crt. */}}
{{- define "gradcoord.trustVolume" -}}
{{- $trust := include "gradcoord.trust" . | fromYaml -}}
- name: trust
  projected:
    sources:
      - {{ $trust.kind }}:
          name: {{ quote $trust.name }}
          items:
            - key: {{ quote $trust.key }}
              path: ca.crt
{{- end -}}

{{/* A volume `auth` with the file `token`. */}}
{{- define "gradcoord.authVolume" -}}
- name: auth
  secret:
    secretName: {{ include "gradcoord.tokenSecret" . | quote }}
    items:
      - key: {{ quote .Values.auth.key }}
        path: token
{{- end -}}

{{- define "gradcoord.container" -}}
{{- $repository := required "set image.repository to an image built from deploy/docker/coordinator.Dockerfile" .Values.image.repository }}
{{- $tag := .Values.image.tag | default .Chart.AppVersion }}
{{- /* A number in a values file is a float, which would print with an exponent. */ -}}
image: {{ printf "%s:%v" $repository (kindIs "string" $tag | ternary $tag (int64 $tag)) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
terminationMessagePolicy: FallbackToLogsOnError
{{- end -}}

{{/* What the coordinators' pods and that of `helm test` share. */}}
{{- define "gradcoord.pod" -}}
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  seccompProfile:
    type: RuntimeDefault
  {{- with .Values.podSecurityContext }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- range $key := list "imagePullSecrets" "priorityClassName" "nodeSelector" "tolerations" }}
{{- with get $.Values $key }}
{{ dict $key . | toYaml }}
{{- end }}
{{- end }}
{{- end -}}

{{/* Of the pod of `helm test`, which no Service may select. */}}
{{- define "gradcoord.testLabels" -}}
app.kubernetes.io/name: gradcoord-test
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}
