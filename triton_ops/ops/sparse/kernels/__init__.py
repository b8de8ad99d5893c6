"""The kernels of the matmuls that choose or gather rows of a table."""
