# PyTorch on two pods, in the namespace of the release "gradcoord". torchrun's agents meet through
# the coordinator, so no pod needs a fixed name. Set `image` to your build of a worker's Dockerfile
# with --target torch.
apiVersion: v1
kind: ConfigMap
metadata:
  name: torchrun
data:
  train.py: |
    import torch
    import torch.distributed as dist

    import gradcoord.torch

    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    stepper = gradcoord.torch.Stepper(model, max_norm=1.0)
    for step in range(1, 51):
        for x in stepper.window([torch.randn(16, 8)]):
            errors = model(x) - x.sum(1, keepdim=True)
            stepper.backward(errors.square().sum(), len(x))
        result = stepper.finish()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step} loss {result.loss} weight {result.weight}")
    dist.destroy_process_group()
---
apiVersion: batch/v1
kind: Job
metadata:
  name: torchrun
spec:
  parallelism: 2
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
        - name: agent
          image: registry.example/gradcoord-torch
          command: [torchrun]
          args:
            - --nnodes=2:4
            - --nproc-per-node=1
            - --max-restarts=3
            - --rdzv-backend=gradcoord
            - --rdzv-endpoint=gradcoord:7411
            - --rdzv-id=torchrun
            - --local-addr=$(POD_IP)
            - /mnt/code/train.py
          env:
            - name: POD_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
            - name: GRADCOORD_TOKEN
              valueFrom:
                secretKeyRef:
                  name: gradcoord
                  key: token
            - name: GRADCOORD_ALLOW_PLAINTEXT_TOKEN  # If the release has TLS, give its CA instead.
              value: "1"
          resources:
            requests:
              cpu: "1"
              memory: 2Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: code
              mountPath: /mnt/code
            - name: scratch
              mountPath: /tmp
      volumes:
        - name: code
          configMap:
            name: torchrun
        - name: scratch
          emptyDir: {}
