"""From an op and its operands to an expression that rounds exactly where eager torch does.

By default both operands are converted to their common dtype, widened for the arithmetic, and the result is rounded
back. The functions below are torch's departures from that. Some hold on a GPU only; the interpreter follows the CPU.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from triton_ops.device import portable, unary
from triton_ops.ops.elementwise.ir.values import Tier, Value, apply, cast, common_dtype, compute_dtype
from triton_ops.ops.elementwise.kernels import functions, power

HALF_DTYPES = (torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Context:
    function: str  # for messages
    on_gpu: bool


Lowering = Callable[..., Value]  # takes a Context and the operands
Typing = Callable[..., torch.dtype]  # the dtype in which the operands meet, if the op takes them


def any_dtype(context: Context, *operands: Value) -> torch.dtype:
    return common_dtype(*operands)


def as_float(context: Context, *operands: Value) -> torch.dtype:
    dtype = common_dtype(*operands)
    return dtype if dtype.is_floating_point else torch.get_default_dtype()


def only_float(context: Context, a: Value, *numbers: Value) -> torch.dtype:
    if not a.dtype.is_floating_point:
        raise NotImplementedError(
            f"{context.function}: the operand has dtype {a.dtype}; cast it first, as in x.float()"
        )
    return a.dtype


def not_bool(context: Context, *operands: Value) -> torch.dtype:
    if (dtype := common_dtype(*operands)) == torch.bool:
        culprits = "both operands are" if len(operands) == 2 else "the operand is"
        raise NotImplementedError(f"{context.function}: {culprits} bool; cast first, as in x.to(torch.int32)")
    return dtype


def neither_bool(context: Context, a: Value, b: Value) -> torch.dtype:
    if torch.bool in (a.dtype, b.dtype):
        culprit = "a" if a.dtype == torch.bool else "b"
        raise NotImplementedError(f"{context.function}: {culprit} is bool, which cannot be subtracted; use logical_xor")
    return common_dtype(a, b)


def not_float(context: Context, a: Value, b: Value) -> torch.dtype:
    for name, value in (("a", a), ("b", b)):
        if value.dtype.is_floating_point:
            cast_to_make = f"int({name})" if value.tier == Tier.PYTHON_NUMBER else f"{name}.to(torch.int32)"
            raise NotImplementedError(f"{context.function}: {name} is a float; cast it first, as in {cast_to_make}")
    return common_dtype(a, b)


def integers(context: Context, a: Value, b: Value) -> torch.dtype:
    not_float(context, a, b)
    return not_bool(context, a, b)


def _rounded(value: Value, dtype: torch.dtype, **encoding: Any) -> Value:
    return cast(cast(value, dtype, **encoding), compute_dtype(dtype))


def _unrounded_if(condition: bool, value: Value, dtype: torch.dtype, **encoding: Any) -> Value:
    """Some of torch's kernels keep a scalar in float32 beside a 16-bit tensor."""
    return _rounded(value, torch.float32 if condition and dtype in HALF_DTYPES else dtype, **encoding)


def _parameter_dtype(context: Context, dtype: torch.dtype) -> torch.dtype:
    """What `alpha` or a bound must fit in."""
    return torch.float32 if context.on_gpu and dtype in HALF_DTYPES else dtype


def _kept_on_cpu(context: Context, b: Value) -> bool:
    return not context.on_gpu and b.tier != Tier.TENSOR


def plain(function: Any, typing: Typing = any_dtype) -> Lowering:
    def lower(context: Context, *operands: Value) -> Value:
        dtype = typing(context, *operands)
        return cast(apply(function, *(_rounded(each, dtype) for each in operands)), dtype)

    return lower


def predicate(function: Any) -> Lowering:
    def lower(context: Context, a: Value, b: Value) -> Value:
        dtype = common_dtype(a, b)
        return apply(function, _rounded(a, dtype), _rounded(b, dtype), dtype=torch.bool)

    return lower


def summed(subtract: bool) -> Lowering:
    def lower(context: Context, a: Value, b: Value, alpha: Value | None = None) -> Value:
        dtype = (neither_bool if subtract else any_dtype)(context, a, b)
        terms = [_unrounded_if(context.on_gpu and term.on_host, term, dtype) for term in (a, b)]
        if alpha is None:
            return cast(apply(functions.sub if subtract else functions.add, *terms), dtype)
        if alpha.tier != Tier.PYTHON_NUMBER:
            raise TypeError(f"{context.function}: alpha must be a number")
        if alpha.dtype == torch.bool and dtype != torch.bool:
            raise RuntimeError(f"{context.function}: alpha is a bool, which needs a bool result, not {dtype}")
        if alpha.dtype.is_floating_point and not dtype.is_floating_point:
            raise RuntimeError(f"{context.function}: alpha is a float, which needs a float result, not {dtype}")
        fits = _parameter_dtype(context, dtype)
        return cast(apply(functions.add_scaled, *terms, _rounded(alpha, fits, fits=fits, negate=subtract)), dtype)

    return lower


def mul(context: Context, a: Value, b: Value) -> Value:
    dtype = common_dtype(a, b)
    a = _unrounded_if(context.on_gpu and a.on_host, a, dtype)
    return cast(apply(functions.mul, a, _unrounded_if(b.on_host or _kept_on_cpu(context, b), b, dtype)), dtype)


def squared_difference(context: Context, a: Value, b: Value) -> Value:
    difference = summed(subtract=True)(context, a, b)
    return plain(functions.mul)(context, difference, difference)


