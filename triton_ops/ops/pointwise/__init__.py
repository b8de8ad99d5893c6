"""`where`, `select` and the binary ops: a call goes from `table` through `lowering` and `planning` to a launch."""
