"""Benchmarks of the questions that a ledger answers."""
