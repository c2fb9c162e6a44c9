# The reference worker on 2 to 8 pods that may come and go.
#   helm install pool deploy/helm/training -f deploy/examples/elastic-pool.yaml --set image.repository=IMAGE
#   helm upgrade pool deploy/helm/training --reuse-values --set workers=6
kind: elastic
workers: 3
command:
  - gradcoord-worker
  - --data=/usr/share/common-licenses/GPL-3
  - --steps=100000
  - --min-workers=2
  - --max-workers=8
  - --checkpoint=/mnt/run/checkpoint
  - --log=/mnt/run/steps.jsonl
  - --timeout=600  # The coordinators too may have to wait for a node.
