# Every value of the chart, away from its default.
image: {repository: registry.example/gradcoord, tag: 20260101, pullPolicy: Always}
imagePullSecrets: [{name: pull}]
replicas: 3
minReadySeconds: 10
listenHost: 0.0.0.0
ports: {grpc: 9000, http: 9001}
leaseDuration: 8s
logFormat: text
extraArgs: [--stall-timeout=30m]
auth: {existingSecret: tokens, key: all}
tls:
  enabled: true
  existingSecret: certificate
  trustBundle: roots
  trustBundleKey: roots.pem
  requireClientCertificates: true
admissionPolicy: false
networkPolicy:
  enabled: true
  grpcFrom: [{ipBlock: {cidr: 192.0.2.0/24}}]
  httpFrom: []
  apiServerPorts: [6443]
  apiServerCidrs: [192.0.2.1/32, "2001:db8::/64"]
  istio: sidecar
  istioNamespace: mesh
  extraIngress: [{ports: [{port: 4191}]}]
  extraEgress: [{ports: [{port: 8080}]}]
podMonitor:
  enabled: true
  labels: {release: prometheus}
  interval: 30s
  tokenSecret: scraper
  tokenKey: bearer
prometheusRule: {enabled: true, labels: {release: prometheus}}
dashboard: {enabled: true, labels: {folder: training}}
resources: {limits: {memory: 4Gi}}
podSecurityContext: {runAsUser: 1000, runAsGroup: null, fsGroup: null}
podLabels: {team: platform, app.kubernetes.io/name: must-not-break-the-selector}
podAnnotations: {note: "a: b"}
priorityClassName: system-cluster-critical
nodeSelector: {kubernetes.io/os: linux}
tolerations: [{key: dedicated, operator: Exists}]
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms: [{matchExpressions: [{key: spot, operator: DoesNotExist}]}]
