"""The derivative of each op, step for step as torch computes it, so that the two round alike.

A formula takes `f`, whose attributes are the ops of `table`; `grad`; and whichever operands it names, or `result`.
Only what the formulas in use name is kept for the backward pass. Being made of ops, they can be differentiated again.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from triton_ops.ops.pointwise.lowering import HALF_DTYPES
from triton_ops.ops.pointwise.table import BINARY_NAMES

Formula = Callable[..., Any]


def _same(f: Any, grad: Any) -> Any:
    return grad


def _negated(f: Any, grad: Any) -> Any:
    return f.mul(grad, -1)


def _zero(f: Any, grad: Any) -> Any:
    return torch.zeros_like(grad)


def _undefined(f: Any, grad: Any) -> Any:
    raise RuntimeError('floor_divide has no derivative, as in torch; div(rounding_mode="floor") has a zero one')


def _pow_by_base(f: Any, grad: Any, a: Any, b: Any) -> Any:
    if isinstance(b, torch.Tensor):
        lowered = f.sub(b.to(torch.uint8) if b.dtype == torch.bool else b, 1)
        return f.select_eq(b, 0, 0, f.mul(grad, f.mul(b, f.pow(a, lowered))))
    return _zero(f, grad) if b == 0 else f.mul(grad, f.mul(f.pow(a, b - 1), b))


def _pow_by_exponent(f: Any, grad: Any, a: Any, b: Any, result: Any) -> Any:
    """At a base of 0 the power is constant for b > 0, and torch takes b = 0 to be so too."""
    if isinstance(a, torch.Tensor):
        flat = f.logical_and(f.eq(a, 0), f.ge(b, 0))
        return f.mul(grad, f.where(flat, 0, f.mul(result, f.log(a, b))))
    if a == 0:
        return f.mul(grad, f.select_ge(b, 0, 0, f.mul(result, -math.inf)))
    return f.mul(grad, f.mul(result, math.log(a) if a > 0 else math.nan))


def _atan2(f: Any, numerator: Any, a: Any, b: Any) -> Any:
    squares = f.add(f.mul(a, a), f.mul(b, b))
    return f.mul(numerator, f.select_eq(squares, 0, 0, f.div(1, squares)))


def _extreme(loses: str, wins: str) -> dict[str, Formula]:
    """Tied operands share the gradient. With a NaN, both get all of it."""

    def share(f: Any, grad: Any, a: Any, b: Any, comparison: str) -> Any:
        return getattr(f, f"select_{comparison}")(a, b, 0, f.select_eq(a, b, f.div(grad, 2), grad))

    return {
        "a": lambda f, grad, a, b: share(f, grad, a, b, loses),
        "b": lambda f, grad, a, b: share(f, grad, a, b, wins),
    }


def _extreme_without_nan(loses: str, wins: str, keeps: str) -> dict[str, Formula]:
    """Up to torch 2.13, the operand that was returned gets all of the gradient, and `a` wins a tie."""
    if torch.__version__ >= "2.14":
        return _extreme(loses, wins)

    def takes_a(f: Any, a: Any, b: Any) -> Any:
        return f.logical_or(getattr(f, keeps)(a, b), f.ne(b, b))

    return {
        "a": lambda f, grad, a, b: f.where(takes_a(f, a, b), grad, 0),
        "b": lambda f, grad, a, b: f.where(takes_a(f, a, b), 0, grad),
    }


def _select(name: str) -> dict[str, Formula]:
    return {
        "input": lambda f, grad, a, b: getattr(f, name)(a, b, grad, 0),
        "other": lambda f, grad, a, b: getattr(f, name)(a, b, 0, grad),
    }


def _float32(value: Any) -> Any:
    return value.float() if isinstance(value, torch.Tensor) and value.dtype in HALF_DTYPES else value


def _squared_difference(f: Any, grad: Any, a: Any, b: Any) -> Any:
    return f.mul(f.mul(grad, f.sub(a, b)), 2)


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
        "a": lambda f, grad, a, b: _pow_by_base(f, grad, _float32(a), _float32(b)),
        "b": lambda f, grad, a, b, result: _pow_by_exponent(f, grad, _float32(a), _float32(b), result),
    },
    "log": {"a": lambda f, grad, a: f.div(grad, a)},
    "minimum": _extreme(loses="gt", wins="lt"),
    "maximum": _extreme(loses="lt", wins="gt"),
    "fmin": _extreme_without_nan(loses="gt", wins="lt", keeps="le"),
    "fmax": _extreme_without_nan(loses="lt", wins="gt", keeps="ge"),
    "atan2": {
        "a": lambda f, grad, a, b: _atan2(f, f.mul(grad, b), a, b),
        "b": lambda f, grad, a, b: _atan2(f, f.mul(_negated(f, grad), a), a, b),
    },
    "atan2_float32": {
        "a": lambda f, grad, a, b: DERIVATIVES["atan2"]["a"](f, grad, _float32(a), _float32(b)),
        "b": lambda f, grad, a, b: DERIVATIVES["atan2"]["b"](f, grad, _float32(a), _float32(b)),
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
}


def needs(formula: Formula) -> tuple[str, ...]:
    """The names of the operands that `formula` takes."""
    return formula.__code__.co_varnames[2 : formula.__code__.co_argcount]
