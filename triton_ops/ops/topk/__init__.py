"""Top-k. `op.py` has the function and its description, and the other files plan it."""
