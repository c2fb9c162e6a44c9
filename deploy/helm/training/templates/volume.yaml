{{- $name := include "training.name" . }}
{{- $volume := .Values.checkpoint }}
{{- if and $volume.enabled (not $volume.existingClaim) }}
apiVersion: v1
kind: PersistentVolumeClaim
{{ include "training.metadata" (list . $name) }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [{{ $volume.accessMode }}]
  {{- with $volume.storageClassName }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests:
      storage: {{ $volume.size }}
{{- $user := dig "runAsUser" nil (.Values.podSecurityContext | default dict) }}
{{- if and $volume.chown $user }}
---
# Apart from the workers, whose pods then pass the `restricted` level and never wait for it.
apiVersion: batch/v1
kind: Job
{{ include "training.metadata" (list . (print $name "-chown-" (include "training.digest" .))) }}
spec:
  backoffLimit: 1
  activeDeadlineSeconds: 3600
  template:
    spec:
      {{- include "training.placement" . | nindent 6 }}
      restartPolicy: Never
      containers:
        - name: chown
          {{- include "training.image" . | nindent 10 }}
          command: [chown, {{ int64 $user | quote }}, /mnt/run]
          resources:
            requests: {cpu: 10m, memory: 16Mi}
            limits: {cpu: 100m, memory: 64Mi}
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile:
              type: RuntimeDefault
            capabilities:
              drop: [ALL]
              add: [CHOWN]
          volumeMounts:
            - {name: run, mountPath: /mnt/run}
      volumes:
        - name: run
          persistentVolumeClaim:
            claimName: {{ quote $name }}
{{- end }}
{{- end }}
