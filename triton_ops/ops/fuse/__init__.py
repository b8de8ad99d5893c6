"""`fuse`: a function is traced into a `Program` of elementwise ops, which the engine of `pointwise` runs as one."""
