"""The elementwise engine: two kernels that evaluate any expression, and the device functions of the ops."""
