"""The baseline of queries: DuckDB alone sums hourly usage files by one column. It runs as a process of its own."""

import sys

import duckdb

# Held, active, busy and effective time, and energy. A report also sums the time in which each was measured.
_SUMS = ("time_us", "active_us", "activity_us", "occupancy_us", "energy_joules")

if __name__ == "__main__":
    column, *paths = sys.argv[1:]
    sums = ", ".join(f"sum({name})" for name in _SUMS)
    print(duckdb.sql(f"SELECT {column}, {sums} FROM read_parquet({paths}) WHERE status = 'held' GROUP BY 1").fetchall())
