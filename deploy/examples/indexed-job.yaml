# The reference worker on three ranks, in the namespace of the release "gradcoord".
# Set `image` to your build of deploy/docker/worker-cpu.Dockerfile.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: indexed
spec:
  accessModes: [ReadWriteMany]  # All ranks share the checkpoint.
  resources:
    requests:
      storage: 1Gi
---
apiVersion: batch/v1
kind: Job
metadata:
  name: indexed
spec:
  completionMode: Indexed  # Gives each pod its rank, as JOB_COMPLETION_INDEX.
  completions: 3
  parallelism: 3
  backoffLimit: 12
  podFailurePolicy:
    rules:
      - action: Ignore  # Preemption and drains do not count against backoffLimit.
        onPodConditions:
          - type: DisruptionTarget
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: worker
          image: registry.example/gradcoord-worker
          command: [gradcoord-worker]
          args:
            - --data=/usr/share/common-licenses/GPL-3
            - --steps=200
            - --checkpoint=/mnt/run/checkpoint
            - --log=/mnt/run/steps.jsonl
            - --timeout=600  # Other pods may have to wait for a node.
          env:
            - name: GRADCOORD_ADDRESS
              value: gradcoord:7411
            - name: GRADCOORD_JOB
              value: indexed
            - name: GRADCOORD_WORLD_SIZE  # The same as `completions`.
              value: "3"
            - name: GRADCOORD_TOKEN
              valueFrom:
                secretKeyRef:
                  name: gradcoord
                  key: token
            - name: GRADCOORD_ALLOW_PLAINTEXT_TOKEN  # If the release has TLS, give its CA instead.
              value: "1"
          resources:
            requests:
              cpu: 500m
              memory: 256Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: run
              mountPath: /mnt/run
      volumes:
        - name: run
          persistentVolumeClaim:
            claimName: indexed
