apiVersion: v2
name: stdio-box
description: Replicas of one stdio-box on PostgreSQL. Linted and validated; it has not run on a cluster.
type: application
version: 0.2.0
appVersion: "0.5.0"
kubeVersion: ">=1.27.0-0"
