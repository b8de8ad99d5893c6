"""Makes an op of a description: a dataclass, an entry in `REGISTRY`, and an op in `torch.ops.triton_ops`."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from typing_extensions import dataclass_transform

from triton_ops.core import autograd, batching
from triton_ops.core.checks import as_bool, as_int
from triton_ops.core.compat import schema_of
from triton_ops.core.entry import run_dispatched
from triton_ops.core.op import Op, Operands, Options, Parameter, per_row, rows, runtime, table, variadic
from triton_ops.core.tensors import TensorSpec

REGISTRY: dict[str, type[Op]] = {}

_Described = TypeVar("_Described", bound=type[Op])


@dataclass_transform(frozen_default=True, field_specifiers=(rows, per_row, table, runtime, variadic))
def register(op: _Described) -> _Described:
    fields = dataclasses.fields(dataclasses.dataclass(frozen=True)(op))  # type: ignore[arg-type]
    op.parameters = tuple(map(_parameter_of, fields))
    op.operand_parameters = tuple(each for each in op.parameters if each.role)
    op.option_parameters = tuple(each for each in op.parameters if not each.role)
    op.has_typed_options = any(each.check for each in op.option_parameters)
    REGISTRY[op.name], name = op, f"triton_ops::{op.name}"
    # Where the kernels take any strides, a compiler has no reason to copy an input first.
    layout = torch.Tag.flexible_layout if op.takes_any_strides else torch.Tag.needs_exact_strides
    torch.library.define(name, op.schema, tags=(torch.Tag.pt2_compliant_tag, layout))
    kernels = _Kernels(op, schema_of(getattr(torch.ops.triton_ops, op.name).default))
    torch.library.impl(name, "default", kernels.run)
    torch.library.register_fake(name, kernels.fake)
    torch.library.register_vmap(name, kernels.vmap)
    torch.library.register_autograd(name, kernels.backward, setup_context=kernels.save)
    return op


def _parameter_of(field: dataclasses.Field[Any]) -> Parameter:
    checks: dict[Any, Callable[..., Any]] = {int: as_int, bool: as_bool}
    check = field.metadata.get("check") or checks.get(field.type)
    is_optional = field.type == TensorSpec | None or "is_optional" in field.metadata
    argument = field.metadata.get("argument") or field.name
    return Parameter(field.name, argument, field.metadata.get("role"), is_optional, check)


class _Kernels:
    """What the dispatcher calls. Arguments and results are in the form of the schema."""

    def __init__(self, op: type[Op], schema: Any) -> None:
        self._op, self._defaults = op, [each.default_value for each in schema.arguments]
        self._returns = [str(each.type) for each in schema.returns]

    def run(self, *arguments: Any) -> Any:
        operands, options = self._unpacked(arguments)
        results = run_dispatched(self._op, operands, options)
        if any(each is None for each in results):
            call = autograd.describe(self._op, operands, options)
            results = [_empty(call, like) if x is None else x for x, like in zip(results, call.outputs(), strict=True)]
        return self._packed(results)

    def fake(self, *arguments: Any) -> Any:
        call = autograd.describe(self._op, *self._unpacked(arguments))
        return self._packed([_empty(call, each) for each in call.outputs()])

    def vmap(self, info: Any, in_dims: Sequence[Any], *arguments: Any) -> Any:
        operands, options = self._unpacked(arguments)
        of_tensors = (dim for x, dim in zip(_leaves(arguments), _leaves(in_dims), strict=True) if isinstance(x, Tensor))
        dims = [next(of_tensors) if isinstance(x, Tensor) else None for x in operands]
        given = (operands, dims, options, info.batch_size)
        return tuple(map(self._packed, self._op.batched(*given) or batching.by_roles(self._op, *given)))

    def save(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        (operands, options), results = self._unpacked(inputs), [output] if isinstance(output, Tensor) else output
        call = autograd.describe(self._op, operands, options)
        autograd.save(ctx, call, operands, results)
        ctx.mark_non_differentiable(*autograd.constants_among(call, results))
        ctx.tensor_positions = [at for at, x in enumerate(operands) if isinstance(x, Tensor)]
        ctx.tensor_counts = list(map(_tensor_count, inputs))

    def backward(self, ctx: Any, *grads: Any) -> tuple[Any, ...]:
        """A schema has its tensors in the operands' order."""
        of_tensors = map(autograd.backward(ctx, *_leaves(grads))[1:].__getitem__, ctx.tensor_positions)
        return tuple(
            (next(of_tensors) if count else None) if type(count) is bool else [next(of_tensors) for _ in range(count)]
            for count in ctx.tensor_counts[: len(ctx.needs_input_grad)]
        )

    def _unpacked(self, arguments: Sequence[Any]) -> tuple[Operands, Options]:
        """The dispatcher leaves out trailing arguments that have their defaults."""
        return self._op.from_schema([*arguments, *self._defaults[len(arguments) :]])

    def _packed(self, results: Sequence[Any]) -> Any:
        return (
            results[0] if self._returns == ["Tensor"] else list(results) if len(self._returns) == 1 else tuple(results)
        )


def _empty(call: Op, output: Any) -> Tensor:
    return (
        output.empty(call.device)
        if isinstance(output, TensorSpec)
        else torch.empty(0, dtype=output, device=call.device)
    )


def _leaves(arguments: Sequence[Any]) -> Iterator[Any]:
    return (leaf for each in arguments for leaf in (each if isinstance(each, list) else [each]))


def _tensor_count(argument: Any) -> int:
    """Returns the length of a list of tensors, as which torch also takes an empty one, or else a bool."""
    if isinstance(argument, list) and all(isinstance(each, Tensor) for each in argument):
        return len(argument)
    return isinstance(argument, Tensor)
