"""`linear_topk`."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from triton_ops.core.device import Gpu
from triton_ops.core.entry import call
from triton_ops.core.op import Operands, Saved, rows, table
from triton_ops.core.plan import Plan
from triton_ops.core.registration import register
from triton_ops.core.tensors import TensorSpec, contiguous
from triton_ops.ops.linear_topk.planning import plan_linear_topk
from triton_ops.ops.linear_topk.space import SCORINGS, Config, Scoring, choose_config, scoring_of
from triton_ops.ops.products import TABLE_WORDS, TRANSPOSED, autocast_dtype, table_from
from triton_ops.ops.sparse_products.derivatives import Linear
from triton_ops.ops.sparse_products.reference import gather_linear
from triton_ops.ops.topk.op import SMALLEST, UNSORTED
from triton_ops.ops.topk.reference import topk
from triton_ops.tuning import data, verify
from triton_ops.tuning.notation import BIAS

_SCORES_AT_ONCE = 2**22  # in the reference, whose sort needs about 40 bytes for each


def linear_topk(
    input: Tensor, weight: Tensor, k: int, *, bias: Tensor | None = None, largest: bool = True, sorted: bool = True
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
    """
    return torch.return_types.topk(call(LinearTopk, (input, weight, bias), (k, largest, sorted, autocast_dtype(input))))


@register
class LinearTopk(Linear):
    input: TensorSpec = rows()
    weight: TensorSpec = table()
    bias: TensorSpec | None = table()
    k: int
    largest: bool = True
    sorted: bool = True
    autocast: torch.dtype | None = None

    name = "linear_topk"
    schema = (
        "(Tensor input, Tensor weight, Tensor? bias, SymInt k, bool largest=True, bool sorted=True,"
        " ScalarType? autocast=None) -> (Tensor values, Tensor indices)"
    )
    space, depends_on_data, words = SCORINGS, True, (*TABLE_WORDS, TRANSPOSED, BIAS, SMALLEST, UNSORTED)

    def outputs(self) -> list[TensorSpec]:
        self.check_factors()
        return [contiguous(self.winners_shape(self.k), dtype) for dtype in (self.dtype, torch.int64)]

    def is_vacuous(self) -> bool:
        return 0 in self.result.shape

    def takes_config(self) -> bool:
        return self.weight.shape[1] > 0

    def reference(self, *operands: Any) -> Sequence[Tensor]:
        input, weight, bias = self.as_float32([x if x is None else x.detach() for x in operands])
        bands = input.reshape(self.shown.shape).split(max(_SCORES_AT_ONCE // len(weight), 1))
        with torch.autocast(input.device.type, enabled=False):
            parts = [topk(linear(x, weight, bias).to(self.dtype), self.k, -1, self.largest, self.sorted) for x in bands]
        return tuple(torch.cat(each).reshape(self.result.shape).clone() for each in zip(*parts, strict=True))

    def problem(self, gpu: Gpu) -> Scoring:
        return scoring_of(self.dtype, self.input, self.weight, self.k, gpu, self.largest, self.sorted)

    def plan(self, problem: Scoring, config: Config | None) -> Plan:
        return plan_linear_topk(problem, config or choose_config(problem), self.input, self.weight, self.bias)

    def saved(self, operands: Operands, results: Sequence[Any]) -> Saved:
        return self.saved_with(operands, results[1])

    def backward(self, saved: Sequence[Any], grads: Sequence[Any]) -> Sequence[Tensor | None]:
        return self.gradients(saved, grads[0])

    def jvp(self, saved: Sequence[Any], tangents: Sequence[Any]) -> Sequence[Tensor]:
        return (self.tangent(saved, *tangents),)

    @classmethod
    def from_words(cls, first: TensorSpec, **fields: Any) -> "LinearTopk":
        has_bias, *options = (fields.pop(name) for name in ("bias", "k", "largest", "sorted"))
        weight, autocast = table_from(first, **fields)
        bias = contiguous(weight.shape[:1], weight.dtype) if has_bias else None
        return cls(first, weight, bias, *options, autocast=autocast)  # type: ignore[misc]

    @property
    def elements(self) -> int:
        return max(super().elements, math.prod(self.leading) * self.weight.shape[0])

    def make_inputs(self, kind: str, device: torch.device) -> list[Any]:
        """The kind of data is the weight's, from row to row. The scores are exact, so only one result is right."""
        kinds, specs = (data.USUAL_DATA, kind, data.USUAL_DATA), (self.input, self.weight, self.bias)
        inputs = [x and data.filled(x, kinds[at], 0, device, seed=at) for at, x in enumerate(specs)]
        return [x if x is None else data.for_exact_products(x, self.weight.shape[1]) for x in inputs]

    def baseline(self, *inputs: Any) -> Sequence[Tensor]:
        input, weight, bias = inputs[0], inputs[1].to(self.dtype), inputs[2].to(self.dtype) if self.bias else None
        return linear(input, weight, bias).topk(self.k, -1, self.largest, self.sorted)

    def expected(self, *inputs: Any) -> Sequence[Tensor]:
        values, indices = self.reference(*inputs)
        if inputs[1].requires_grad:  # the reference copies bits, which have no gradient
            input, weight, bias = self.as_float32(inputs)
            values = gather_linear(input, weight, indices, bias, torch.float32).to(self.dtype)
        return values, indices

    def is_right(self, result: Tensor, expected: Tensor) -> bool:
        return verify.has_same_values(result, expected)