def div(context: Context, a: Value, b: Value) -> Value:
    dtype = as_float(context, a, b)
    if context.on_gpu and b.on_host:
        return cast(apply(functions.mul, _rounded(a, dtype), cast(b, compute_dtype(dtype), invert=True)), dtype)
    return cast(apply(unary.div, _rounded(a, dtype), _unrounded_if(_kept_on_cpu(context, b), b, dtype)), dtype)


def rounded_div(on_gpu: Any, by_number: Any, on_cpu: Any) -> Lowering:
    """On a GPU, a float is divided by a number as a product with its reciprocal."""

    def lower(context: Context, a: Value, b: Value) -> Value:
        dtype, kept = not_bool(context, a, b), _kept_on_cpu(context, b)
        chosen = (by_number if b.on_host and dtype.is_floating_point else on_gpu) if context.on_gpu else on_cpu
        operands = _rounded(a, dtype), _unrounded_if(kept or b.on_host, b, dtype)
        return cast(apply(chosen, *operands, constant=compute_dtype(dtype) if kept else dtype), dtype)

    return lower


def pow(context: Context, a: Value, b: Value) -> Value:
    dtype = (any_dtype if b.on_host else not_bool)(context, a, b)
    base, is_number = _rounded(a, dtype), b.tier == Tier.PYTHON_NUMBER
    if b.on_host and dtype.is_floating_point:
        exponent = cast(b, compute_dtype(dtype), fits=dtype if dtype in HALF_DTYPES or context.on_gpu else None)
        return cast(replace(apply(power.power_by_number, base, exponent, constant=dtype), takes_scalars=True), dtype)
    return cast(apply(power.power, base, _rounded(b, dtype, fits=dtype, exponent=is_number), constant=dtype), dtype)


def in_float32(lowering: Lowering) -> Lowering:
    """As autocast would run the op."""

    def widened(value: Value) -> Value:
        return cast(value, torch.float32) if value.dtype in HALF_DTYPES and not value.on_host else value

    return lambda context, a, b: lowering(context, widened(a), widened(b))


def log(context: Context, a: Value, like: Value) -> Value:
    """The logarithm of `a`, in the dtype of `pow(a, like)`."""
    dtype = as_float(context, a, like)
    return cast(apply(portable.log, _rounded(a, dtype)), dtype)


def where(context: Context, condition: Value, input: Value, other: Value) -> Value:
    if condition.tier == Tier.PYTHON_NUMBER:
        raise TypeError(f"{context.function}: condition must be a Tensor, not a Python number")
    if condition.dtype not in (torch.bool, torch.uint8):
        raise RuntimeError(f"{context.function}: condition must be a bool tensor, but it has dtype {condition.dtype}")
    dtype = common_dtype(input, other)
    fits = dtype if context.on_gpu or dtype not in HALF_DTYPES else None
    branches = [cast(value, dtype, fits=fits if value.tier == Tier.PYTHON_NUMBER else None) for value in (input, other)]
    return apply(functions.where, cast(condition, torch.bool), *branches)


def masked_fill(context: Context, input: Value, mask: Value, value: Value) -> Value:
    if mask.dtype != torch.bool or mask.tier == Tier.PYTHON_NUMBER:
        raise RuntimeError(f"{context.function}: mask must be a bool tensor")
    if value.tier == Tier.TENSOR:
        raise RuntimeError(f"{context.function}: value must be a number or a 0-d tensor; for any other, use where")
    fill = cast(value, input.dtype, fits=input.dtype)
    return apply(functions.where, cast(mask, torch.bool), fill, cast(input, input.dtype))


def clamp(*limiters: Any) -> Lowering:
    """Each of `limiters` applies one bound."""

    def lower(context: Context, input: Value, *bounds: Value) -> Value:
        dtype = common_dtype(input, *bounds)
        fits = _parameter_dtype(context, dtype)
        value = _rounded(input, dtype)
        for limiter, bound in zip(limiters, bounds, strict=True):
            value = apply(
                limiter, _rounded(bound, dtype, fits=fits if bound.tier == Tier.PYTHON_NUMBER else None), value
            )
        return cast(value, dtype)

    return lower


def lerp(context: Context, input: Value, end: Value, weight: Value) -> Value:
    dtype = only_float(context, input)
    for name, value in (("end", end), ("weight", weight)):
        if value.dtype != dtype and (name == "end" or value.tier == Tier.TENSOR):
            raise RuntimeError(f"{context.function}: {name} has dtype {value.dtype}, but must have input's {dtype}")
    dtype = common_dtype(input, end, weight)
    operands = _rounded(input, dtype), _rounded(end, dtype), _unrounded_if(weight.on_host, weight, dtype)
    return cast(apply(functions.lerp, *operands), dtype)


def to(dtype: torch.dtype) -> Lowering:
    return lambda context, a: cast(a, dtype)


def unchanged(context: Context, a: Value) -> Value:
    return cast(a, a.dtype)


def full_like(context: Context, input: Value, fill_value: Value) -> Value:
    if fill_value.tier != Tier.PYTHON_NUMBER:
        raise TypeError(f"{context.function}: fill_value must be a Python number")
    return cast(fill_value, input.dtype, fits=input.dtype)


def select(name: str, comparison: Lowering) -> Lowering:
    def lower(context: Context, a: Value, b: Value, input: Value, other: Value) -> Value:
        condition = comparison(context, a, b)
        if condition.dtype != torch.bool:
            raise RuntimeError(
                f"select: op must give bool, as gt or logical_and do, but {name} gives {condition.dtype}"
            )
        return where(context, condition, input, other)

    return lower
