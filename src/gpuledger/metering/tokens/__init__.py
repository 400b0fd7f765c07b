"""Counts tokens from the samples of counters (rule 20)."""
