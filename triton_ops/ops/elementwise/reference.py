"""The elementwise ops as eager torch computes them, extended to the operands that torch refuses or leaves undefined."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from triton_ops.ops.elementwise.ir.derivatives import widened


def _with_tensors(function: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Extends a torch function that takes no Python number, or none on the left."""

    def extended(a: Any, b: Any) -> torch.Tensor:
        if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
            return function(a, b)
        dtype = torch.result_type(a, b)
        if function is torch.atan2 and not dtype.is_floating_point:
            dtype = torch.get_default_dtype()
        device = next((x.device for x in (a, b) if isinstance(x, torch.Tensor)), "cpu")
        # Adding a number to a zero converts it as torch converts operands: by wrapping or rounding, never by failing.
        zero = torch.tensor(-0.0, device=device).to(dtype)
        return function(*(x.to(dtype) if isinstance(x, torch.Tensor) else zero + x for x in (a, b)))

    return extended


def _dividing(function: Callable[..., torch.Tensor], negates: bool) -> Callable[..., torch.Tensor]:
    """Integer division by 0 gives 0, and by -1 wraps, where a CPU would trap."""

    def on_integers(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        dtype = torch.result_type(a, b)
        a, b = a.to(dtype), b.to(dtype)
        minus_one = (b < 0) & (b == -1)
        result = function(a, b.masked_fill((b == 0) | minus_one, 1))
        return torch.where(b == 0, 0, torch.where(minus_one, -result, result) if negates else result)

    def divide(a: Any, b: Any) -> torch.Tensor:
        if not torch.result_type(a, b).is_floating_point:
            return _with_tensors(on_integers)(a, b)
        return (function if negates else _with_tensors(function))(a, b)

    return divide


def _pow(a: Any, b: Any) -> torch.Tensor:
    return (
        torch.pow(a, b)
        if isinstance(a, torch.Tensor) or isinstance(b, torch.Tensor)
        else _with_tensors(torch.pow)(a, b)
    )


def _squared_difference(a: Any, b: Any) -> torch.Tensor:
    difference = torch.sub(a, b)
    return difference * difference


def _where(condition: torch.Tensor, input: Any, other: Any) -> torch.Tensor:
    return torch.where(condition.bool(), input, other)


def _clamp(input: torch.Tensor, min: Any, max: Any) -> torch.Tensor:
    if isinstance(min, torch.Tensor) != isinstance(max, torch.Tensor):
        return input.clamp(min=min).clamp(max=max)
    return input.clamp(min, max)


def _fma(a: torch.Tensor, b: torch.Tensor, c: Any) -> torch.Tensor:
    return (a.double() * b + c).to(torch.result_type(a, b))


_SPECIAL: dict[str, Callable[..., torch.Tensor]] = {
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "div": torch.div,
    "add_scaled": lambda a, b, alpha: torch.add(a, b, alpha=alpha),
    "sub_scaled": lambda a, b, alpha: torch.sub(a, b, alpha=alpha),
    "floor_divide": _dividing(partial(torch.div, rounding_mode="floor"), negates=True),
    "div_floor": _dividing(partial(torch.div, rounding_mode="floor"), negates=True),
    "div_trunc": _dividing(partial(torch.div, rounding_mode="trunc"), negates=True),
    "remainder": _dividing(torch.remainder, negates=False),
    "fmod": _dividing(torch.fmod, negates=False),
    "pow": _pow,
    "log": lambda a, like: a.to(torch.result_type(a, like)).log(),
    "squared_difference": _squared_difference,
    "where": _where,
    "clamp": _clamp,
    "clamp_min": torch.clamp_min,
    "clamp_max": torch.clamp_max,
    "full_like": torch.full_like,
    "silu": torch.nn.functional.silu,
    "softplus": torch.nn.functional.softplus,
    "log_sigmoid": torch.nn.functional.logsigmoid,
    "gelu": torch.nn.functional.gelu,
    "gelu_tanh": partial(torch.nn.functional.gelu, approximate="tanh"),
    "detach": torch.clone,
    "fma": _fma,
}


def pointwise(name: str, *operands: Any) -> torch.Tensor:
    """The op called `name`, for operands that have been checked."""
    if name.startswith("select_"):
        return _where(pointwise(name.removeprefix("select_"), *operands[:2]), *operands[2:])
    if name.startswith("to_"):
        return operands[0].to(getattr(torch, name.removeprefix("to_")), copy=True)
    if name.endswith("_float32"):  # what autocast makes of the op
        return pointwise(name.removesuffix("_float32"), *map(widened, operands))
    if name in _SPECIAL:
        return _SPECIAL[name](*operands)
    return (_with_tensors(getattr(torch, name)) if len(operands) == 2 else getattr(torch, name))(*operands)
