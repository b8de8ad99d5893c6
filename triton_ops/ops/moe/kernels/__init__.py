"""The kernels of the router and the experts. Each expert has a *run* of consecutive rows, which ends at its offset."""
