"""The ops in plain torch: what runs on the CPU, and what the kernels are checked against."""

from triton_ops.reference.pointwise import pointwise
from triton_ops.reference.topk import as_bits, topk

__all__ = ["as_bits", "pointwise", "topk"]
