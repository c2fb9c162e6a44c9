{{- /* Running jobs hold the token and trust the authority, so an upgrade keeps both. */}}
{{- $name := include "gradcoord.name" . }}
{{- $tls := include "gradcoord.tlsSecret" . }}
{{- $certificate := dict }}
{{- if $tls }}
{{- $certificate = dig "data" dict (lookup "v1" "Secret" .Release.Namespace $tls) }}
{{- end }}
{{- if and $tls (not .Values.tls.existingSecret) }}
{{- if not $certificate }}
{{- $names := list }}
{{- range list $name (include "gradcoord.ipService" .) }}
{{- $local := print . "." $.Release.Namespace }}
{{- $names = concat $names (list . $local (print $local ".svc") (print $local ".svc.cluster.local")) }}
{{- end }}
{{- /* The authority's key is not kept, so it can sign nothing else. */}}
{{- $authority := genCA "gradcoord authority" 3650 }}
{{- $pair := genSignedCert "gradcoord" nil $names 3650 $authority }}
{{- $certificate = dict "ca.crt" (b64enc $authority.Cert) "tls.crt" (b64enc $pair.Cert) "tls.key" (b64enc $pair.Key) }}
{{- end }}
---
apiVersion: v1
kind: Secret
{{ include "gradcoord.metadata" (list . nil "-tls") }}
type: kubernetes.io/tls
data:
  {{- toYaml $certificate | nindent 2 }}
{{- end }}
{{- if not .Values.auth.existingSecret }}
---
# All that a worker needs.
apiVersion: v1
kind: Secret
{{ include "gradcoord.metadata" (list .) }}
type: Opaque
data:
  token: {{ lookup "v1" "Secret" .Release.Namespace $name | dig "data" "token" (randAlphaNum 43 | b64enc) | quote }}
  {{- if and (get $certificate "ca.crt") (not .Values.tls.trustBundle) }}
  ca.crt: {{ get $certificate "ca.crt" | quote }}
  {{- end }}
{{- end }}
