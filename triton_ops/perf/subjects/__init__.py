"""What sweeps and the benchmark know of each op: inputs for it, its right results, and the torch code it replaces."""

from collections.abc import Callable
from typing import Any

from triton_ops.configs.space import Call
from triton_ops.perf.subjects import training
from triton_ops.perf.subjects.base import Subject
from triton_ops.perf.subjects.elementwise import Elementwise
from triton_ops.perf.subjects.topk import Topk

_BY_OP: dict[str, Callable[[Any], Subject]] = {
    "topk": Topk,
    "topk_mask": training.Mask,
    "in_top_k": training.InTopK,
    "topk_log_softmax": training.TopkLogSoftmax,
    "gather_log_softmax": training.GatherLogSoftmax,
    "moe_route": training.Route,
}


def subject_of(call: Call) -> Subject:
    return _BY_OP.get(call.op, Elementwise)(call)
