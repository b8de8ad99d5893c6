"""The kernels of the log-softmax ops."""
