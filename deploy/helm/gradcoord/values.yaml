image:
  # Build it from deploy/docker/coordinator.Dockerfile, and push it to your own registry.
  repository: ""
  tag: ""  # Empty: the chart's appVersion.
  pullPolicy: IfNotPresent
imagePullSecrets: []

# One leads. The others are ready too, and send workers to it.
replicas: 2
# A rolling upgrade waits this long before it ends an old pod. Keep it above the cluster's DNS
# caching, usually 30 s, so that workers know of the new pod by then.
minReadySeconds: 35

listenHost: "::"  # IPv4 and IPv6. Use 0.0.0.0 on nodes whose kernel has no IPv6.
ports:
  grpc: 7411
  http: 7412
leaseDuration: 5s
logFormat: json
extraArgs: []  # More flags of `gradcoord serve`, such as --stall-timeout=30m.

auth:
  # A Secret with a token file. Empty: the chart makes one, with a random token.
  existingSecret: ""
  key: token

tls:
  # A Secret with tls.crt, tls.key and ca.crt, for the name SERVICE.NAMESPACE.svc.
  existingSecret: ""
  # Needed if there is none. Workers then need GRADCOORD_ALLOW_PLAINTEXT_TOKEN=1.
  allowPlaintextToken: false
  requireClientCertificates: false  # Workers must show one that ca.crt vouches for.

networkPolicy:
  enabled: true
  # Who may reach each port. An empty list lets nobody in.
  grpcFrom:
    - podSelector: {}
    - namespaceSelector:
        matchLabels:
          gradcoord/workers: "true"
  httpFrom:
    - podSelector: {}
    - namespaceSelector:
        matchLabels:
          kubernetes.io/metadata.name: monitoring
  # The pods may call only DNS and these ports: see `kubectl get endpointslice kubernetes -n default`.
  apiServerPorts: [443, 6443, 8443]
  apiServerCidrs: []  # Empty: any address.

podMonitor:
  enabled: false
  labels: {}
  interval: 15s
  # A Secret and key with one token and nothing else. Empty: those of `auth`.
  tokenSecret: ""
  tokenKey: ""
prometheusRule:
  enabled: false
  labels: {}
dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"

resources:
  requests:
    cpu: 500m
    memory: 512Mi
  limits:
    memory: 3Gi  # The jobs' state is limited to 2 GiB.

# Set one to null where the platform chooses it.
podSecurityContext:
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532

podLabels: {}
podAnnotations: {}
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
