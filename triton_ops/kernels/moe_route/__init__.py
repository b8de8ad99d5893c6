"""The kernels of `moe_route`."""
