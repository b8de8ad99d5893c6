"""`where`, `select` and the binary ops: a call goes from `primitives` through `lowering` and `planning` to a launch."""
