apiVersion: v2
name: providerfs
description: One bounded Terraform plugin cache on each node, for all its pods
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.25.0-0"
keywords: [terraform, opentofu, cache]
