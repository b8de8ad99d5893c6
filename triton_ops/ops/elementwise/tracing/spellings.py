"""Python's operators, and torch's functions and methods, as elementwise ops. Parameters have torch's names."""

import contextlib
import contextvars
import functools
import inspect
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import torch

from triton_ops.core.checks import ELEMENTWISE_DTYPES, check_dtype
from triton_ops.core.compat import FUNCTION_MODULES, OPERATOR_TYPES
from triton_ops.core.tensors import dtype_name
from triton_ops.ops.elementwise import binary
from triton_ops.ops.elementwise.calls import EACH_OP
from triton_ops.ops.elementwise.ir.derivatives import is_tensor, widened
from triton_ops.ops.elementwise.ir.primitives import BINARY_NAMES

_OUTSIDE = "Do it outside the function: before the call, and pass the result in, or on what the function returns"

OPERATORS: dict[Callable[..., Any], str] = {
    **{getattr(operator, name): name for name in ("add", "sub", "mul", "pow", "neg", "abs")},
    **{getattr(operator, name): name for name in ("eq", "ne", "gt", "ge", "lt", "le")},
    operator.truediv: "div",
    operator.floordiv: "floor_divide",
    operator.mod: "remainder",
    operator.and_: "bitwise_and",
    operator.or_: "bitwise_or",
    operator.xor: "bitwise_xor",
    operator.lshift: "bitwise_left_shift",
    operator.rshift: "bitwise_right_shift",
    operator.invert: "bitwise_not",
    operator.pos: "positive",
}


# Another library's op may have the name of one of torch's.
_KNOWN_MODULES = ("_operator", *FUNCTION_MODULES)

_refusals: contextvars.ContextVar[list[Exception]] = contextvars.ContextVar("refusals")


def refuse(what: str, advice: str = _OUTSIDE) -> NoReturn:
    error = NotImplementedError(f"fuse does not support {what}. {advice}")
    _refusals.get([]).append(error)
    raise error


@contextlib.contextmanager
def no_refusal_ignored() -> Iterator[None]:
    """A function that catches one would go on by a way that it does not take in eager torch."""
    token = _refusals.set([])
    try:
        yield
        if _refusals.get():
            raise _refusals.get()[0]
    finally:
        _refusals.reset(token)


