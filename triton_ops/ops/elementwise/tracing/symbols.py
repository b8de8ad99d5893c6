"""What a function gets in place of its arguments while it is traced, and what it may not do with them.

Nothing outside the symbols is patched, so other threads see no trace of a trace.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import torch

from triton_ops.core.autograd import operand_spec_of
from triton_ops.core.compat import PARAMETER_FLAG, ignoring_function_modes, pytree, tensor_without_values
from triton_ops.core.tensors import TensorSpec
from triton_ops.ops.elementwise.ir.symbol import Symbol
from triton_ops.ops.elementwise.tracing.spellings import OPERATORS, SPELLED_NAMES, refuse


@dataclass(eq=False)
class Node:
    """An argument, which has no `target`; a step of the kernel, by an op's name; or a function for the host to call."""

    name: str
    target: str | Callable[..., Any] | None = None
    arguments: Sequence[Any] = ()  # nodes and constants
    layout: TensorSpec | None = None  # of a tensor
    example: Any = None  # a number's value in the call that is traced
    is_guard: bool = False  # whether the trace holds only for calls in which it has that value


def _torch_function(
    cls: type, function: Any, types: Any, arguments: Sequence[Any] = (), keywords: Mapping[str, Any] | None = None
) -> Any:
    first = arguments[0] if arguments else None
    if not isinstance(first, Symbol):
        first = next(each for each in pytree.tree_leaves((arguments, keywords)) if isinstance(each, Symbol))
    is_method = getattr(function, "__qualname__", "").startswith(("Tensor.", "TensorBase."))
    return first.tracer.apply(function.__name__ if is_method else function, arguments, keywords or {})


class NumberSymbol(Symbol):
    """Python computes with it on every call. Where its value steers the trace, every call checks the outcome."""

    __array_priority__ = 1000  # as a tensor's, so that a NumPy scalar leaves an operation to us
    __torch_function__: Any = classmethod(_torch_function)

    def __init__(self, node: Node, tracer: Any) -> None:
        self.node, self.tracer = node, tracer

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """`isinstance` asks this too."""
        return operand_spec_of(self.node.example)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self.node.example, name):
            raise AttributeError(f"{self.__class__.__name__!r} object has no attribute {name!r}")
        return getattr(self.tracer.guard(_itself, self), name)

    def __array__(self, *arguments: Any, **keywords: Any) -> Any:
        return np.array(self.tracer.guard(_itself, self), *arguments, **keywords)


def _itself(value: Any) -> Any:
    return value


