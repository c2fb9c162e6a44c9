{{- if .Values.podMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
{{ include "gradcoord.metadata" (list . .Values.podMonitor.labels) }}
spec:
  selector:
    matchLabels:
      {{- include "gradcoord.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: http
      path: /metrics
      interval: {{ .Values.podMonitor.interval }}
      authorization:
        type: Bearer
        credentials:
          name: {{ .Values.podMonitor.tokenSecret | default (include "gradcoord.tokenSecret" .) | quote }}
          key: {{ .Values.podMonitor.tokenKey | default .Values.auth.key | quote }}
      {{- if include "gradcoord.tlsSecret" . }}
      {{- $trust := include "gradcoord.trust" . | fromYaml }}
      scheme: https
      tlsConfig:
        serverName: {{ include "gradcoord.host" . }}
        ca:
          {{ $trust.kind }}:
            name: {{ quote $trust.name }}
            key: {{ quote $trust.key }}
      {{- end }}
{{- end }}
{{- if .Values.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "gradcoord.metadata" (list . .Values.prometheusRule.labels) }}
spec:
  {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
{{ include "gradcoord.metadata" (list . .Values.dashboard.labels "-dashboard") }}
data:
  gradcoord.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
