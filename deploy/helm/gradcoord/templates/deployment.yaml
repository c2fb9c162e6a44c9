{{- $name := include "gradcoord.name" . }}
{{- $tls := .Values.tls.existingSecret }}
{{- if and .Values.tls.requireClientCertificates (not $tls) }}
{{- fail "tls.requireClientCertificates needs tls.existingSecret" }}
{{- end }}
{{- if not (or $tls .Values.tls.allowPlaintextToken) }}
{{- fail "tokens would cross the network unencrypted: set tls.existingSecret, or tls.allowPlaintextToken=true to accept that" }}
{{- end }}
{{- if and (ne .Values.auth.key "token") (not .Values.auth.existingSecret) }}
{{- fail "auth.key needs auth.existingSecret" }}
{{- end }}
{{- if eq (int .Values.ports.grpc) (int .Values.ports.http) }}
{{- fail "ports.grpc and ports.http must differ" }}
{{- end }}
{{- $repository := required "set image.repository to an image built from deploy/docker/coordinator.Dockerfile" .Values.image.repository }}
{{- $tag := .Values.image.tag | default .Chart.AppVersion }}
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
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
        {{- with .Values.podSecurityContext }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      # Preferred, not required: an upgrade's extra pod must fit on a small cluster.
      topologySpreadConstraints:
        {{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
        - topologyKey: {{ . }}
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              {{- include "gradcoord.selector" $ | nindent 14 }}
        {{- end }}
      {{- range $key := list "imagePullSecrets" "priorityClassName" "nodeSelector" "tolerations" "affinity" }}
      {{- with get $.Values $key }}
      {{- dict $key . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      containers:
        - name: coordinator
          {{- /* A number in a values file is a float, which would print with an exponent. */}}
          image: {{ printf "%s:%v" $repository (kindIs "string" $tag | ternary $tag (int64 $tag)) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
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
            - --tls-client-ca=/etc/gradcoord/tls/ca.crt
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
            periodSeconds: 5
            timeoutSeconds: 3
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
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          terminationMessagePolicy: FallbackToLogsOnError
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
      volumes:
        - name: auth
          secret:
            secretName: {{ include "gradcoord.tokenSecret" . | quote }}
            items:
              - key: {{ quote .Values.auth.key }}
                path: token
        {{- if $tls }}
        - name: tls
          secret:
            secretName: {{ quote $tls }}
        {{- end }}
