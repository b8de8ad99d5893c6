"""An elementwise call as text. `--shape` is the result's, and an `--operand` describes each that is not like it."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Self

from triton_ops.core.checks import ELEMENTWISE_DTYPES, check_dtype
from triton_ops.core.tensors import OperandSpec, TensorSpec, contiguous, dtype_name
from triton_ops.ops.elementwise import reference
from triton_ops.ops.elementwise.calls import apply
from triton_ops.ops.elementwise.chain import Pointwise
from triton_ops.ops.elementwise.ir.derivatives import widened
from triton_ops.ops.elementwise.ir.inference import infer
from triton_ops.ops.elementwise.ir.primitives import PRIMITIVES, PUBLIC, Primitive
from triton_ops.tuning import data, verify
from triton_ops.tuning.case import OpCase
from triton_ops.tuning.notation import Flag, FlagValues, layout_of, parse_dtype, parse_tensor, parse_tensors, quoted

OPERAND = Flag("operand", "one that differs, such as b=8192 or b=pyfloat.", None)
_NUMBERS = {"pyfloat": float, "pyint": int, "pybool": bool}


def line_of(primitive: Primitive, operands: Sequence[OperandSpec], out: TensorSpec | None, result: TensorSpec) -> str:
    named = dict(zip(primitive.operands, operands, strict=True), **{"out": out} if out else {})
    for name, each in named.items():
        if isinstance(each, TensorSpec) and each.device != result.device:  # a 0-d CPU tensor is passed as a number
            named[name] = float if each.dtype.is_floating_point else bool if each.dtype == torch.bool else int
    tensors = [each for name, each in named.items() if isinstance(each, TensorSpec) and name != "condition"]
    usual = contiguous(result.shape, tensors[0].dtype if tensors else torch.float32)
    parts = [f"{primitive.name} --shape {layout_of(usual)} --dtype {dtype_name(usual.dtype)}"]
    for name, operand in named.items():
        if (text := _operand_text(operand, _usual_operand(name, usual))) or name == "out":
            parts.append(f"--operand {name}={text or layout_of(usual)}")
    return " ".join(parts)


def parse(name: str, given: FlagValues) -> Iterator[tuple[str, tuple[OperandSpec, ...], TensorSpec | None]]:
    """Yields each call's primitive, operands and `out`."""
    primitive, described = PUBLIC["select_gt" if name == "select" else name], {}
    for text in given.get("operand", ()):
        operand, equals, description = (part.strip() for part in text.partition("="))
        if not equals or operand not in (*primitive.operands, "out") or operand in described:
            names = ", ".join((*primitive.operands, "out"))
            raise ValueError(f"--operand must be NAME=TEXT, once for each of {names}, not {quoted(text)}")
        described[operand] = description
    for usual in parse_tensors(given):
        parsed = {each: _parse_operand(each, text, usual) for each, text in described.items()}
        operands = tuple(parsed.get(each) or _usual_operand(each, usual) for each in primitive.operands)
        result = infer(primitive, operands).result
        out = typed if isinstance(typed := parsed.get("out"), TensorSpec) else None
        for written in filter(None, (result, out)):
            check_dtype(primitive.function, "out", written.dtype, ELEMENTWISE_DTYPES)
            if written.shape != usual.shape:
                raise ValueError(
                    f"--shape {layout_of(usual)} must be the shape of the result, which is {list(written.shape)}"
                )
            if not torch.can_cast(result.dtype, written.dtype):
                raise ValueError(f"--operand out has dtype {written.dtype}, which cannot take a {result.dtype} result")
        yield primitive.name, operands, out


def _usual_operand(name: str, usual: TensorSpec) -> TensorSpec | type:
    """What an operand is when no `--operand` describes it."""
    if name == "alpha":
        return int
    return usual._replace(dtype=torch.bool) if name == "condition" else usual


def _operand_text(operand: TensorSpec | type, usual: TensorSpec | type) -> str:
    """Only what is unusual."""
    if isinstance(operand, type):
        return "" if operand is usual else f"py{operand.__name__}"
    parts = [layout_of(operand), dtype_name(operand.dtype)]
    usual_parts = [] if isinstance(usual, type) else [layout_of(usual), dtype_name(usual.dtype)]
    return ":".join(part for part in parts if part not in usual_parts)


