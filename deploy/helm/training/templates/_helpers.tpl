{{/* Short enough for a StatefulSet, with a digest after it. */}}
{{- define "training.name" -}}
{{- $name := .Release.Name | replace "." "-" -}}
{{- if gt (len $name) 43 -}}
{{ trunc 36 $name }}-{{ sha256sum $name | trunc 6 }}
{{- else -}}
{{ $name }}
{{- end -}}
{{- end -}}

{{- define "training.digest" -}}
{{ list .Chart.Version .Values | toJson | sha256sum | trunc 6 }}
{{- end -}}

{{/*
A Job will not do: it doubles its delay for each pod that it loses, up to ten minutes. These two
replace a pod at once. A StatefulSet would replace its pods one by one after a change, and mix two
settings in one job, so each change makes a new one.
*/}}
{{- define "training.workload" -}}
{{- if eq .Values.kind "fixed" -}}
kind: StatefulSet
name: {{ print (include "training.name" .) "-" (include "training.digest" .) | quote }}
{{- else -}}
kind: Deployment
name: {{ include "training.name" . | quote }}
{{- end -}}
{{- end -}}

{{- define "training.selector" -}}
app.kubernetes.io/name: gradcoord-training
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{/* Takes a list: the root, and the object's name. */}}
{{- define "training.metadata" -}}
{{- $root := first . -}}
metadata:
  name: {{ last . | quote }}
  namespace: {{ $root.Release.Namespace | quote }}
  labels:
    {{- include "training.selector" $root | nindent 4 }}
    app.kubernetes.io/managed-by: {{ $root.Release.Service }}
{{- end -}}

{{- define "training.image" -}}
{{- $repository := required "set image.repository to an image built from deploy/docker/worker-cpu.Dockerfile or worker-cuda.Dockerfile" .Values.image.repository }}
{{- $tag := .Values.image.tag | default .Chart.AppVersion }}
{{- /* A number in a values file is a float, which would print with an exponent. */ -}}
image: {{ printf "%s:%v" $repository (kindIs "string" $tag | ternary $tag (int64 $tag)) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
{{- end -}}

{{- define "training.confinement" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
{{- end -}}

{{- define "training.placement" -}}
automountServiceAccountToken: false
enableServiceLinks: false
{{- range $key := list "imagePullSecrets" "priorityClassName" "nodeSelector" "tolerations" "affinity" }}
{{- with get $.Values $key }}
{{ dict $key . | toYaml }}
{{- end }}
{{- end }}
{{- end -}}

{{- define "training.command" -}}
{{- $command := required "set command to the worker's program and arguments" (.Values.command | default nil) }}
{{- if eq .Values.kind "torchrun" }}
{{- $options := .Values.torchrun }}
{{- $least := int ($options.minNodes | default .Values.workers | default 1) }}
{{- $most := int ($options.maxNodes | default (max $least .Values.workers)) }}
{{- if gt $least $most }}
{{- fail "torchrun.maxNodes is below torchrun.minNodes, which is `workers` unless you set it" }}
{{- end }}
{{- $command = concat (list "torchrun" "--rdzv-backend=gradcoord" "--local-addr=$(POD_IP)"
  (printf "--nnodes=%d:%d" $least $most)
  (printf "--nproc-per-node=%d" (int ($options.processesPerNode | default .Values.gpus | default 1)))
  (printf "--max-restarts=%d" (int $options.maxRestarts))) $command }}
{{- end }}
{{- toYaml $command }}
{{- end -}}

{{- define "training.env" -}}
{{- $to := .Values.coordinator }}
{{- $domain := print "." ($to.namespace | default .Release.Namespace) ".svc" -}}
- name: GRADCOORD_ADDRESS
  value: {{ $to.service }}{{ $domain }}:{{ $to.port }},{{ trunc 60 $to.service | trimSuffix "-" }}-ip{{ $domain }}:{{ $to.port }}
- name: GRADCOORD_JOB
  value: {{ .Values.job | default (print .Release.Namespace "/" .Release.Name) | quote }}
- name: GRADCOORD_TOKEN_FILE
  value: /etc/gradcoord/token
{{- if $to.tls }}
- name: GRADCOORD_TLS_CA
  value: /etc/gradcoord/ca.crt
- name: GRADCOORD_TLS_SERVER_NAME
  value: {{ $to.service }}{{ $domain }}
{{- else }}
- name: GRADCOORD_ALLOW_PLAINTEXT_TOKEN
  value: "1"
{{- end }}
{{- if $to.clientCertificate }}
- name: GRADCOORD_TLS_CERT
  value: /etc/gradcoord/tls.crt
- name: GRADCOORD_TLS_KEY
  value: /etc/gradcoord/tls.key
{{- end }}
{{- if eq .Values.kind "fixed" }}
- name: GRADCOORD_RANK
  valueFrom:
    fieldRef:
      fieldPath: metadata.labels['apps.kubernetes.io/pod-index']
- name: GRADCOORD_WORLD_SIZE
  value: {{ quote .Values.workers }}
{{- end }}
- name: GRADCOORD_REPLACES_RANKS
  value: "1"
- name: POD_IP
  valueFrom:
    fieldRef:
      fieldPath: status.podIP
{{- with .Values.env }}
{{ toYaml . }}
{{- end }}
{{- end -}}

{{/* Files, and not variables, so that a rotation reaches a worker that runs. */}}
{{- define "training.credentials" -}}
{{- $to := .Values.coordinator -}}
- secret:
    name: {{ $to.secret | default $to.service | quote }}
    items:
      - {key: token, path: token}
      {{- if and $to.tls (not $to.trustBundle) }}
      - {key: ca.crt, path: ca.crt}
      {{- end }}
{{- with $to.trustBundle }}
- configMap:
    name: {{ quote . }}
    items:
      - {key: {{ quote $to.trustBundleKey }}, path: ca.crt}
{{- end }}
{{- with $to.clientCertificate }}
- secret:
    name: {{ quote . }}
    items:
      - {key: tls.crt, path: tls.crt}
      - {key: tls.key, path: tls.key}
{{- end }}
{{- end -}}
