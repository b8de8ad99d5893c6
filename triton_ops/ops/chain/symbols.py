"""What a function gets in place of its arguments while it is traced, and what it may not do with them."""

import contextlib
import math
import operator
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import fx
from torch.fx._symbolic_trace import _autowrap_check, _Patcher

from triton_ops.ops.chain.spellings import OPERATORS, is_spelling, refuse
from triton_ops.ops.pointwise.inference import Layout, signature_of

_MATH_FUNCTIONS = {id(each) for each in vars(math).values() if callable(each)}
_patching = threading.RLock()


class Symbol(fx.Proxy):
    tracer: Any
    __array_priority__ = 1000  # as a tensor's, so that a NumPy scalar leaves an operation to us


class NumberSymbol(Symbol):
    """Python computes with it on every call. Where its value steers the trace, every call checks the outcome."""

    is_cuda = False
    example = property(lambda self: self.node.meta["example"])  # its value in the call that is traced

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{self.node.name} is a Python number, of which fuse offers no attribute {name!r}")

    def __bool__(self) -> bool:
        return self.tracer.guard(bool, self)

    def __index__(self) -> int:
        return self.tracer.guard(operator.index, self)

    def __float__(self) -> NoReturn:
        refuse("float() or int() of a number argument", "Convert it before the call, or use operators and `math`")

    __int__ = __float__


class TensorSymbol(Symbol):
    """It knows its dtype and device, so that `torch.finfo(x.dtype)` works, but not its sizes."""

    is_shared = False  # whether a change in place would show in another tensor

    @property
    def layout(self) -> Layout:
        return self.node.meta["layout"]

    dtype = property(lambda self: self.layout.dtype)
    device = property(lambda self: self.layout.device)
    is_cpu = property(lambda self: self.device.type == "cpu")
    is_cuda = property(lambda self: self.device.type == "cuda")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(torch.Tensor, name):
            raise AttributeError(f"'Tensor' object has no attribute {name!r}")
        if not is_spelling(name):
            refuse(f"Tensor.{name}")
        return super().__getattr__(name)

    def __bool__(self) -> NoReturn:
        refuse("a Python `if`, `while`, `and`, `or`, `not`, `min` or `max` on a tensor", "Use torch.where, &, | or ~")

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        refuse("assignment to an index", "Use masked_fill or torch.where")

    def overwrite(self, result: "TensorSymbol") -> "TensorSymbol":
        """An op in place. All names of this value see the change, because they share the symbol."""
        if self.is_shared or self.tracer.is_without_grad():
            refuse("a change in place to an argument, to a detached tensor or under no_grad", "Write it as x = x + y")
        if not torch.can_cast(result.dtype, self.dtype):
            raise RuntimeError(f"a result of dtype {result.dtype} can't be cast to {self.dtype}, to be stored in place")
        self.node = result.to(self.dtype).node
        return self


@contextlib.contextmanager
def symbols_accepted(function: Callable[..., Any]) -> Iterator[None]:
    """Has `math` take symbols, and `isinstance` in the function's module see through them. Other values go as ever.

    fx's own `Tracer.trace` would also patch `nn.Module`, and set a flag that stops compiled code in other threads.
    """
    its_globals = getattr(function, "__globals__", {})
    with _patching, _Patcher() as patcher:
        for namespace in (vars(math), its_globals):
            _autowrap_check(patcher, namespace, _MATH_FUNCTIONS)
        patcher.patch(its_globals, "isinstance", _isinstance)
        patcher.patch(vars(torch), "is_tensor", lambda value: _isinstance(value, torch.Tensor))
        yield


def _isinstance(value: Any, kind: Any) -> bool:
    if isinstance(value, Symbol):
        stands_for: Any = torch.Tensor if isinstance(value, TensorSymbol) else signature_of(value.example)
        return isinstance(value, kind) or issubclass(stands_for, kind)
    return isinstance(value, kind)


def _refusing(what: str) -> Callable[..., NoReturn]:
    return lambda *_: refuse(what)


def _in_place(method: str) -> Callable[..., Any]:
    return lambda self, other: getattr(self, method + "_")(other)


for _name in ("len", "iter", "float", "int"):
    setattr(TensorSymbol, f"__{_name}__", _refusing(f"{_name}() of a tensor"))
for _operator, _method in OPERATORS.items():
    if hasattr(operator, _name := f"__i{_operator.__name__.rstrip('_')}__"):
        setattr(TensorSymbol, _name, _in_place(_method))
