"""`sparse_matmul`, `gather_linear`, and the gradient of their table. Each one's derivatives need the other two."""

from triton_ops.ops.sparse_products import gather_linear, sparse_matmul, table_gradient  # noqa: F401
