apiVersion: v2
name: gradcoord
description: A coordinator for many distributed training jobs, with a standby
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.27.0-0"
