"""A call of an elementwise op."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from triton_ops import reference
from triton_ops.configs.notation import TensorSpec
from triton_ops.ops.pointwise import calling
from triton_ops.ops.pointwise.derivatives import DERIVATIVES, widened
from triton_ops.ops.pointwise.table import OPS
from triton_ops.ops.pointwise.tuning import PointwiseCall
from triton_ops.perf import data, verify
from triton_ops.perf.subjects.base import Results, Subject

_ULPS = 2  # of `pow` and `atan2`
_GRADIENT_ULPS = 8  # those two, counted in a finer binade, and then the formula's own products

# Unlike the reference, these spend nothing on operands that torch refuses or leaves undefined.
_IN_TORCH: dict[str, Callable[..., Tensor]] = {
    "add_scaled": lambda a, b, alpha, **out: torch.add(a, b, alpha=alpha, **out),
    "sub_scaled": lambda a, b, alpha, **out: torch.sub(a, b, alpha=alpha, **out),
    "div_floor": partial(torch.div, rounding_mode="floor"),
    "div_trunc": partial(torch.div, rounding_mode="trunc"),
    "squared_difference": lambda a, b, **out: torch.square(a - b, **out),
    "pow_float32": lambda a, b, **out: torch.pow(widened(a), widened(b), **out),
    "atan2_float32": lambda a, b, **out: torch.atan2(widened(a), widened(b), **out),
    "log": lambda a, like, **out: torch.log(a.to(torch.result_type(a, like)), **out),
}


def _in_torch(name: str) -> Callable[..., Tensor]:
    if not name.startswith("select_"):
        return _IN_TORCH.get(name) or getattr(torch, name)
    condition = _in_torch(name.removeprefix("select_"))
    return lambda a, b, input, other, **out: torch.where(condition(a, b), input, other, **out)


class Elementwise(Subject):
    """Its inputs are the operands. A call with an `out` allocates that each time."""

    family = "elementwise"

    def __init__(self, call: PointwiseCall) -> None:
        self.call, self.results, self.elements = call, [call.result], math.prod(call.result.shape)
        self._op, self._in_torch = OPS[call.name], _in_torch(call.name)
        self._is_rounded = call.op in ("pow", "atan2") and call.result.dtype.is_floating_point
        if not call.out and call.name != "floor_divide":
            self.differentiated = [at for at in range(len(call.operands)) if self._has_checked_gradient(at)]

    def _has_checked_gradient(self, position: int) -> bool:
        """No tolerance suits a sum of rounded terms, which may cancel."""
        operand, name = self.call.operands[position], self._op.operands[position]
        if not isinstance(operand, TensorSpec) or name not in DERIVATIVES.get(self.call.name, ()):
            return False
        return operand.dtype.is_floating_point and not (self._is_rounded and operand.shape != self.results[0].shape)

    def make_inputs(self, kind: str, device: torch.device) -> list[Any]:
        inputs = [
            operand(2) if isinstance(operand, type) else data.filled(operand, kind, 0, device, seed)
            for seed, operand in enumerate(self.call.operands)
        ]
        if self.call.op == "pow" and isinstance(base := inputs[0], Tensor) and base.is_floating_point():
            data.without_repeats(base).abs_()  # or half of the results would be NaN
        return inputs

    def ours(self, *inputs: Any) -> Results:
        return (calling.call(self._op, inputs, self._out(inputs)),)

    def baseline(self, *inputs: Any) -> Results:
        out = {"out": self._out(inputs)} if self.call.out else {}  # `torch.where` takes no number with `out=None`
        return (self._in_torch(*inputs, **out),)

    def _out(self, inputs: tuple[Any, ...]) -> Tensor | None:
        return self.call.out and data.empty(self.call.out, next(x.device for x in inputs if isinstance(x, Tensor)))

    def expected(self, *inputs: Any) -> Results:
        name = self.call.name.removesuffix("_float32")  # what autocast makes of the op
        operands = inputs if name == self.call.name else map(widened, inputs)
        return (reference.pointwise(name, *operands).to(self.results[0].dtype),)

    def is_right(self, result: Tensor, expected: Tensor) -> bool:
        return verify.has_same_bits(result, expected) or verify.is_within_ulps(
            result, expected, _ULPS * self._is_rounded
        )

    def is_right_gradient(self, result: Tensor, expected: Tensor) -> bool:
        return verify.has_same_values(result, expected) or (
            self._is_rounded and verify.is_within_ulps(result, expected, _GRADIENT_ULPS)
        )
