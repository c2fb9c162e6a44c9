{{- $name := include "gradcoord.name" . }}
{{- $tls := include "gradcoord.tlsSecret" . }}
apiVersion: apps/v1
kind: Deployment
{{ include "gradcoord.metadata" (list .) }}
spec:
  replicas: {{ .Values.replicas }}
  minReadySeconds: {{ .Values.minReadySeconds }}
  strategy:
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  selector:
    matchLabels:
      {{- include "gradcoord.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "gradcoord.labels" . | fromYaml) (.Values.podLabels | default dict) | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ $name }}
      automountServiceAccountToken: true
      {{- include "gradcoord.pod" . | nindent 6 }}
      # Preferred, not required: an upgrade's extra pod must fit on a small cluster.
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              {{- include "gradcoord.selector" . | nindent 14 }}
      # Zones are no second constraint, as a node with no zone label would then escape both.
      affinity:
        {{- with .Values.affinity }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
        {{- if not (hasKey (.Values.affinity | default dict) "podAntiAffinity") }}
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 50
              podAffinityTerm:
                topologyKey: topology.kubernetes.io/zone
                labelSelector:
                  matchLabels:
                    {{- include "gradcoord.selector" . | nindent 20 }}
        {{- end }}
      containers:
        - name: coordinator
          {{- include "gradcoord.container" . | nindent 10 }}
          command: [gradcoord, serve]
          args:
            - --listen=[{{ .Values.listenHost }}]:{{ .Values.ports.grpc }}
            - --http=[{{ .Values.listenHost }}]:{{ .Values.ports.http }}
            {{- $host := include "gradcoord.host" . }}
            - --http-name={{ $name }},{{ $name }}.{{ .Release.Namespace }},{{ $host }},{{ $host }}.cluster.local
            # The brackets suit either kind of IP address.
            - --advertise=[$(POD_IP)]:{{ .Values.ports.grpc }}
            - --kubernetes-store={{ $name }}
            - --lease-duration={{ .Values.leaseDuration }}
            - --log-format={{ .Values.logFormat }}
            - --token-file=/etc/gradcoord/auth/token
            {{- if $tls }}
            - --tls-cert=/etc/gradcoord/tls/tls.crt
            - --tls-key=/etc/gradcoord/tls/tls.key
            {{- else }}
            - --allow-plaintext-token
            {{- end }}
            {{- if .Values.tls.requireClientCertificates }}
            - --tls-client-ca=/etc/gradcoord/trust/ca.crt
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: POD_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
          ports:
            - name: grpc
              containerPort: {{ .Values.ports.grpc }}
            - name: http
              containerPort: {{ .Values.ports.http }}
          # These two paths need neither TLS nor a token.
          readinessProbe:
            httpGet:
              path: /readyz
              port: http
            periodSeconds: 1  # Workers that have lost every coordinator wait for this.
            timeoutSeconds: 3
            failureThreshold: 5
          livenessProbe:
            httpGet:
              path: /healthz
              port: http
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          {{- with .Values.resources }}
          resources:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          # Whole folders, as the kubelet does not update a subPath when its Secret changes.
          volumeMounts:
            - name: auth
              mountPath: /etc/gradcoord/auth
              readOnly: true
            {{- if $tls }}
            - name: tls
              mountPath: /etc/gradcoord/tls
              readOnly: true
            {{- end }}
            {{- if .Values.tls.requireClientCertificates }}
            - name: trust
              mountPath: /etc/gradcoord/trust
              readOnly: true
            {{- end }}
      volumes:
        {{- include "gradcoord.authVolume" . | nindent 8 }}
        {{- if $tls }}
        - name: tls
          secret:
            secretName: {{ quote $tls }}
        {{- end }}
        {{- if .Values.tls.requireClientCertificates }}
        {{- include "gradcoord.trustVolume" . | nindent 8 }}
        {{- end }}
