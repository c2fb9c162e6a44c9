apiVersion: v1
kind: Service
{{ include "gradcoord.metadata" (list .) }}
spec:
  # Headless: its name gives a worker every replica's address, and no proxy is in the way.
  clusterIP: None
  selector:
    {{- include "gradcoord.selector" . | nindent 4 }}
  ports:
    - name: grpc
      port: {{ .Values.ports.grpc }}
      targetPort: grpc
    - name: http
      port: {{ .Values.ports.http }}
      targetPort: http
