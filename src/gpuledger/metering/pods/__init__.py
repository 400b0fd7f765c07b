"""What Kubernetes says of pods: their records, requests, ends and labels."""
