{{- /* What the schema cannot see. */}}
{{- if eq (int .Values.ports.grpc) (int .Values.ports.http) }}
{{- fail "ports.grpc and ports.http must differ" }}
{{- end }}
{{- $running := lookup "apps/v1" "Deployment" .Release.Namespace (include "gradcoord.name" .) }}
{{- if and $running (kindIs "invalid" .Values.tls.enabled) (not .Values.tls.existingSecret) }}
{{- if not (contains "--tls-cert" (toJson $running.spec)) }}
{{- fail "this release runs without TLS, which is now the default and would cut its workers off. Set tls.enabled=false to keep them, or tls.enabled=true if none is running" }}
{{- end }}
{{- end }}
