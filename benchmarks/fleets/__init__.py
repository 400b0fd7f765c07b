"""The generated fleets and ledgers that the benchmarks read."""
