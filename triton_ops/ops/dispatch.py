"""The ways into an op. torch's dispatcher costs more than a small launch, so a call takes it only when it must."""

import functools
import hashlib
import pathlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch._C import (
    _are_functorch_transforms_active,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch._C._functorch import TransformType, get_interpreter_stack
from torch._compile import _disable_dynamo
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from triton_ops.ops.memory import PLAIN_TYPES

# For what compiled code may reach after a graph break. Unlike `torch.compiler.disable`, it imports Dynamo late.
untraced = _disable_dynamo

# Takes a registered op's name and its arguments. `triton_ops.integrations` sets it, as imports point the other way.
on_dtensors: Callable[..., Any]


def mark_cacheable(function: Callable[..., Any]) -> None:
    """Lets AOTAutograd cache a graph that calls `function`, whose arguments must determine all that it does."""
    from torch._inductor import config

    config.unsafe_marked_cacheable_functions[f"{function.__module__}.{function.__name__}"] = _source_digest()


@functools.cache
def _source_digest() -> str:
    files = sorted(pathlib.Path(__file__).parent.parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


def has_dtensor(operands: Iterable[Any]) -> bool:
    """Without importing the class."""
    return any(
        isinstance(x, torch.Tensor) and type(x) not in PLAIN_TYPES and hasattr(x, "placements") for x in operands
    )


def is_observed() -> bool:
    """Whether something must see the call as one op: a compiler, a tracer, a mode or a transform."""
    return (
        is_dynamo_compiling()
        or _len_torch_dispatch_stack() > 0
        or _is_torch_function_mode_enabled()
        or _are_functorch_transforms_active()
        or _is_tracing()
    )


def needs_autograd(tensor: torch.Tensor) -> bool:
    return (tensor.requires_grad and torch.is_grad_enabled()) or forward_ad._current_level >= 0


def is_transforming() -> bool:
    """Whether `torch.func` or forward-mode autograd is at work. A registered op's own autograd supports neither."""
    return (_are_functorch_transforms_active() and not _is_functionalizing()) or forward_ad._current_level >= 0


def _is_functionalizing() -> bool:
    """That transform takes a registered op, and no `autograd.Function`."""
    return any(each.key() == TransformType.Functionalize for each in get_interpreter_stack())


class Entries(NamedTuple):
    with_autograd: Callable[..., Any]  # for plain tensors
    observed: Callable[..., Any]  # for everything else


def make_entries(
    op: Any,
    eager: Callable[..., Any],
    remember: Callable[..., None],
    backward: Callable[..., Any],
    jvp: Callable[..., Any],
) -> Entries:
    """Gives a registered `op`, and the `eager` function behind it, the same derivatives."""
    torch.library.register_autograd(op, backward, setup_context=remember)

    def forward(ctx: Any, *inputs: Any) -> Any:
        output = eager(*inputs)
        remember(ctx, inputs, output)
        return output

    def function(**members: Any) -> Any:
        members = {name: staticmethod(member) for name, member in {"backward": backward, "jvp": jvp, **members}.items()}
        return type(op._opname.title(), (torch.autograd.Function,), {"generate_vmap_rule": True, **members})

    # `torch.func` needs a `setup_context`, which makes `apply` inspect a signature on every call. Hence two classes.
    plain = function(forward=forward)
    transformable = function(forward=lambda *inputs: op(*inputs), setup_context=remember)

    def observed(*inputs: Any) -> Any:
        if not torch.compiler.is_compiling() and is_transforming():
            return transformable.apply(*inputs)
        return op(*inputs)

    return Entries(plain.apply, observed)
