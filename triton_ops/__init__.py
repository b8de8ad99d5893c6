"""Triton kernels for choosing things on a GPU."""

import sys as _sys
import typing as _typing

from triton_ops.integrations.override import disable, enable
from triton_ops.integrations.transformers import register_with_transformers
from triton_ops.integrations.transformers.patch import Patched, patch
from triton_ops.ops.attention.sparse_attention import Attention, sparse_attention
from triton_ops.ops.elementwise import chain as _chain  # noqa: F401
from triton_ops.ops.elementwise.binary import (
    Opcode,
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
from triton_ops.ops.elementwise.fuse import fuse
from triton_ops.ops.head.base import LogProbs
from triton_ops.ops.head.cross_entropy import linear_cross_entropy
from triton_ops.ops.head.linear_log_softmax import linear_gather_log_softmax, linear_topk_log_softmax
from triton_ops.ops.head.log_softmax import gather_log_softmax, topk_log_softmax
from triton_ops.ops.indexer.indexer_topk import ChosenKeys, indexer_topk
from triton_ops.ops.moe.moe_combine import moe_combine
from triton_ops.ops.moe.moe_dispatch import Dispatch, moe_dispatch
from triton_ops.ops.moe.moe_experts import moe_experts
from triton_ops.ops.moe.moe_route import Routing, moe_route
from triton_ops.ops.sparse import table_gradient as _table_gradient  # noqa: F401
from triton_ops.ops.sparse.gather_linear import gather_linear
from triton_ops.ops.sparse.linear_batch_topk import Ragged, linear_batch_topk
from triton_ops.ops.sparse.linear_topk import linear_topk
from triton_ops.ops.sparse.sparse_matmul import sparse_matmul
from triton_ops.ops.thresholds.kthvalue import kthvalue, median, nanmedian
from triton_ops.ops.thresholds.quantile import nanquantile, quantile
from triton_ops.ops.thresholds.top_p_mask import top_p_mask
from triton_ops.ops.thresholds.topk_mask import topk_mask
from triton_ops.ops.topk.in_top_k import in_top_k
from triton_ops.ops.topk.topk import topk
from triton_ops.tuning.calls import pin_config
from triton_ops.tuning.lookup import ConfigWarning
from triton_ops.tuning.shape_list import record_shapes

__version__ = "0.2.0"
__all__ = [
    "Attention",
    "ChosenKeys",
    "ConfigWarning",
    "Dispatch",
    "LogProbs",
    "Opcode",
    "Patched",
    "Ragged",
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
    "indexer_topk",
    "kthvalue",
    "le",
    "linear_batch_topk",
    "linear_cross_entropy",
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
    "nanmedian",
    "nanquantile",
    "ne",
    "patch",
    "pin_config",
    "pow",
    "quantile",
    "record_shapes",
    "register_with_transformers",
    "remainder",
    "select",
    "sparse_attention",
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
    from triton_ops.ops.elementwise.fuse import fused_by_name as __getattr__  # noqa: F401

for _name in __all__:
    globals()[_name].__module__ = __name__  # which is all that a pickle will know of where it is defined

# Pickles of versions up to 0.2.0 name these modules instead.
_FORMER_MODULES = """
configs.lookup configs.shape_list integrations.override integrations.transformers ops.chain.api ops.elementwise.api
ops.elementwise.opcode ops.fuse.api ops.fused.api ops.in_top_k ops.linear_log_softmax.op ops.linear_topk.op
ops.log_softmax.op ops.log_softmax.softmax ops.moe_experts.block ops.moe_experts.combine ops.moe_experts.dispatch
ops.moe_route.op ops.pointwise.api ops.pointwise.opcode ops.sparse_products.gather_linear
ops.sparse_products.sparse_matmul ops.thresholds.kthvalue ops.thresholds.quantile ops.top_p_mask.op ops.topk.api
ops.topk.op ops.topk_mask ops.tuning tuning.calls tuning.lookup tuning.shape_list
"""
for _name in _FORMER_MODULES.split():
    for _module in (_name, _name.rpartition(".")[0]):
        _sys.modules.setdefault(f"{__name__}.{_module}", _sys.modules[__name__])
