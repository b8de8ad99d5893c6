"""The kernels of top-k attention."""
