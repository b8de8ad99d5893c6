"""The `triton-ops` command, and the benchmark, reports and profiler behind it."""
