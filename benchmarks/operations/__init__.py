"""Benchmarks of what runs beside the ledger: on nodes, in the monitoring stack and in certifications."""
