"""Matmuls that choose a table's rows, or read only chosen ones.

`linear_topk` and `linear_batch_topk` choose, and `sparse_matmul` and `gather_linear` read. `ragged_plan.py` has the
launches that make and read ragged slots.
"""