def apply_spelling(target: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    """`target` is an operator, a torch function or the name of a method."""
    name = target if isinstance(target, str) else OPERATORS.get(target, target.__name__)
    module = "torch" if isinstance(target, str) else getattr(target, "__module__", None)
    if module == "math":
        refuse(f"math.{name} of a tensor", "Use torch's function")
    if name == "custom_function_call":
        refuse(f"the autograd.Function {arguments[0].__name__} under torch.func")
    if name.removesuffix("_") not in SPELLED_NAMES or module not in _KNOWN_MODULES:
        refuse(str(target) if isinstance(target, OPERATOR_TYPES) else name)
    if target in OPERATORS and not is_tensor(arguments[0]):
        return _reflected(name, *arguments)
    if target == "where":
        return _checked(name, _where_method, arguments, keywords)
    keywords = dict(keywords)
    in_place = keywords.pop("inplace", False) or name.endswith("_")
    result = _checked(name, _SPELLINGS[name.removesuffix("_")], arguments, keywords)
    return arguments[0].overwrite(result) if in_place else result


def _checked(name: str, spelling: Callable[..., Any], arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    if mismatch := _mismatch(spelling, len(arguments), tuple(keywords)):
        refuse(f"{name} with these arguments ({mismatch})")
    return spelling(*arguments, **keywords)


@functools.lru_cache(maxsize=1024)
def _mismatch(spelling: Callable[..., Any], positional: int, keywords: Sequence[str]) -> str | None:
    try:
        inspect.signature(spelling).bind(*range(positional), **dict.fromkeys(keywords))
    except TypeError as error:
        return str(error)
    return None


def _where_method(self: Any, condition: Any, other: Any) -> Any:
    return binary.where(condition, self, other)


def _reflected(name: str, number: Any, tensor: Any) -> Any:
    """What a tensor does when a number stands to the left of an operator. It shows in the rounding."""
    if name == "div":
        return tensor.reciprocal() * number
    return binary.binary(name, tensor, number) if name in ("add", "mul") else binary.binary(name, number, tensor)


def _binary(name: str) -> Callable[..., Any]:
    return lambda input, other: binary.binary(name, input, other)


def _unary(name: str) -> Callable[..., Any]:
    return lambda input: getattr(EACH_OP, name)(input)


def _autocast(spelling: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps an op that autocast runs in float32."""

    @functools.wraps(spelling)
    def in_float32(input: Any, *rest: Any, **keywords: Any) -> Any:
        return spelling(
            widened(input) if input.is_cuda and torch.is_autocast_enabled("cuda") else input, *rest, **keywords
        )

    return in_float32


def _rounded_once(name: str, input: Any, *numbers: Any) -> Any:
    """torch computes such an activation, and its gradient, in float32 throughout."""
    return getattr(EACH_OP, name)(widened(input), *numbers).to(input.dtype)


def _gelu(input: Any, *, approximate: str = "none") -> Any:
    if approximate not in ("none", "tanh"):
        raise RuntimeError(f"gelu: approximate must be 'none' or 'tanh', not {approximate!r}")
    return _rounded_once("gelu" if approximate == "none" else "gelu_tanh", input)


def _nan_to_num(input: Any, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Any:
    if not input.dtype.is_floating_point:
        return binary.maximum(input, input)  # a copy
    wide, most = widened(input), torch.finfo(input.dtype).max  # as in torch, a number may overflow 16 bits
    result = binary.select("ne", wide, wide, 0.0 if nan is None else nan, wide)
    result = binary.select("eq", wide, math.inf, most if posinf is None else posinf, result)
    return binary.select("eq", wide, -math.inf, -most if neginf is None else neginf, result).to(input.dtype)


def _extreme(name: str) -> Callable[..., Any]:
    def spelling(input: Any, other: Any = None, *rest: Any, **more: Any) -> Any:
        if not is_tensor(other) or rest or more:
            refuse(f"{name} as a reduction")
        return binary.binary(name + "imum", input, other)

    return spelling


def _clamp(input: Any, min: Any = None, max: Any = None) -> Any:
    if min is None and max is None:
        raise RuntimeError("clamp: at least one of min and max must not be None")
    if min is None or max is None:
        return EACH_OP.clamp_max(input, max) if min is None else EACH_OP.clamp_min(input, min)
    return EACH_OP.clamp(input, min, max)


def _bitwise_not(input: Any) -> Any:
    if input.dtype.is_floating_point:
        raise TypeError("~: the operand is a float; compare it or cast it first, as in x.to(torch.int32)")
    return binary.bitwise_xor(input, True if input.dtype == torch.bool else -1)


def _detach(input: Any) -> Any:
    result = EACH_OP.detach(input)
    input.is_aliased = result.is_aliased = True
    return result


def _to(input: Any, dtype: Any) -> Any:
    dtype = dtype.dtype if is_tensor(dtype) else dtype
    if not isinstance(dtype, torch.dtype):
        refuse(f"a cast to {dtype!r}, which is no dtype")
    check_dtype("to", "the result", dtype, ELEMENTWISE_DTYPES)
    return input if dtype == input.dtype else getattr(EACH_OP, f"to_{dtype_name(dtype)}")(input)


def _full_like(input: Any, fill_value: Any, *, dtype: torch.dtype | None = None) -> Any:
    return EACH_OP.full_like(_to(input, dtype or input.dtype), fill_value)


_CASTS = ("bool", "half", "bfloat16", "float", "double", "short", "int", "long")  # each also the name of its dtype
_SPELLINGS: dict[str, Callable[..., Any]] = {
    **{name: _binary(name) for name in BINARY_NAMES},
    "add": lambda input, other, *, alpha=1: binary.add(input, other, alpha=alpha),
    "sub": lambda input, other, *, alpha=1: binary.sub(input, other, alpha=alpha),
    "div": lambda input, other, *, rounding_mode=None: binary.div(input, other, rounding_mode=rounding_mode),
    "pow": lambda input, exponent: binary.pow(input, exponent),
    "square": lambda input: binary.pow(input, 2),
    "min": _extreme("min"),
    "max": _extreme("max"),
    "where": lambda condition, input, other: binary.where(condition, input, other),
    "masked_fill": lambda input, mask, value: EACH_OP.masked_fill(input, mask, value),
    "clamp": _clamp,
    "clamp_min": lambda input, min: _clamp(input, min=min),
    "clamp_max": lambda input, max: _clamp(input, max=max),
    **{name: _unary(name) for name in ("neg", "abs", "relu", "sqrt", "sigmoid", "tanh", "silu", "erf")},
    **{name: _autocast(_unary(name)) for name in ("exp", "expm1", "log1p", "rsqrt", "reciprocal")},
    "softplus": _autocast(lambda input, beta=1.0, threshold=20.0: _rounded_once("softplus", input, beta, threshold)),
    "log_sigmoid": lambda input: _rounded_once("log_sigmoid", input),
    "gelu": _gelu,
    "lerp": lambda input, end, weight: EACH_OP.lerp(input, end, weight),
    "nan_to_num": _nan_to_num,
    "isfinite": lambda input: abs(input) < math.inf if input.dtype.is_floating_point else input == input,
    "isinf": lambda input: abs(input) == math.inf if input.dtype.is_floating_point else input != input,
    "isnan": lambda input: input != input,
    "log": _autocast(lambda input: EACH_OP.log(input, input)),
    "positive": lambda input: input,
    "bitwise_not": _bitwise_not,
    "logical_not": lambda input: binary.logical_xor(input, True),
    "detach": _detach,
    "full_like": _full_like,
    "zeros_like": functools.partial(_full_like, fill_value=0),
    "ones_like": functools.partial(_full_like, fill_value=1),
    "to": _to,
    **{name: functools.partial(_to, dtype=getattr(torch, name)) for name in _CASTS},
    "byte": functools.partial(_to, dtype=torch.uint8),
    "char": functools.partial(_to, dtype=torch.int8),
}
_ALIASES = {
    "subtract": "sub",
    "multiply": "mul",
    "divide": "div",
    "true_divide": "div",
    "arctan2": "atan2",
    "not_equal": "ne",
    "greater": "gt",
    "greater_equal": "ge",
    "less": "lt",
    "less_equal": "le",
    "negative": "neg",
    "absolute": "abs",
    "logsigmoid": "log_sigmoid",
    "clip": "clamp",
    "type": "to",
    "type_as": "to",
}
_SPELLINGS |= {alias: _SPELLINGS[name] for alias, name in _ALIASES.items()}
SPELLED_NAMES = frozenset(_SPELLINGS)