def _parse_operand(name: str, text: str, usual: TensorSpec) -> TensorSpec | type:
    if text in _NUMBERS:
        if name in ("condition", "out"):
            raise ValueError(f"--operand {name} must be a tensor, not {text}")
        return _NUMBERS[text]
    if name == "alpha":
        raise ValueError(f"--operand alpha must be one of {', '.join(_NUMBERS)}, not {quoted(text)}")
    layout, _, dtype_text = (part.strip() for part in text.partition(":"))
    if layout[:1].isalpha() and not dtype_text:
        layout, dtype_text = layout_of(usual), layout
    flag, usual_dtype = f"--operand {name}", torch.bool if name == "condition" else usual.dtype
    return parse_tensor(flag, layout, parse_dtype(flag, dtype_text) if dtype_text else usual_dtype)


_ULPS = 2  # of `pow` and `atan2`
_GRADIENT_ULPS = 8  # those two, counted in a finer binade, and then the formula's own products


class PointwiseCase(OpCase, Pointwise):
    family, flags = "elementwise", (OPERAND,)

    @classmethod
    def from_flags(cls, name: str, given: FlagValues) -> list[Self]:
        return [cls(*fields) for fields in parse(name, given)]

    def __str__(self) -> str:
        return line_of(PRIMITIVES[self.primitive], self.operands, self.out, self.result)

    @property
    def elements(self) -> int:
        return math.prod(self.result.shape)

    @property
    def is_rounded(self) -> bool:
        return self.function in ("pow", "atan2") and self.result.dtype.is_floating_point

    @property
    def differentiated(self) -> Sequence[int]:
        """No tolerance suits a sum of rounded terms, which may cancel."""
        wanted = () if self.out or self.primitive == "floor_divide" else self.differentiable_positions(self.options)
        tensors = {
            at: x for at in wanted if isinstance(x := self.operands[at], TensorSpec) and x.dtype.is_floating_point
        }
        return [at for at, x in tensors.items() if x.shape == self.result.shape or not self.is_rounded]

    def make_inputs(self, kind: str, device: torch.device) -> list[Any]:
        numbered = enumerate(self.operands)
        inputs = [x(2) if isinstance(x, type) else data.filled(x, kind, 0, device, seed) for seed, x in numbered]
        if self.function == "pow" and isinstance(base := inputs[0], Tensor) and base.is_floating_point():
            data.without_repeats(base).abs_()  # or half of the results would be NaN
        return inputs

    def ours(self, *inputs: Any) -> Sequence[Tensor]:
        return (apply(self.primitive, inputs, **self._fresh_out(inputs)),)

    def baseline(self, *inputs: Any) -> Sequence[Tensor]:
        return (in_torch(self.primitive)(*inputs, **self._fresh_out(inputs)),)

    def _fresh_out(self, inputs: Sequence[Any]) -> dict[str, Tensor]:
        return {"out": self.out.empty(next(x.device for x in inputs if isinstance(x, Tensor)))} if self.out else {}

    def expected(self, *inputs: Any) -> Sequence[Tensor]:
        return (reference.pointwise(self.primitive, *inputs).to(self.result.dtype),)

    def is_right(self, result: Tensor, expected: Tensor) -> bool:
        return verify.has_same_bits(result, expected) or verify.is_within_ulps(
            result, expected, _ULPS * self.is_rounded
        )

    def is_right_gradient(self, result: Tensor, expected: Tensor) -> bool:
        is_near = self.is_rounded and verify.is_within_ulps(result, expected, _GRADIENT_ULPS)
        return is_near or verify.has_same_values(result, expected)


# Unlike the reference, these spend nothing on operands that torch refuses or leaves undefined.
_IN_TORCH: dict[str, Callable[..., torch.Tensor]] = {
    "add_scaled": lambda a, b, alpha, **out: torch.add(a, b, alpha=alpha, **out),
    "sub_scaled": lambda a, b, alpha, **out: torch.sub(a, b, alpha=alpha, **out),
    "div_floor": partial(torch.div, rounding_mode="floor"),
    "div_trunc": partial(torch.div, rounding_mode="trunc"),
    "squared_difference": lambda a, b, **out: torch.square(a - b, **out),
    "pow_float32": lambda a, b, **out: torch.pow(widened(a), widened(b), **out),
    "atan2_float32": lambda a, b, **out: torch.atan2(widened(a), widened(b), **out),
    "log": lambda a, like, **out: torch.log(a.to(torch.result_type(a, like)), **out),
}


def in_torch(name: str) -> Callable[..., torch.Tensor]:
    if not name.startswith("select_"):
        return _IN_TORCH.get(name) or getattr(torch, name)
    condition = in_torch(name.removeprefix("select_"))
    return lambda a, b, input, other, **out: torch.where(condition(a, b), input, other, **out)
