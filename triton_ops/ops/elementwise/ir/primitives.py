"""Every elementwise op: its name and its lowering. `derivatives` and the reference know it by the same name."""

from dataclasses import dataclass

from triton_ops.core.checks import ELEMENTWISE_DTYPES
from triton_ops.core.tensors import dtype_name
from triton_ops.device import portable, unary
from triton_ops.ops.elementwise.ir import lowering
from triton_ops.ops.elementwise.ir.lowering import Lowering, as_float, not_bool, not_float, only_float, plain, predicate
from triton_ops.ops.elementwise.kernels import division, functions


@dataclass(frozen=True, eq=False)
class Primitive:
    name: str
    function: str  # the public function that runs it
    lower: Lowering
    operands: tuple[str, ...] = ("a", "b")


_BINARY = {
    "add": lowering.summed(subtract=False),
    "sub": lowering.summed(subtract=True),
    "mul": lowering.mul,
    "div": lowering.div,
    "floor_divide": lowering.rounded_div(
        division.floor_divide, division.floor_divide_by_number, division.floor_divide_on_cpu
    ),
    "remainder": plain(division.remainder, not_bool),
    "fmod": plain(division.fmod, not_bool),
    "pow": lowering.pow,
    "minimum": plain(functions.minimum),
    "maximum": plain(functions.maximum),
    "fmin": plain(functions.fmin),
    "fmax": plain(functions.fmax),
    "atan2": plain(portable.atan2, as_float),
    "squared_difference": lowering.squared_difference,
    "eq": predicate(functions.eq),
    "ne": predicate(functions.ne),
    "gt": predicate(functions.gt),
    "ge": predicate(functions.ge),
    "lt": predicate(functions.lt),
    "le": predicate(functions.le),
    "logical_and": predicate(functions.logical_and),
    "logical_or": predicate(functions.logical_or),
    "logical_xor": predicate(functions.logical_xor),
    "bitwise_and": plain(functions.bitwise_and, not_float),
    "bitwise_or": plain(functions.bitwise_or, not_float),
    "bitwise_xor": plain(functions.bitwise_xor, not_float),
    "bitwise_left_shift": plain(functions.bitwise_left_shift, lowering.integers),
    "bitwise_right_shift": plain(functions.bitwise_right_shift, lowering.integers),
}
BINARY_NAMES = tuple(_BINARY)

_ALL = [
    *(Primitive(name, name, lower) for name, lower in _BINARY.items()),
    *(
        Primitive(f"select_{name}", "select", lowering.select(name, lower), ("a", "b", "input", "other"))
        for name, lower in _BINARY.items()
    ),
    Primitive("where", "where", lowering.where, ("condition", "input", "other")),
    # What `alpha=`, `rounding_mode=` and autocast turn an op into.
    Primitive("add_scaled", "add", _BINARY["add"], ("a", "b", "alpha")),
    Primitive("sub_scaled", "sub", _BINARY["sub"], ("a", "b", "alpha")),
    Primitive("div_floor", "div", _BINARY["floor_divide"]),
    Primitive(
        "div_trunc",
        "div",
        lowering.rounded_div(division.trunc_divide, division.trunc_divide_by_number, division.trunc_divide),
    ),
    Primitive("pow_float32", "pow", lowering.in_float32(_BINARY["pow"])),
    Primitive("atan2_float32", "atan2", lowering.in_float32(_BINARY["atan2"])),
    # For the derivative of `pow`. Stored lists of calls may name it.
    Primitive("log", "pow", lowering.log),
]
PUBLIC = {op.name: op for op in _ALL}

_UNARY = {
    "neg": plain(unary.negative, not_bool),
    "abs": plain(unary.absolute, not_bool),
    "relu": plain(unary.relu, not_bool),
    "exp": plain(portable.exp, as_float),
    "sqrt": plain(unary.square_root, as_float),
    "rsqrt": plain(portable.rsqrt, as_float),
    "reciprocal": plain(unary.reciprocal, as_float),
    "sigmoid": plain(unary.sigmoid, as_float),
    "tanh": plain(portable.tanh, as_float),
    "silu": plain(unary.silu, only_float),
    **{name: plain(getattr(portable, name), as_float) for name in ("expm1", "log1p", "erf")},
    **{name: plain(getattr(unary, name), only_float) for name in ("log_sigmoid", "gelu", "gelu_tanh")},
    "detach": lowering.unchanged,
    **{f"to_{dtype_name(dtype)}": lowering.to(dtype) for dtype in ELEMENTWISE_DTYPES},
}
_ONLY_IN_CHAINS = [
    *(Primitive(name, name, lower, ("a",)) for name, lower in _UNARY.items()),
    Primitive("clamp", "clamp", lowering.clamp(functions.maximum, functions.minimum), ("input", "min", "max")),
    Primitive("clamp_min", "clamp", lowering.clamp(functions.maximum), ("input", "bound")),
    Primitive("clamp_max", "clamp", lowering.clamp(functions.minimum), ("input", "bound")),
    Primitive("masked_fill", "masked_fill", lowering.masked_fill, ("input", "mask", "value")),
    Primitive("full_like", "full_like", lowering.full_like, ("input", "fill_value")),
    Primitive("softplus", "softplus", plain(unary.softplus, only_float), ("input", "beta", "threshold")),
    Primitive("lerp", "lerp", lowering.lerp, ("input", "end", "weight")),
    # For derivatives: a * b + c, rounded once.
    Primitive("fma", "fma", plain(portable.fma), ("a", "b", "c")),
]
# What `fuse` builds from. Only the `PUBLIC` ones have public functions and stored configs.
PRIMITIVES = PUBLIC | {op.name: op for op in _ONLY_IN_CHAINS}
