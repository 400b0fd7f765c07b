class BenchmarkError(Exception):
    """A run that gives no figure worth printing."""
