"""Replaces the `forward` of one module, by giving it a subclass of its own class.

A function in the module's attributes would stay bound to that module in a copy, and in `DataParallel`'s replicas.
"""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

from torch.nn import Module

from triton_ops.core.compat import MODULE_HOOKS
from triton_ops.core.memory import PLAIN_TYPES
from triton_ops.ops.common.matmul import MATMUL_DTYPES

# It takes the module, its former `forward` as a plain function, and the arguments. It is pickled with the module.
Replacement = Callable[..., Any]


class Unsupported(Exception):
    """Its message says why a module is left as it is."""


def original_class(module: Module) -> Any:
    return vars(type(module)).get("triton_ops_base", type(module))


def original_forward(module: Module) -> Any:
    return getattr(module, "triton_ops_base", type(module)).forward


def replacement_of(module: Module) -> Replacement | None:
    return getattr(module, "triton_ops_replacement", None)


def check_replaceable(module: Module) -> None:
    """accelerate's hooks for a `device_map` are the one wrapper that we can go inside."""
    inner = vars(module).get("_old_forward" if "_hf_hook" in vars(module) else "forward")
    if inner is not None and getattr(inner, "__func__", None) is not type(module).forward:
        raise Unsupported("something else has replaced its forward")


def check_floats(module: Module) -> None:
    for x in module.parameters(recurse=False):
        if x.dtype not in MATMUL_DTYPES or not (type(x) in PLAIN_TYPES or hasattr(x, "placements")):
            raise Unsupported("its weights are quantised, or are not float16, bfloat16 or float32")


def has_hooks(module: Module) -> bool:
    return any(getattr(module, name) for name in MODULE_HOOKS)


def replace(module: Module, replacement: Replacement) -> None:
    if not hasattr(module, "triton_ops_base"):
        _set_class(module, _subclass(original_class(module)))
    vars(module)["triton_ops_replacement"] = replacement


def restore(module: Module) -> None:
    """FSDP2 may since have put a class of its own on top of ours, which then stays and does nothing."""
    vars(module).pop("triton_ops_replacement", None)
    _set_class(module, original_class(module))


def _set_class(module: Module, new: type[Module]) -> None:
    former, module.__class__ = type(module).forward, new
    for name in ("forward", "_old_forward"):
        if getattr(vars(module).get(name), "__func__", None) is former:
            vars(module)[name] = types.MethodType(new.forward, module)


@functools.cache
def _subclass(base: Any) -> Any:
    """It has the name and the signature of `base`, because transformers reads both."""
    original = base.forward

    @functools.wraps(original)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.triton_ops_replacement is None:
            return original(self, *args, **kwargs)
        return self.triton_ops_replacement(self, original, *args, **kwargs)

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return new_module, (base,), self.__getstate__()

    members = {"forward": forward, "__reduce_ex__": reduce, "triton_ops_base": base, "triton_ops_replacement": None}
    return type(base.__name__, (base,), members | {"__module__": base.__module__, "__qualname__": base.__qualname__})


def new_module(base: Any) -> Any:
    """Pickles of patched models name this function."""
    return object.__new__(_subclass(base))


def position_of(name: str, forward: Callable[..., Any]) -> int | None:
    """Returns where a method takes this argument, counted without `self`."""
    names = list(inspect.signature(forward).parameters)[1:]
    return names.index(name) if name in names else None


def argument(name: str, position: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[position] if position < len(args) else kwargs.get(name)
