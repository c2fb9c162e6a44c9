{{- $tls := include "gradcoord.tlsSecret" . }}
{{- $mutual := .Values.tls.requireClientCertificates }}
# `helm test` asks for the status as a worker would: by the Service's name, with TLS and the token.
apiVersion: v1
kind: Pod
metadata:
  name: {{ include "gradcoord.name" . | trunc 58 }}-test
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "gradcoord.testLabels" . | nindent 4 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  {{- include "gradcoord.pod" . | nindent 2 }}
  containers:
    - name: status
      {{- include "gradcoord.container" . | nindent 6 }}
      command: [gradcoord, status, --timeout=30s]
      env:
        - name: GRADCOORD_ADDRESS
          value: {{ include "gradcoord.address" . }}
        - name: GRADCOORD_TOKEN_FILE
          value: /etc/gradcoord/auth/token
        {{- if $tls }}
        - name: GRADCOORD_TLS_CA
          value: /etc/gradcoord/trust/ca.crt
        - name: GRADCOORD_TLS_SERVER_NAME
          value: {{ include "gradcoord.host" . }}
        {{- else }}
        - name: GRADCOORD_ALLOW_PLAINTEXT_TOKEN
          value: "1"
        {{- end }}
        {{- if $mutual }}
        - name: GRADCOORD_TLS_CERT
          value: /etc/gradcoord/tls/tls.crt
        - name: GRADCOORD_TLS_KEY
          value: /etc/gradcoord/tls/tls.key
        {{- end }}
      resources:
        requests:
          cpu: 10m
          memory: 64Mi
      volumeMounts:
        {{- range compact (list "auth" (and $tls "trust") (and $mutual "tls")) }}
        - name: {{ . }}
          mountPath: /etc/gradcoord/{{ . }}
          readOnly: true
        {{- end }}
  volumes:
    {{- include "gradcoord.authVolume" . | nindent 4 }}
    {{- if $tls }}
    {{- include "gradcoord.trustVolume" . | nindent 4 }}
    {{- end }}
    {{- if $mutual }}
    - name: tls
      secret:
        secretName: {{ quote $tls }}
    {{- end }}
