"""Matmuls that choose a table's rows, or read only chosen ones: `linear_topk`, `sparse_matmul`, `gather_linear`."""
