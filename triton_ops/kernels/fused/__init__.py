"""The kernels of the training ops, an op a file."""
