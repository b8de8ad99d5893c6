"""`linear_batch_topk`."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from triton_ops.core.compat import require
from triton_ops.core.entry import call
from triton_ops.core.gpu import Gpu
from triton_ops.core.op import rows, table
from triton_ops.core.plan import Plan
from triton_ops.core.registration import register
from triton_ops.core.tensors import TensorSpec, contiguous, matrix_rows, packed_rows
from triton_ops.device.keys import Order
from triton_ops.ops.common.matmul import autocast_dtype
from triton_ops.ops.sparse.base import Linear
from triton_ops.ops.sparse.ragged_plan import plan_batch_topk
from triton_ops.ops.topk.configs import Config
from triton_ops.ops.topk.heuristic import choose_config
from triton_ops.ops.topk.problem import Selection
from triton_ops.ops.topk.reference import topk
from triton_ops.ops.topk.space import TOPK


class Ragged(NamedTuple):
    """A different number of slots for each row, in the form that `sparse_matmul` takes with `offsets`.

    Attributes:
        values: The slots of all rows, one row after another.
        indices: Each slot's column, as int64. They ascend within a row.
        offsets: int32, with the leading shape of the input. Each is the end of its row's slots.
    """

    values: Tensor
    indices: Tensor
    offsets: Tensor


def linear_batch_topk(input: Tensor, weight: Tensor, k: int, *, bias: Tensor | None = None) -> Ragged:
    """The `k` times rows best of all the scores `F.linear(input, weight, bias)`, however they fall over the rows.

    It follows autocast and the TF32 setting. It ranks the scores as rounded to the result's dtype, in the order of
    `topk` on all of them flattened. Only its forward pass holds them, and its backward pass reads only the chosen rows
    of `weight`.

    Args:
        input: Floats of shape (..., d), in float16, bfloat16 or float32.
        weight: Floats of shape (n, d). Its gradient is dense.
        k: How many a row keeps on average, from 0 to n.
        bias: Floats of shape (n,).
    """
    return Ragged(*call(LinearBatchTopk, (input, weight, bias), (k, autocast_dtype(input))))


@register
class LinearBatchTopk(Linear):
    input: TensorSpec = rows()
    weight: TensorSpec = table()
    bias: TensorSpec | None = table()
    k: int
    autocast: torch.dtype | None = None

    name = "linear_batch_topk"
    schema = (
        "(Tensor input, Tensor weight, Tensor? bias, SymInt k, ScalarType? autocast=None)"
        " -> (Tensor values, Tensor indices, Tensor offsets)"
    )
    space, result_names, mixes_rows = TOPK, Ragged._fields, True

    def outputs(self) -> list[TensorSpec]:
        self.check_factors()
        slots = math.prod(self.winners_shape(self.k))
        require(slots < 2**31, lambda: f"{self.name}: k = {self.k} keeps {slots} scores, and the limit is 2**31 - 1")
        return [
            contiguous([slots], self.dtype),
            contiguous([slots], torch.int64),
            contiguous(self.leading, torch.int32),
        ]

    def is_vacuous(self) -> bool:
        return 0 in self.result.shape

    def reference(self, *operands: Any) -> Sequence[Tensor]:
        input, weight, bias = self.as_float32([x if x is None else x.detach() for x in operands])
        with torch.autocast(input.device.type, enabled=False):
            scores = linear(input, weight, bias).to(self.dtype).flatten()
        values, winners = topk(scores, self.result.shape[0], -1, True, False)
        ends = torch.arange(len(weight), len(scores) + 1, len(weight), device=input.device)
        return (
            values,
            winners % len(weight),
            torch.searchsorted(winners, ends, out_int32=True).view(self.leading).clone(),
        )

    def problem(self, gpu: Gpu) -> Selection:
        scores = matrix_rows(1, math.prod(self.leading) * self.weight.shape[0], self.dtype)
        return Selection(self.dtype, scores, packed_rows(1, self.result.shape[0]), Order(), False, gpu.multiprocessors)

    def plan(self, problem: Selection, config: Config | None) -> Plan:
        return plan_batch_topk(self, problem, config or choose_config(problem))
