{{- if not .Values.auth.existingSecret }}
{{- $stored := lookup "v1" "Secret" .Release.Namespace (include "gradcoord.name" .) }}
apiVersion: v1
kind: Secret
{{ include "gradcoord.metadata" (list .) }}
type: Opaque
data:
  # Running jobs hold the token, so an upgrade keeps it.
  token: {{ dig "data" "token" (randAlphaNum 43 | b64enc) $stored | quote }}
{{- end }}
