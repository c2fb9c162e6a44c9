apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "gradcoord.metadata" (list .) }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "gradcoord.selector" . | nindent 6 }}
