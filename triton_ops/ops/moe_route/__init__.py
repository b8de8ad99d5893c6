"""The router of a mixture of experts. `op.py` has the function and its description."""
