"""Triton kernels for choosing things on a GPU."""

import sys as _sys
import typing as _typing

from triton_ops.integrations.override import disable, enable
from triton_ops.integrations.transformers import register_with_transformers
from triton_ops.ops.elementwise.api import (
    add,
    atan2,
    binary,
    bitwise_and,
    bitwise_left_shift,
    bitwise_or,
    bitwise_right_shift,
    bitwise_xor,
    div,
    eq,
    floor_divide,
    fmax,
    fmin,
    fmod,
    ge,
    gt,
    le,
    logical_and,
    logical_or,
    logical_xor,
    lt,
    maximum,
    minimum,
    mul,
    ne,
    pow,
    remainder,
    select,
    squared_difference,
    sub,
    where,
)
from triton_ops.ops.elementwise.opcode import Opcode
from triton_ops.ops.fuse.api import fuse
from triton_ops.ops.in_top_k import in_top_k
from triton_ops.ops.linear_log_softmax.op import linear_gather_log_softmax, linear_topk_log_softmax
from triton_ops.ops.linear_topk.op import linear_topk
from triton_ops.ops.log_softmax.op import gather_log_softmax, topk_log_softmax
from triton_ops.ops.log_softmax.softmax import LogProbs
from triton_ops.ops.moe_experts.block import moe_experts
from triton_ops.ops.moe_experts.combine import moe_combine
from triton_ops.ops.moe_experts.dispatch import Dispatch, moe_dispatch
from triton_ops.ops.moe_route.op import Routing, moe_route
from triton_ops.ops.sparse_products.gather_linear import gather_linear
from triton_ops.ops.sparse_products.sparse_matmul import sparse_matmul
from triton_ops.ops.thresholds.kthvalue import kthvalue, median
from triton_ops.ops.thresholds.quantile import quantile
from triton_ops.ops.top_p_mask.op import top_p_mask
from triton_ops.ops.topk.op import topk
from triton_ops.ops.topk_mask import topk_mask
from triton_ops.tuning.calls import pin_config
from triton_ops.tuning.lookup import ConfigWarning
from triton_ops.tuning.shape_list import record_shapes

__version__ = "0.2.0"
__all__ = [
    "ConfigWarning",
    "Dispatch",
    "LogProbs",
    "Opcode",
    "Routing",
    "add",
    "atan2",
    "binary",
    "bitwise_and",
    "bitwise_left_shift",
    "bitwise_or",
    "bitwise_right_shift",
    "bitwise_xor",
    "disable",
    "div",
    "enable",
    "eq",
    "floor_divide",
    "fmax",
    "fmin",
    "fmod",
    "fuse",
    "gather_linear",
    "gather_log_softmax",
    "ge",
    "gt",
    "in_top_k",
    "kthvalue",
    "le",
    "linear_gather_log_softmax",
    "linear_topk",
    "linear_topk_log_softmax",
    "logical_and",
    "logical_or",
    "logical_xor",
    "lt",
    "maximum",
    "median",
    "minimum",
    "moe_combine",
    "moe_dispatch",
    "moe_experts",
    "moe_route",
    "mul",
    "ne",
    "pin_config",
    "pow",
    "quantile",
    "record_shapes",
    "register_with_transformers",
    "remainder",
    "select",
    "sparse_matmul",
    "squared_difference",
    "sub",
    "top_p_mask",
    "topk",
    "topk_log_softmax",
    "topk_mask",
    "where",
]

if not _typing.TYPE_CHECKING:  # or a type checker would accept any name in this module
    from triton_ops.ops.fuse.api import fused_by_name as __getattr__  # noqa: F401

# A pickle names the module that defined a class or a function when it was written.
_FORMER_MODULES = """configs configs.lookup configs.shape_list ops.chain ops.chain.api ops.fused ops.fused.api
ops.pointwise ops.pointwise.api ops.pointwise.opcode ops.topk.api ops.tuning"""
for _name in _FORMER_MODULES.split():
    _sys.modules[f"{__name__}.{_name}"] = _sys.modules[__name__]
