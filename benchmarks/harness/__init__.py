"""What all benchmarks use to run, check and print."""