class TensorSymbol(Symbol, torch.Tensor):
    """A stand-in that knows its dtype and device, so that `torch.finfo(x.dtype)` works, but not its sizes.

    It is a tensor to `isinstance`, and to autograd. So an `autograd.Function`, which no hook of torch's reports, gives
    itself away by leaving a `grad_fn` on its results.
    """

    __torch_function__: Any = classmethod(_torch_function)
    is_aliased = False  # whether a change in place would show in another tensor
    needs_gradient = False

    def __new__(cls, node: Node, tracer: Any, needs_gradient: bool) -> "TensorSymbol":
        assert node.layout
        symbol = tensor_without_values(cls, node.layout.dtype, needs_gradient)
        symbol.node, symbol.tracer, symbol.needs_gradient = node, tracer, needs_gradient
        return symbol

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, arguments: Sequence[Any] = (), keywords: Any = None) -> Any:  # type: ignore[override]
        """An `autograd.Function` may detach an argument that it returns."""
        return arguments[0].alias() if op is torch.ops.aten.detach.default else refuse(str(op))

    dtype: Any = property(lambda self: self.node.layout.dtype)
    device: Any = property(lambda self: self.node.layout.device)
    is_cpu: Any = property(lambda self: self.device.type == "cpu")
    is_cuda: Any = property(lambda self: self.device.type == "cuda")
    __hash__ = object.__hash__
    __format__: Any = object.__format__

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"<{self.node.name}, a {self.dtype} tensor that fuse is tracing>"

    def view_as(self, other: Any) -> "TensorSymbol":
        """An `autograd.Function` does this to an argument that it returns."""
        return self.alias() if other is self else refuse("Tensor.view_as")

    def alias(self) -> "TensorSymbol":
        twin = TensorSymbol(self.node, self.tracer, self.needs_gradient and torch.is_grad_enabled())
        self.is_aliased = twin.is_aliased = True
        return twin.detach() if self.tracer.is_without_grad() else twin  # type: ignore[return-value]

    def check_history(self) -> None:
        with ignoring_function_modes():
            made_by = torch.Tensor.grad_fn.__get__(self)  # type: ignore[union-attr]
        if made_by is not None:
            refuse(
                f"the autograd.Function {made_by.name().removesuffix('Backward')}, whose backward it cannot trace",
                "Apply it outside the function. A straight-through estimator is also x + (y - x).detach()",
            )

    def overwrite(self, result: "TensorSymbol") -> "TensorSymbol":
        """An op in place. All names of this value see the change, because they share the symbol."""
        if self.is_aliased or self.tracer.is_without_grad():
            refuse("a change in place to an argument, to a detached tensor or under no_grad", "Write it as x = x + y")
        if not torch.can_cast(result.dtype, self.dtype):
            raise RuntimeError(f"a result of dtype {result.dtype} can't be cast to {self.dtype}, to be stored in place")
        stored: Any = result.to(self.dtype)
        self.node, self.needs_gradient = stored.node, stored.needs_gradient
        with ignoring_function_modes():
            torch.Tensor.requires_grad.__set__(self, stored.needs_gradient)  # type: ignore[attr-defined]
        return self


def _applying(target: Any) -> Callable[..., Any]:
    return lambda self, *others, **keywords: self.tracer.apply(target, (self, *others), keywords)


def _applying_reflected(target: Any) -> Callable[..., Any]:
    return lambda self, other: self.tracer.apply(target, (other, self), {})


def _guarding(outcome_of: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *others: self.tracer.guard(outcome_of, self, *others)


def _refusing(*reason: str) -> Callable[..., NoReturn]:
    return lambda *_: refuse(*reason)


def _define_operators() -> None:
    for target in (*OPERATORS, operator.matmul, divmod, round):
        name = target.__name__.rstrip("_")
        for kind in (NumberSymbol, TensorSymbol):
            setattr(kind, f"__{name}__", _applying(target))
            if hasattr(int, f"__r{name}__"):
                setattr(kind, f"__r{name}__", _applying_reflected(target))
        if target in OPERATORS and hasattr(operator, f"__i{name}__"):
            setattr(TensorSymbol, f"__i{name}__", _applying(OPERATORS[target] + "_"))
    for outcome_of in (bool, int, float, complex, operator.index, hash, str, repr, format):
        setattr(NumberSymbol, f"__{outcome_of.__name__}__", _guarding(outcome_of))


def _define_tensor_members() -> None:
    branching = "a Python `if`, `while`, `and`, `or`, `not`, `min` or `max` on a tensor"
    members: dict[str, Any] = {
        name: property(_refusing(f"Tensor.{name}"))
        for name in dir(torch.Tensor)
        if not name.startswith("_") and name not in vars(TensorSymbol)
    }
    members |= {name: _applying(name) for name in members if name.removesuffix("_") in SPELLED_NAMES}
    members |= {f"__{name}__": _refusing(f"{name}() of a tensor") for name in ("len", "iter", "float", "int")}
    members |= {
        "__bool__": _refusing(branching, "Use torch.where, &, | or ~"),
        "__getitem__": _refusing("indexing"),
        "__setitem__": _refusing("assignment to an index", "Use masked_fill or torch.where"),
        PARAMETER_FLAG: property(_refusing("asking whether a tensor is a Parameter")),
    }
    for name, member in members.items():
        setattr(TensorSymbol, name, member)


_define_operators()
_define_tensor_members()
