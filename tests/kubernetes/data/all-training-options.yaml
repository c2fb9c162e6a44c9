# Every value of the training chart, away from its default.
kind: torchrun
workers: 4
command: [/mnt/code/train.py, --note=a b]
job: nightly
image: {repository: "registry.example:5000/team/trainer", tag: 20260101, pullPolicy: Always}
imagePullSecrets: [{name: pull}]
torchrun: {minNodes: 2, maxNodes: 16, maxRestarts: 1000000}
coordinator:
  service: gradcoord-shared
  namespace: platform
  port: 9000
  secret: team-token
  trustBundle: roots
  trustBundleKey: roots.pem
  clientCertificate: team-certificate
checkpoint: {size: 2Ti, storageClassName: shared, accessMode: ReadWriteOnce, chown: false}
gpus: 8
gpuResource: vendor.example/gpu
resources: {limits: {memory: 900Gi}}
sharedMemory: 64Gi
files: {train.py: "print('a: b')\n"}
env: [{name: NCCL_DEBUG, value: WARN}]
volumes: [{name: data, persistentVolumeClaim: {claimName: data}}]
volumeMounts: [{name: data, mountPath: /mnt/data, readOnly: true}]
terminationGracePeriodSeconds: 25
keepFinishedPods: 1h
podSecurityContext: {runAsUser: 1000000, runAsGroup: null, fsGroup: null}
serviceAccountAnnotations: {role: reader}
podLabels: {team: research, app.kubernetes.io/name: must-not-break-the-selector}
podAnnotations: {note: "a: b"}
priorityClassName: system-cluster-critical
nodeSelector: {kubernetes.io/os: linux}
tolerations: [{key: spot, operator: Exists}]
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms: [{matchExpressions: [{key: spot, operator: Exists}]}]
