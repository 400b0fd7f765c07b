"""Runs the Certification objects of a Kubernetes cluster with the engine, and shows the results in their status."""
