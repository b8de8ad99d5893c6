"""`linear_topk`."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from triton_ops.core.entry import call
from triton_ops.core.gpu import Gpu
from triton_ops.core.op import one_of, rows, table
from triton_ops.core.plan import Plan
from triton_ops.core.registration import register
from triton_ops.core.tensors import TensorSpec, contiguous
from triton_ops.ops.common.matmul import autocast_dtype
from triton_ops.ops.sparse.base import Linear
from triton_ops.ops.sparse.configs import Scoring, ScoringConfig, choose_scoring_config, scoring_of
from triton_ops.ops.sparse.plan import plan_linear_topk
from triton_ops.ops.sparse.space import SCORINGS
from triton_ops.ops.topk.reference import topk
from triton_ops.ops.topk.topk import RANKINGS

_SCORES_AT_ONCE = 2**22  # in the reference, whose sort needs about 40 bytes for each


def linear_topk(
    input: Tensor,
    weight: Tensor,
    k: int,
    *,
    bias: Tensor | None = None,
    largest: bool = True,
    sorted: bool = True,
    by: str = "value",
) -> torch.return_types.topk:
    """`topk(F.linear(input, weight, bias), k)` as `(values, indices)`, without holding all the scores.

    It follows autocast and the TF32 setting. It ranks the scores as rounded to the result's dtype, in the order of
    `topk`, and returns those very scores. Its backward pass reads only the chosen rows of `weight`.

    Args:
        input: Floats of shape (..., d), in float16, bfloat16 or float32.
        weight: Floats of shape (n, d). Its gradient is dense.
        k: From 0 to n.
        bias: Floats of shape (n,).
        largest: Whether to take the largest scores rather than the smallest.
        sorted: True puts the best first. False gives the same scores in ascending index order.
        by: "value", or "abs" to rank by magnitude. The values keep their signs.
    """
    options = (k, largest, sorted, autocast_dtype(input), by)
    return torch.return_types.topk(call(LinearTopk, (input, weight, bias), options))


@register
class LinearTopk(Linear):
    input: TensorSpec = rows()
    weight: TensorSpec = table()
    bias: TensorSpec | None = table()
    k: int
    largest: bool = True
    sorted: bool = True
    autocast: torch.dtype | None = None
    by: str = one_of(*RANKINGS)

    name = "linear_topk"
    schema = (
        "(Tensor input, Tensor weight, Tensor? bias, SymInt k, bool largest=True, bool sorted=True,"
        ' ScalarType? autocast=None, str by="value") -> (Tensor values, Tensor indices)'
    )
    space, result_names = SCORINGS, ("values", "indices")

    def outputs(self) -> list[TensorSpec]:
        self.check_factors()
        return [contiguous(self.winners_shape(self.k), dtype) for dtype in (self.dtype, torch.int64)]

    def is_vacuous(self) -> bool:
        return 0 in self.result.shape

    def takes_config(self) -> bool:
        return self.weight.shape[1] > 0

    def reference(self, *operands: Any) -> Sequence[Tensor]:
        input, weight, bias = self.as_float32([x if x is None else x.detach() for x in operands])
        row_chunks = input.reshape(math.prod(self.leading), input.shape[-1]).split(
            max(_SCORES_AT_ONCE // len(weight), 1)
        )
        with torch.autocast(input.device.type, enabled=False):
            parts = [
                topk(linear(x, weight, bias).to(self.dtype), self.k, -1, self.largest, self.sorted, self.by)
                for x in row_chunks
            ]
        return tuple(torch.cat(each).reshape(self.result.shape).clone() for each in zip(*parts, strict=True))

    def problem(self, gpu: Gpu) -> Scoring:
        return scoring_of(self.dtype, self.input, self.weight, self.k, gpu, self.largest, self.sorted, by=self.by)

    def plan(self, problem: Scoring, config: ScoringConfig | None) -> Plan:
        return plan_linear_topk(self, problem, config or choose_scoring_config(problem))
