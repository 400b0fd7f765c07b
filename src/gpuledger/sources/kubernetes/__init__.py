"""Reads the Kubernetes API server, whose objects become the facts of kube-state-metrics, with exact times."""
