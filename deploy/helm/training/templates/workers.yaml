{{- $name := include "training.name" . }}
{{- $workload := include "training.workload" . | fromYaml }}
{{- $resources := deepCopy (.Values.resources | default dict) }}
{{- if .Values.gpus }}
{{- $resources = mergeOverwrite $resources (dict "limits" (dict .Values.gpuResource (int .Values.gpus))) }}
{{- end }}
apiVersion: apps/v1
kind: {{ $workload.kind }}
{{ include "training.metadata" (list . $workload.name) }}
spec:
  replicas: {{ .Values.workers }}
  {{- if eq $workload.kind "StatefulSet" }}
  serviceName: {{ quote $name }}
  podManagementPolicy: Parallel
  {{- else }}
  strategy:
    type: Recreate  # All workers of a job have the same settings.
  progressDeadlineSeconds: 2147483647  # None: a pod is ready when it has finished.
  {{- end }}
  selector:
    matchLabels:
      {{- include "training.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "training.selector" . | fromYaml) (.Values.podLabels | default dict) | toYaml | nindent 8 }}
      annotations:
        {{- $own := dict "kubectl.kubernetes.io/default-container" "worker" "gradcoord/files" (toJson .Values.files | sha256sum) }}
        {{- merge $own (.Values.podAnnotations | default dict) | toYaml | nindent 8 }}
    spec:
      {{- include "training.placement" . | nindent 6 }}
      serviceAccountName: {{ quote $name }}
      terminationGracePeriodSeconds: {{ .Values.terminationGracePeriodSeconds }}
      # So the worker is not process 1, which would ignore SIGTERM and have to reap orphans.
      shareProcessNamespace: true
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
        {{- with .Values.podSecurityContext }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      # Only an init container is restarted if it fails, and left alone if it succeeds.
      initContainers:
        - name: worker
          {{- include "training.image" . | nindent 10 }}
          {{- include "training.confinement" . | nindent 10 }}
          command:
            {{- include "training.command" . | nindent 12 }}
          env:
            {{- include "training.env" . | nindent 12 }}
          resources:
            {{- toYaml $resources | nindent 12 }}
          volumeMounts:
            - {name: coordinator, mountPath: /etc/gradcoord, readOnly: true}
            - {name: scratch, mountPath: /tmp}
            - {name: shared-memory, mountPath: /dev/shm}
            {{- if .Values.checkpoint.enabled }}
            - {name: run, mountPath: /mnt/run}
            {{- end }}
            {{- if .Values.files }}
            - {name: code, mountPath: /mnt/code, readOnly: true}
            {{- end }}
            {{- with .Values.volumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      containers:
        - name: finished
          {{- include "training.image" . | nindent 10 }}
          {{- include "training.confinement" . | nindent 10 }}
          command:
            - gradcoord
            - scale-to-zero
            - --workload={{ lower $workload.kind }}/{{ $workload.name }}
            - --after={{ .Values.keepFinishedPods }}
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {cpu: 100m, memory: 256Mi}
          volumeMounts:
            - {name: account, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
      volumes:
        - name: coordinator
          projected:
            sources:
              {{- include "training.credentials" . | nindent 14 }}
        # Mounted by hand, so that the worker does not get it.
        - name: account
          projected:
            sources:
              - serviceAccountToken: {path: token}
              - configMap:
                  name: kube-root-ca.crt
                  items: [{key: ca.crt, path: ca.crt}]
              - downwardAPI:
                  items: [{path: namespace, fieldRef: {fieldPath: metadata.namespace}}]
        - name: scratch
          emptyDir: {}
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: {{ .Values.sharedMemory }}}
        {{- if .Values.checkpoint.enabled }}
        - name: run
          persistentVolumeClaim:
            claimName: {{ .Values.checkpoint.existingClaim | default $name | quote }}
        {{- end }}
        {{- if .Values.files }}
        - name: code
          configMap:
            name: {{ $name }}-code
        {{- end }}
        {{- with .Values.volumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- with .Values.files }}
---
apiVersion: v1
kind: ConfigMap
{{ include "training.metadata" (list $ (print $name "-code")) }}
data:
  {{- toYaml . | nindent 2 }}
{{- end }}
