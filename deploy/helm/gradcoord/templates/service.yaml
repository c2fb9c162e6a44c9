apiVersion: v1
kind: Service
{{ include "gradcoord.metadata" (list .) }}
spec:
  # Headless: its name gives a worker every replica's address, and no proxy is in the way.
  clusterIP: None
  selector:
    {{- include "gradcoord.selector" . | nindent 4 }}
  ports:
    # From these names a mesh would expect no TLS.
    - name: grpc
      port: {{ .Values.ports.grpc }}
      targetPort: grpc
      appProtocol: tcp
    - name: http
      port: {{ .Values.ports.http }}
      targetPort: http
      appProtocol: tcp
---
# For when every replica is new, and DNS caches still give the old ones' addresses.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "gradcoord.ipService" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "gradcoord.labels" . | nindent 4 }}
spec:
  selector:
    {{- include "gradcoord.selector" . | nindent 4 }}
  ports:
    - name: grpc
      port: {{ .Values.ports.grpc }}
      targetPort: grpc
      appProtocol: tcp
