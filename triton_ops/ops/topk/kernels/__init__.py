"""Top-k kernels, an algorithm a file, and the device functions that they share."""
