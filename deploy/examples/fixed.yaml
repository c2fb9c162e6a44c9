# The reference worker on three ranks. When one is preempted, the others wait for its replacement.
#   helm install fixed deploy/helm/training -f deploy/examples/fixed.yaml --set image.repository=IMAGE
kind: fixed
workers: 3
command:
  - gradcoord-worker
  - --data=/usr/share/common-licenses/GPL-3
  - --steps=200
  - --checkpoint=/mnt/run/checkpoint
  - --log=/mnt/run/steps.jsonl
  - --timeout=600  # A pod may have to wait for a node.
