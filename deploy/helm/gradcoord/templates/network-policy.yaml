{{- $policy := .Values.networkPolicy }}
{{- $istio := $policy.istio | default "none" }}
{{- if $policy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "gradcoord.metadata" (list .) }}
spec:
  podSelector:
    matchLabels:
      {{- include "gradcoord.selector" . | nindent 6 }}
  policyTypes: [Ingress, Egress]
  ingress:
    {{- $tester := dict "podSelector" (dict "matchLabels" (include "gradcoord.testLabels" . | fromYaml)) }}
    {{- range $port, $peers := dict "grpc" (append $policy.grpcFrom $tester) "http" $policy.httpFrom }}
    {{- /* A rule with no peers would let everybody in. */}}
    {{- with $peers }}
    - ports:
        - port: {{ get $.Values.ports $port }}
        {{- if eq $istio "ambient" }}
        - port: 15008
        {{- end }}
      from:
        {{- toYaml . | nindent 8 }}
    {{- end }}
    {{- end }}
    {{- if eq $istio "ambient" }}
    # The addresses that Istio gives the kubelet's probes.
    - ports:
        - port: {{ .Values.ports.http }}
      from:
        - ipBlock:
            cidr: 169.254.7.127/32
        - ipBlock:
            cidr: fd16:9254:7127:1337:ffff:ffff:ffff:ffff/128
    {{- end }}
    {{- with $policy.extraIngress }}
    {{- toYaml . | nindent 4 }}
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
    {{- if eq $istio "sidecar" }}
    - ports:
        - port: 15012
      to:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: {{ $policy.istioNamespace | default "istio-system" | quote }}
    {{- end }}
    {{- with $policy.extraEgress }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- if $policy.cilium }}
---
apiVersion: cilium.io/v2
kind: CiliumNetworkPolicy
{{ include "gradcoord.metadata" (list .) }}
spec:
  endpointSelector:
    matchLabels:
      {{- include "gradcoord.selector" . | nindent 6 }}
  egress:
    - toEntities: [kube-apiserver]
{{- end }}
{{- end }}
