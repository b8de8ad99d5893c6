"""The built-in cases of the benchmark."""
