"""The values that cannot change, and the library functions whose results depend on their arguments alone."""

import builtins
import enum
import functools
import math
import numbers
import operator
from typing import Any

import numpy as np
import torch

from triton_ops.ops.elementwise import binary
from triton_ops.ops.elementwise.tracing.spellings import SPELLED_NAMES

_IMMUTABLE = (type(None), bool, int, float, str, bytes, range, np.number, np.bool_, enum.Enum)
_IMMUTABLE_IN_TORCH = (torch.dtype, torch.device, torch.finfo, torch.iinfo)
# As they are on import, because `torch.export` puts wrappers in the place of `max` and `min` while it traces.
BUILTINS = dict(vars(builtins))
_PURE_BUILTINS = (
    "abs all any bool dict divmod enumerate float frozenset int isinstance len list map max min pow range reversed "
    "round set sorted str sum tuple zip"
)
# Those of torch's settings among them are part of a trace's key.
_IN_TORCH = "Tensor dtype finfo get_default_dtype iinfo is_grad_enabled is_tensor no_grad promote_types"


def is_constant(value: Any) -> bool:
    if isinstance(value, tuple | frozenset):
        return all(map(is_constant, value))
    return isinstance(value, _IMMUTABLE + _IMMUTABLE_IN_TORCH)


def is_pure(value: Any) -> bool:
    if isinstance(value, type) and value not in (tuple, object):
        is_named_tuple = issubclass(value, tuple) and hasattr(value, "_fields")
        if is_named_tuple or issubclass(value, BaseException | np.number | enum.Enum):
            return True
    return isinstance(value, np.ufunc) or id(value) in _PURE_FUNCTIONS


def _pure_functions() -> dict[int, Any]:
    spelled = [name + suffix for name in SPELLED_NAMES for suffix in ("", "_")]
    found = [
        *(
            getattr(owner, name, None)
            for owner in (torch, torch.nn.functional, torch.Tensor, binary)
            for name in spelled
        ),
        *(getattr(torch, name) for name in _IN_TORCH.split()),
        *(BUILTINS[name] for name in _PURE_BUILTINS.split()),
        *(getattr(operator, name) for name in operator.__all__ if name not in ("attrgetter", "methodcaller")),
        *(getattr(numbers, name) for name in numbers.__all__),
        *vars(math).values(),
        *(binary.binary, binary.select, functools.reduce),
    ]
    changing = (operator.setitem, operator.delitem)
    return {id(each): each for each in found if callable(each) and each not in changing}


_PURE_FUNCTIONS = _pure_functions()
