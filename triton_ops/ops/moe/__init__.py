"""A mixture of experts: `moe_route` chooses, and `moe_experts` runs the chosen experts as grouped GEMMs.

`moe_dispatch` and `moe_combine` are its first and last steps, for experts of another kind. `grouped_linear.py` has the
plain grouped GEMM and its weight's gradient, which have no public function.
"""
