apiVersion: v2
name: gradcoord-training
description: A training job whose pods may be preempted, on a gradcoord coordinator
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.28.0-0"
