"""`torch.vmap`. `dims` says of each operand which of its dimensions is the batch, if any."""

from collections.abc import Sequence
from typing import Any

import torch

from triton_ops.core.autograd import describe
from triton_ops.core.entry import through_dispatcher
from triton_ops.core.op import Op, Operands, Options, Role
from triton_ops.core.tensors import TensorSpec

Dims = Sequence[int | None]
Batched = tuple[Sequence[torch.Tensor], Dims]  # results, and the batch dimension of each


def by_roles(op: type[Op], operands: Operands, dims: Dims, options: Options, batch_size: int) -> Batched:
    """The batch becomes one more leading axis of all that has rows, unless the samples' rows would then meet."""
    sample, roles = describe_sample(op, operands, dims, options), [each.role for each in op.operand_parameters]
    outputs, rank = sample.outputs(), len(sample.specs[0].shape)
    has_own_table = any(role is Role.TABLE and dim is not None for role, dim in zip(roles, dims, strict=True))
    if has_own_table or sample.summed_results() or sample.mixes_rows or op.inner_results or rank == 0:
        return one_by_one(op, operands, dims, options, batch_size)

    def with_batch(x: Any, role: Role | None, dim: int | None) -> Any:
        if x is None or role in (Role.TABLE, Role.RUNTIME):
            return x
        x = x.expand(batch_size, *x.shape) if dim is None else x.movedim(dim, 0)
        return with_rank(x, rank) if role is Role.PER_ROW else x

    named = zip(op.option_parameters, options, strict=True)
    shifted = tuple([x + (x >= 0) if each.name == "dim" else x for each, x in named])
    results = through_dispatcher(op, list(map(with_batch, operands, roles, dims)), shifted)
    return results, [0 if isinstance(each, TensorSpec) else None for each in outputs]


def describe_sample(op: type[Op], operands: Operands, dims: Dims, options: Options) -> Any:
    def sample_of(x: Any, dim: int | None) -> Any:
        return x if dim is None else x.new_empty(()).expand(x.movedim(dim, 0).shape[1:])

    return describe(op, list(map(sample_of, operands, dims)), options)


def with_rank(batch: torch.Tensor, rank: int) -> torch.Tensor:
    """Adds axes of size 1 after the first, so that a batch broadcasts as its samples do."""
    return batch[(slice(None), *[None] * (rank - batch.ndim))]


def one_by_one(op: type[Op], operands: Operands, dims: Dims, options: Options, batch_size: int) -> Batched:
    """Loops over the samples of a call that has no batched form."""
    pairs = list(zip(operands, dims, strict=True))
    samples = [[x if dim is None else x.select(dim, at) for x, dim in pairs] for at in range(batch_size)]
    results = [torch.stack(each) for each in zip(*(through_dispatcher(op, x, options) for x in samples), strict=True)]
    return results, [0] * len(results)
