"""Makes an op in `torch.ops.triton_ops` of a `FusedCall`, for compilers, tracers and autograd."""

from collections.abc import Callable
from typing import Any

import torch

from triton_ops.ops.dispatch import is_observed, is_plain, make_entries, needs_autograd
from triton_ops.ops.fused.call import FusedCall
from triton_ops.ops.fused.eager import run_eagerly
from triton_ops.ops.tensors import spec_of


def _unsupported(kind: type[FusedCall], what: str) -> Callable[..., Any]:
    def refuse(*_: object) -> None:
        raise NotImplementedError(f"{kind.op}: {what} is not supported; use topk and torch's own softmax for that")

    return refuse


def define(
    kind: Any,
    schema: str,
    remember: Callable[..., None] = lambda ctx, inputs, output: None,
    backward: Callable[..., Any] | None = None,
    jvp: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """Registers an op, and returns the quickest way into it that suits each call."""
    name, count, single = f"triton_ops::{kind.op}", kind.tensors, schema.endswith("-> Tensor")

    def eager(*arguments: Any) -> Any:
        results = run_eagerly(kind, *arguments)
        return results[0] if single else results

    def fake(*arguments: Any) -> Any:
        specs = [None if x is None else spec_of(x.shape, x.stride(), x.dtype) for x in arguments[:count]]
        first = next(x for x in arguments if x is not None)
        results = kind(*specs, *arguments[count + kind.numbers :]).results()
        tensors = tuple(first.new_empty(each.shape, dtype=each.dtype) for each in results)
        return tensors[0] if single else tensors

    torch.library.define(name, schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout))
    torch.library.impl(name, "default", eager)
    torch.library.register_fake(name, fake)
    entries = make_entries(
        getattr(torch.ops.triton_ops, kind.op).default,
        eager,
        remember,
        backward or _unsupported(kind, "a second derivative"),
        jvp or _unsupported(kind, "forward-mode differentiation"),
    )

    def enter(*arguments: Any) -> Any:
        tensors = [x for x in arguments[:count] if x is not None]
        if is_observed() or not all(map(is_plain, tensors)):
            return entries.observed(*arguments)
        return entries.with_autograd(*arguments) if any(map(needs_autograd, tensors)) else eager(*arguments)

    return enter
