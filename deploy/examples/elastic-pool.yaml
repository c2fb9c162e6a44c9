# The reference worker on 2 to 8 pods that may come and go, in the namespace of the release
# "gradcoord". Set `image` to your build of deploy/docker/worker-cpu.Dockerfile. To resize it:
#   kubectl patch job pool -p '{"spec": {"parallelism": 6}}'
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: pool
spec:
  accessModes: [ReadWriteMany]  # All ranks share the checkpoint.
  resources:
    requests:
      storage: 1Gi
---
apiVersion: batch/v1
kind: Job
metadata:
  name: pool
spec:
  parallelism: 3  # With no `completions`, pods are replaced until one succeeds.
  backoffLimit: 100
  podFailurePolicy:
    rules:
      - action: Ignore  # Preemption and drains do not count against backoffLimit.
        onPodConditions:
          - type: DisruptionTarget
  template:
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 60  # Time to finish a step and leave.
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: worker
          image: registry.example/gradcoord-worker
          # A worker that leaves on SIGTERM exits with 0, which the Job would take for the end.
          command:
            - sh
            - -c
            - trap 'kill $!; wait; exit 143' TERM; gradcoord-worker "$@" & wait $!
            - sh
          args:
            - --data=/usr/share/common-licenses/GPL-3
            - --steps=100000
            - --min-workers=2
            - --max-workers=8
            - --checkpoint=/mnt/run/checkpoint
            - --log=/mnt/run/steps.jsonl
            - --timeout=600  # Other pods may have to wait for a node.
          env:
            - name: GRADCOORD_ADDRESS
              value: gradcoord:7411
            - name: GRADCOORD_JOB
              value: pool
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
            claimName: pool
