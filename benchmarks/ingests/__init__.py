"""Benchmarks of reading and storing evidence."""
