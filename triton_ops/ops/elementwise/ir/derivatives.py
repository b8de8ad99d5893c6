"""The derivative of each op, step for step as torch computes it, so that the two round alike.

A formula takes `f`, whose attributes are the primitives; `grad`; and whichever operands it names, or `result`.
Only what the formulas in use name is kept for the backward pass. Being made of ops, they can be differentiated again.

A backward pass traces its formulas into one chain. A formula that ends in a select of a plain 0 says
that the operand was not chosen there.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from triton_ops.core.checks import FLOAT_DTYPES
from triton_ops.core.tensors import dtype_name
from triton_ops.device.unary import GELU_CUBIC, GELU_SCALE, ROOT_OF_HALF
from triton_ops.ops.elementwise.ir.lowering import HALF_DTYPES
from triton_ops.ops.elementwise.ir.primitives import BINARY_NAMES
from triton_ops.ops.elementwise.ir.symbol import taking_symbols

Formula = Callable[..., Any]

_SHARES_TIES = torch.__version__ >= "2.14"  # which changed the gradients of fmin, fmax and clamp


def is_tensor(value: Any) -> bool:
    """Whether it is a tensor, or the symbol of one."""
    return isinstance(value, torch.Tensor)


def _same(f: Any, grad: Any) -> Any:
    return grad


def _negated(f: Any, grad: Any) -> Any:
    return f.mul(grad, -1)


def _zero(f: Any, grad: Any) -> Any:
    return torch.zeros_like(grad)


def _undefined(f: Any, grad: Any) -> Any:
    raise RuntimeError('floor_divide has no derivative, as in torch; div(rounding_mode="floor") has a zero one')


def _pow_by_base(f: Any, grad: Any, a: Any, b: Any) -> Any:
    if is_tensor(b):
        lowered = f.sub(b.to(torch.uint8) if b.dtype == torch.bool else b, 1)
        return f.select_eq(b, 0, 0, f.mul(grad, f.mul(b, f.pow(a, lowered))))
    return _zero(f, grad) if b == 0 else f.mul(grad, f.mul(f.pow(a, b - 1), b))


def _pow_by_exponent(f: Any, grad: Any, a: Any, b: Any, result: Any) -> Any:
    """At a base of 0 the power is constant for b > 0, and torch takes b = 0 to be so too."""
    if is_tensor(a):
        flat = f.logical_and(f.eq(a, 0), f.ge(b, 0))
        return f.mul(grad, f.where(flat, 0, f.mul(result, f.log(a, b))))
    if a == 0:
        return f.mul(grad, f.select_ge(b, 0, 0, f.mul(result, -math.inf)))
    return f.mul(grad, f.mul(result, taking_symbols(math.log)(a) if a > 0 else math.nan))


def _atan2(f: Any, numerator: Any, a: Any, b: Any) -> Any:
    squares = f.add(f.mul(a, a), f.mul(b, b))
    return f.mul(numerator, f.select_eq(squares, 0, 0, f.div(1, squares)))


def _share(f: Any, grad: Any, a: Any, b: Any, loses: str) -> Any:
    """Tied operands share the gradient. With a NaN, both get all of it."""
    return getattr(f, f"select_{loses}")(a, b, 0, f.select_eq(a, b, f.div(grad, 2), grad))


def _extreme(loses: str, wins: str) -> dict[str, Formula]:
    return {
        "a": lambda f, grad, a, b: _share(f, grad, a, b, loses),
        "b": lambda f, grad, a, b: _share(f, grad, a, b, wins),
    }


def _extreme_without_nan(wins: str, keeps: str) -> dict[str, Formula]:
    """A NaN that was passed over gets no gradient, although torch 2.14 gives it one. Up to 2.13, `a` wins a tie."""

    def share(f: Any, grad: Any, a: Any, b: Any) -> Any:
        return f.select_eq(a, b, f.div(grad, 2), grad) if _SHARES_TIES else grad

    def by_a(f: Any, grad: Any, a: Any, b: Any) -> Any:
        return f.select_logical_or(getattr(f, keeps)(a, b), f.ne(b, b), share(f, grad, a, b), 0)

    def by_b(f: Any, grad: Any, a: Any, b: Any) -> Any:
        loses = getattr(f, wins if _SHARES_TIES else keeps)(a, b)
        return f.select_logical_or(loses, f.ne(b, b), 0, share(f, grad, a, b))

    return {"a": by_a, "b": by_b}


def _select(name: str) -> dict[str, Formula]:
    return {
        "input": lambda f, grad, a, b: getattr(f, name)(a, b, grad, 0),
        "other": lambda f, grad, a, b: getattr(f, name)(a, b, 0, grad),
    }


def widened(value: Any) -> Any:
    return value.float() if is_tensor(value) and value.dtype in HALF_DTYPES else value


def _squared_difference(f: Any, grad: Any, a: Any, b: Any) -> Any:
    return f.mul(f.mul(grad, f.sub(a, b)), 2)


def _sigmoid(f: Any, grad: Any, result: Any) -> Any:
    """torch rounds each step to 16 bits, except bfloat16 on the CPU."""
    if result.is_cpu and result.dtype == torch.bfloat16:
        grad, result = widened(grad), widened(result)
    return f.mul(f.mul(grad, f.sub(1, result)), result)


def _tanh(f: Any, grad: Any, result: Any) -> Any:
    """Only a GPU rounds each step to 16 bits."""
    if result.is_cpu:
        grad, result = widened(grad), widened(result)
    return f.mul(
        grad, f.sub(1, f.mul(result, result)) if result.dtype in HALF_DTYPES else f.fma(f.neg(result), result, 1)
    )


def _silu(f: Any, grad: Any, a: Any) -> Any:
    gate = f.sigmoid(widened(a))
    return f.mul(f.mul(widened(grad), gate), f.fma(widened(a), f.sub(1, gate), 1))


def _softplus(f: Any, grad: Any, input: Any, beta: Any, threshold: Any) -> Any:
    """Past the threshold it takes the exponential of 0, so that a second derivative meets no infinity."""
    is_linear = input * beta > threshold
    growth = f.exp(f.where(is_linear, 0, input * beta))
    return f.where(is_linear, grad, grad * growth / (growth + 1))


def _log_sigmoid(f: Any, grad: Any, a: Any) -> Any:
    small = f.exp(f.where(a < 0, a, -a))
    return grad * f.where(a < 0, 1 - small / (1 + small), small / (1 + small))


def _gelu(f: Any, grad: Any, a: Any) -> Any:
    density = f.exp(-0.5 * a * a) * (0.5 * GELU_SCALE.value)
    return grad * f.fma(a, density, 0.5 * (1 + f.erf(a * ROOT_OF_HALF.value)))


def _gelu_tanh(f: Any, grad: Any, a: Any) -> Any:
    cubic, scale = f.full_like(a, GELU_CUBIC.value), GELU_SCALE.value
    tanh = f.tanh(scale * f.fma(cubic, a * a * a, a))
    return grad * f.fma(0.5 * a * f.fma(-tanh, tanh, 1), scale * f.fma(3 * cubic, a * a, 1), 0.5 * (1 + tanh))


def _sign(f: Any, a: Any) -> Any:
    return f.sub(f.gt(a, 0).to(a.dtype), f.lt(a, 0).to(a.dtype))


def _one_bound(inside: str, outside: str) -> dict[str, Formula]:
    """Up to torch 2.13 the input gets the gradient at the bound. Later, a tensor shares it, and a number stops it."""

    def by_input(f: Any, grad: Any, input: Any, bound: Any) -> Any:
        if not _SHARES_TIES:
            return f.where(getattr(f, inside)(input, bound), grad, 0)
        if is_tensor(bound):
            return _share(f, grad, input, bound, outside)
        return f.where(getattr(f, outside)(bound, input), grad, 0)

    def by_bound(f: Any, grad: Any, input: Any, bound: Any) -> Any:
        if _SHARES_TIES:
            return _share(f, grad, bound, input, outside)
        return f.where(getattr(f, outside)(input, bound), grad, 0)

    return {"input": by_input, "bound": by_bound}


def _clamp_by_input(f: Any, grad: Any, input: Any, min: Any, max: Any) -> Any:
    if not _SHARES_TIES:
        return f.select_logical_and(f.ge(input, min), f.le(input, max), grad, 0)
    if not is_tensor(min) and not is_tensor(max):
        return f.select_logical_and(f.gt(input, min), f.lt(input, max), grad, 0)
    tied = f.logical_or(f.eq(input, min), f.eq(input, max))
    shared = f.select_logical_and(tied, f.lt(min, max), f.div(grad, 2), grad)
    return f.select_logical_or(f.lt(input, min), f.gt(input, max), 0, shared)


def _clamp_by_bound(f: Any, grad: Any, taken: Any, input: Any, bound: Any, ordered: Any) -> Any:
    if not _SHARES_TIES:
        return f.where(taken, grad, 0)
    tied = f.logical_and(f.eq(input, bound), ordered)
    return f.select_logical_or(taken, tied, f.where(tied, f.div(grad, 2), grad), 0)


def _clamp_by_min(f: Any, grad: Any, input: Any, min: Any, max: Any) -> Any:
    taken = f.logical_and(f.lt(input, min), (f.le if _SHARES_TIES else f.lt)(min, max))
    return _clamp_by_bound(f, grad, taken, input, min, f.lt(min, max))


def _clamp_by_max(f: Any, grad: Any, input: Any, min: Any, max: Any) -> Any:
    above = f.logical_and(f.gt(input, max), f.le(min, max)) if _SHARES_TIES else f.gt(input, max)
    return _clamp_by_bound(f, grad, f.logical_or(above, f.lt(max, min)), input, max, f.lt(min, max))


# For each op, the formula for each operand that has a gradient.
DERIVATIVES: dict[str, dict[str, Formula]] = {
    "add": {"a": _same, "b": _same},
    "sub": {"a": _same, "b": _negated},
    "add_scaled": {"a": _same, "b": lambda f, grad, alpha: f.mul(grad, alpha)},
    "sub_scaled": {"a": _same, "b": lambda f, grad, alpha: f.mul(grad, -alpha)},
    "mul": {"a": lambda f, grad, b: f.mul(grad, b), "b": lambda f, grad, a: f.mul(grad, a)},
    "div": {
        "a": lambda f, grad, b: f.div(grad, b),
        "b": lambda f, grad, a, b: f.mul(_negated(f, grad), f.div(f.div(a, b), b)),
    },
    "div_floor": {"a": _zero, "b": _zero},
    "div_trunc": {"a": _zero, "b": _zero},
    "floor_divide": {"a": _undefined, "b": _undefined},
    "remainder": {"a": _same, "b": lambda f, grad, a, b: f.mul(_negated(f, grad), f.div_floor(a, b))},
    "fmod": {"a": _same, "b": lambda f, grad, a, b: f.mul(_negated(f, grad), f.div_trunc(a, b))},
    "pow": {"a": _pow_by_base, "b": _pow_by_exponent},
    "pow_float32": {
        "a": lambda f, grad, a, b: _pow_by_base(f, grad, widened(a), widened(b)),
        "b": lambda f, grad, a, b, result: _pow_by_exponent(f, grad, widened(a), widened(b), result),
    },
    "log": {"a": lambda f, grad, a: f.div(grad, a)},
    "minimum": _extreme(loses="gt", wins="lt"),
    "maximum": _extreme(loses="lt", wins="gt"),
    "fmin": _extreme_without_nan(wins="lt", keeps="le"),
    "fmax": _extreme_without_nan(wins="gt", keeps="ge"),
    "atan2": {
        "a": lambda f, grad, a, b: _atan2(f, f.mul(grad, b), a, b),
        "b": lambda f, grad, a, b: _atan2(f, f.mul(_negated(f, grad), a), a, b),
    },
    "atan2_float32": {
        "a": lambda f, grad, a, b: DERIVATIVES["atan2"]["a"](f, grad, widened(a), widened(b)),
        "b": lambda f, grad, a, b: DERIVATIVES["atan2"]["b"](f, grad, widened(a), widened(b)),
    },
    "squared_difference": {
        "a": _squared_difference,
        "b": lambda f, grad, a, b: _negated(f, _squared_difference(f, grad, a, b)),
    },
    "where": {
        "input": lambda f, grad, condition: f.where(condition, grad, 0),
        "other": lambda f, grad, condition: f.where(condition, 0, grad),
    },
    **{f"select_{name}": _select(f"select_{name}") for name in BINARY_NAMES},
    "neg": {"a": lambda f, grad: f.neg(grad)},
    "abs": {"a": lambda f, grad, a: f.mul(grad, _sign(f, a))},
    "relu": {"a": lambda f, grad, result: f.select_le(result, 0, 0, grad)},
    "exp": {"a": lambda f, grad, result: f.mul(grad, result)},
    "sqrt": {"a": lambda f, grad, result: f.div(grad, f.mul(result, 2))},
    "rsqrt": {"a": lambda f, grad, result: f.mul(f.mul(grad, -0.5), f.pow(result, 3))},
    "reciprocal": {"a": lambda f, grad, result: f.mul(f.neg(grad), f.mul(result, result))},
    "sigmoid": {"a": _sigmoid},
    "tanh": {"a": _tanh},
    "silu": {"a": _silu},
    "expm1": {"a": lambda f, grad, result: grad * (result + 1)},
    "log1p": {"a": lambda f, grad, a: grad / (a + 1)},
    "erf": {"a": lambda f, grad, a: 2 / math.sqrt(math.pi) * f.exp(-f.pow(a, 2)) * grad},
    "softplus": {"input": _softplus},
    "log_sigmoid": {"a": _log_sigmoid},
    "gelu": {"a": _gelu},
    "gelu_tanh": {"a": _gelu_tanh},
    "lerp": {
        "input": lambda f, grad, weight: grad * (1 - weight),
        "end": lambda f, grad, weight: grad * weight,
        "weight": lambda f, grad, input, end: grad * (end - input),
    },
    **{f"to_{dtype_name(dtype)}": {"a": _same} for dtype in FLOAT_DTYPES},
    "clamp": {"input": _clamp_by_input, "min": _clamp_by_min, "max": _clamp_by_max},
    "clamp_min": _one_bound(inside="ge", outside="lt"),
    "clamp_max": _one_bound(inside="le", outside="gt"),
    "masked_fill": {
        "input": lambda f, grad, mask: f.where(mask, 0, grad),
        "value": lambda f, grad, mask: f.where(mask, grad, 0),
    },
    "fma": {"a": lambda f, grad, b: f.mul(grad, b), "b": lambda f, grad, a: f.mul(grad, a), "c": _same},
}


def needs(formula: Formula) -> tuple[str, ...]:
    """The names of the operands that `formula` takes."""
    return formula.__code__.co_varnames[2 : formula.__code__.co_argcount]
