"""The matmuls that choose rows of a table, or read only chosen ones: `linear_topk`, `sparse_matmul` and
`gather_linear`.

`table_gradient` has no public function, and gives the gradient of their table.
"""
