"""A mixture of experts. Each expert has a *run* of consecutive rows, and `offsets` has the end of each run."""
