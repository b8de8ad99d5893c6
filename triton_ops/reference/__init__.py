"""The ops in plain torch: what runs on the CPU, and what the kernels are checked against."""

from triton_ops.reference.fused import (
    gather_log_softmax,
    in_top_k,
    keep,
    log_softmax_backward,
    route_backward,
    route_scores,
    scores_of,
    topk_mask,
)
from triton_ops.reference.pointwise import pointwise
from triton_ops.reference.topk import as_bits, signed_like, topk, unfilled_value

__all__ = [
    "as_bits",
    "gather_log_softmax",
    "in_top_k",
    "keep",
    "log_softmax_backward",
    "pointwise",
    "route_backward",
    "route_scores",
    "scores_of",
    "signed_like",
    "topk",
    "topk_mask",
    "unfilled_value",
]
