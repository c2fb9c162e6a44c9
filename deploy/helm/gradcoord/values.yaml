image:
  # Build it from deploy/docker/coordinator.Dockerfile, and push it to your own registry. A worker's
  # image serves too.
  repository: ""
  tag: ""  # Empty: the chart's appVersion.
  pullPolicy: IfNotPresent
imagePullSecrets: []

# One leads. The others are ready too, and send workers to it. They prefer different nodes and
# zones, and a disruption budget lets one go at a time.
replicas: 2
# A rolling upgrade waits this long before it ends an old pod. Keep it above the cluster's DNS
# caching, usually 30 s, so that workers know of the new pod by then.
minReadySeconds: 35

listenHost: "::"  # IPv4 and IPv6. Use 0.0.0.0 on nodes whose kernel has no IPv6.
ports:
  grpc: 7411
  http: 7412
leaseDuration: 5s  # Steps pause for about this long when the leader is killed.
logFormat: json
# More flags of `gradcoord serve`, such as --stall-timeout=30m. The status page needs --http-name
# behind an Ingress, or with a cluster domain other than cluster.local.
extraArgs: []

auth:
  # A Secret with a token file. Empty: the chart makes one, with a random token. With your own, give
  # each job a coordinator.secret. The training chart names a job NAMESPACE/RELEASE.
  existingSecret: ""
  key: token

tls:
  # Unset: on, but a release that runs without TLS is not upgraded until you choose, as its workers
  # would be cut off. With false, workers need GRADCOORD_ALLOW_PLAINTEXT_TOKEN=1.
  enabled: null
  # A Secret with tls.crt and tls.key, for the name SERVICE.NAMESPACE.svc. Empty: the chart makes an
  # authority and a certificate, good for ten years. Its ca.crt is copied for workers only if it
  # exists when you install or upgrade.
  existingSecret: ""
  # A ConfigMap with the authorities that sign that certificate and the workers', such as
  # trust-manager writes. Empty: ca.crt of the Secret. Give it to jobs as coordinator.trustBundle.
  # It can hold the old and the new authority while you rotate.
  trustBundle: ""
  trustBundleKey: ca.crt
  # Workers must show a certificate. `helm test` shows the serving one.
  requireClientCertificates: false

# Keeps the account to its own ConfigMaps and Lease, which RBAC cannot. It needs Kubernetes 1.30, and
# the right to make a ValidatingAdmissionPolicy. Without it, give the release a namespace of its own.
# The account can read the namespace's other ConfigMaps either way. A ResourceQuota must allow one
# Lease, and a ConfigMap for each job and each post-mortem.
admissionPolicy: true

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
  # On Cilium no address rule matches the API server. This adds a CiliumNetworkPolicy that does.
  cilium: false
  # sidecar: lets the proxy reach istiod. ambient: lets the tunnel and the node's probes in.
  istio: none
  istioNamespace: istio-system
  # More rules, as for another mesh.
  extraIngress: []
  extraEgress: []

# The next three are for the Prometheus Operator and Grafana's sidecar.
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
affinity: {}  # A podAntiAffinity here replaces the preference for different zones.
