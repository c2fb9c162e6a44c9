# elastic:  the workers find their own ranks, and go on while their number changes.
# fixed:    each pod has GRADCOORD_RANK and GRADCOORD_WORLD_SIZE, and the rest wait for a lost one.
# torchrun: each pod runs torchrun's agent, which restarts its processes when the pods change.
kind: elastic
# Pods. When it changes, a pool keeps its other pods, and a fixed job starts again from its
# checkpoint. A fixed job's pod on a dead node is replaced only once that node is deleted.
workers: 2
# The worker's program and arguments. With torchrun, the script and its arguments.
# Here, in `job` and in `env`, Kubernetes expands $(NAME), and turns $$ into $.
# It runs as an init container, with a read-only root file system and a writable /tmp. So a sidecar
# must be a native one, a pod is Pending while it trains, and `helm install --wait` waits for the
# job's end.
command: []
job: ""  # Its name at the coordinator. Empty: NAMESPACE/RELEASE.

image:
  # Built from deploy/docker/worker-*.Dockerfile, or any image with the command `gradcoord`.
  repository: ""
  tag: ""  # Empty: the chart's appVersion.
  pullPolicy: IfNotPresent
imagePullSecrets: []

torchrun:
  minNodes: null  # Unset: `workers`. Set both, and a change of `workers` restarts no agent.
  maxNodes: null
  processesPerNode: null  # Unset: `gpus`, or 1.
  maxRestarts: 1000  # Each lost pod uses one up, on every other.

coordinator:
  service: gradcoord
  # Empty: this release's. Otherwise copy the coordinator's Secret here, and label this namespace
  # gradcoord/workers=true, which its NetworkPolicy lets in.
  namespace: ""
  port: 7411
  secret: ""  # In this namespace, with `token` and `ca.crt`. Empty: named as the service.
  tls: true
  trustBundle: ""  # A ConfigMap to trust in place of that ca.crt.
  trustBundleKey: ca.crt
  clientCertificate: ""  # A Secret with tls.crt and tls.key, for mutual TLS.

# One volume for all pods, at /mnt/run. Uninstalling keeps it.
checkpoint:
  enabled: true
  existingClaim: ""
  size: 1Gi
  storageClassName: ""  # Empty: the cluster's default.
  accessMode: ReadWriteMany
  # fsGroup does not reach most shared volumes, so a Job that runs as root hands a new one to the
  # workers' user. Where it may not, it fails and holds nothing up, and the storage class must make
  # the volume writable.
  chown: true

gpus: 0  # In each pod. The reference worker also needs --device=cuda.
gpuResource: nvidia.com/gpu
resources:
  requests:
    cpu: 500m
    memory: 256Mi
sharedMemory: 1Gi  # The limit of /dev/shm, which NCCL and data loaders use.

files: {}  # Names and contents, at /mnt/code.
env: []
volumes: []
volumeMounts: []

terminationGracePeriodSeconds: 60  # To finish a step, save it and leave.
keepFinishedPods: 5m  # For their logs. They hold their GPUs meanwhile.

# Set one to null where the platform chooses it.
podSecurityContext:
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch  # Or each new pod would first walk the whole volume.

serviceAccountAnnotations: {}
podLabels: {}
podAnnotations: {}
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
