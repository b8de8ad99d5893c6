"""The built-in cases of the benchmark, a module for each family of ops."""
