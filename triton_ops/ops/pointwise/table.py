"""Every elementwise op: its name and its lowering. `derivatives` and the reference know it by the same name."""

from dataclasses import dataclass

from triton_ops.kernels import portable
from triton_ops.kernels.pointwise import division, functions
from triton_ops.ops.pointwise import lowering
from triton_ops.ops.pointwise.lowering import Lowering, as_float, integers, not_bool, not_float, plain, predicate


@dataclass(frozen=True, eq=False)
class Op:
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
    "bitwise_left_shift": plain(functions.bitwise_left_shift, integers),
    "bitwise_right_shift": plain(functions.bitwise_right_shift, integers),
}
BINARY_NAMES = tuple(_BINARY)

_ALL = [
    *(Op(name, name, lower) for name, lower in _BINARY.items()),
    *(
        Op(f"select_{name}", "select", lowering.select(name, lower), ("a", "b", "input", "other"))
        for name, lower in _BINARY.items()
    ),
    Op("where", "where", lowering.where, ("condition", "input", "other")),
    # What `alpha=`, `rounding_mode=` and autocast turn an op into.
    Op("add_scaled", "add", _BINARY["add"], ("a", "b", "alpha")),
    Op("sub_scaled", "sub", _BINARY["sub"], ("a", "b", "alpha")),
    Op("div_floor", "div", _BINARY["floor_divide"]),
    Op(
        "div_trunc",
        "div",
        lowering.rounded_div(division.trunc_divide, division.trunc_divide_by_number, division.trunc_divide),
    ),
    Op("pow_float32", "pow", lowering.in_float32(_BINARY["pow"])),
    Op("atan2_float32", "atan2", lowering.in_float32(_BINARY["atan2"])),
    # For the derivative of `pow`.
    Op("log", "pow", lowering.log),
]
OPS = {op.name: op for op in _ALL}
