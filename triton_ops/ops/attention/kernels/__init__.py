"""The kernels of sparse attention."""
