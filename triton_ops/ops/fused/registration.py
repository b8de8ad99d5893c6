"""Makes an op in `torch.ops.triton_ops` of a `FusedCall`, for compilers, tracers and autograd."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from triton_ops.configs.notation import TensorSpec
from triton_ops.ops import dispatch
from triton_ops.ops.batching import batch_first, one_by_one, sample_of
from triton_ops.ops.dispatch import has_dtensor, is_observed, make_entries, needs_autograd
from triton_ops.ops.fused.call import FusedCall
from triton_ops.ops.fused.eager import run_eagerly
from triton_ops.ops.memory import check_memory, is_plain
from triton_ops.ops.tensors import spec_of


def _unsupported(kind: type[FusedCall], what: str) -> Callable[..., Any]:
    def refuse(*_: object) -> None:
        raise NotImplementedError(f"{kind.op}: {what} is not supported; use topk and torch's own softmax for that")

    return refuse


def result_specs(kind: Any, *arguments: Any) -> list[TensorSpec]:
    """Checks a call of the registered op, whose tensors may be fake or distributed."""
    specs = [None if x is None else spec_of(x.shape, x.stride(), x.dtype) for x in arguments[: kind.tensors]]
    return kind(*specs, *arguments[kind.tensors + kind.numbers :]).results()


def _vmap(kind: Any, op: Any, info: Any, dims: Sequence[int | None], *arguments: Any) -> Any:
    """The batch becomes one more leading axis of every tensor, unless the samples' rows would then meet."""
    named = dict(zip((each.name for each in op._schema.arguments), arguments, strict=False))
    batch_dims = dict(zip(named, dims, strict=True))
    specs = result_specs(kind, *map(sample_of, arguments, dims))

    def run(*arguments: Any) -> Sequence[torch.Tensor]:
        return (op(*arguments),) if len(specs) == 1 else op(*arguments)

    if batch_dims.get("bias") is not None or named.get("return_counts"):
        results, _ = one_by_one(run, arguments, dims, info.batch_size)
    else:
        for name, x in named.items():
            if isinstance(x, torch.Tensor) and name != "bias":
                named[name] = batch_first(x, batch_dims[name], info.batch_size)
            elif name == "dim":
                named[name] = x + (x >= 0)
        pairs = zip(run(*named.values()), specs, strict=True)
        results = [result.view(info.batch_size, *spec.shape) for result, spec in pairs]
    return (results[0], 0) if len(specs) == 1 else (tuple(results), (0,) * len(specs))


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

    def dispatched(*arguments: Any) -> Any:
        check_memory(kind.op, (each.name for each in op._schema.arguments), arguments[:count])
        return eager(*arguments)

    def fake(*arguments: Any) -> Any:
        first, results = next(x for x in arguments if x is not None), result_specs(kind, *arguments)
        tensors = tuple(first.new_empty(each.shape, dtype=each.dtype) for each in results)
        return tensors[0] if single else tensors

    torch.library.define(name, schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout))
    torch.library.impl(name, "default", dispatched)
    torch.library.register_fake(name, fake)
    op = getattr(torch.ops.triton_ops, kind.op).default
    torch.library.register_vmap(name, functools.partial(_vmap, kind, op))
    entries = make_entries(
        op,
        eager,
        remember,
        backward or _unsupported(kind, "a second derivative"),
        jvp or _unsupported(kind, "forward-mode differentiation"),
    )

    def enter(*arguments: Any) -> Any:
        tensors = [x for x in arguments[:count] if x is not None]
        if is_observed() or not all(map(is_plain, tensors)):
            return dispatch.on_dtensors(kind.op, *arguments) if has_dtensor(tensors) else entries.observed(*arguments)
        return entries.with_autograd(*arguments) if any(map(needs_autograd, tensors)) else eager(*arguments)

    return enter
