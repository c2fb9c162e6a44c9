{{- $policy := .Values.networkPolicy }}
{{- if $policy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "gradcoord.metadata" (list .) }}
spec:
  podSelector:
    matchLabels:
      {{- include "gradcoord.selector" . | nindent 6 }}
  policyTypes: [Ingress, Egress]
  {{- if or $policy.grpcFrom $policy.httpFrom }}
  ingress:
    {{- range $port, $peers := dict "grpc" $policy.grpcFrom "http" $policy.httpFrom }}
    {{- /* A rule with no peers would let everybody in. */}}
    {{- with $peers }}
    - ports:
        - port: {{ get $.Values.ports $port }}
      from:
        {{- toYaml . | nindent 8 }}
    {{- end }}
    {{- end }}
  {{- end }}
  egress:
    - ports:
        {{- range $policy.apiServerPorts }}
        - port: {{ . }}
        {{- end }}
      {{- with $policy.apiServerCidrs }}
      to:
        {{- range . }}
        - ipBlock:
            cidr: {{ quote . }}
        {{- end }}
      {{- end }}
    # Some clusters give the API server by name.
    - ports:
        - port: 53
          protocol: UDP
        - port: 53
          protocol: TCP
{{- end }}
