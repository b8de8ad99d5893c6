"""What the rules for `torch.vmap` share. `dims` says of each argument which of its dimensions is the batch, if any."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

Batched = tuple[Sequence[torch.Tensor], Sequence[int | None]]  # results, and the batch dimension of each


def batch_first(tensor: torch.Tensor, batch_dim: int | None, batch_size: int) -> torch.Tensor:
    """An operand with the batch as its first dimension, whether or not it had one."""
    return tensor.expand(batch_size, *tensor.shape) if batch_dim is None else tensor.movedim(batch_dim, 0)


def sample_of(argument: Any, batch_dim: int | None) -> Any:
    """Stands for one sample, to check a call and to work out its results' shapes. It holds no values."""
    if batch_dim is None:
        return argument
    return argument.new_empty(()).expand(argument.movedim(batch_dim, 0).shape[1:])


def one_by_one(
    run: Callable[..., Sequence[torch.Tensor]], arguments: Sequence[Any], dims: Sequence[int | None], batch_size: int
) -> Batched:
    """For a call that has no batched form."""
    samples = [
        run(*(x if dim is None else x.select(dim, at) for x, dim in zip(arguments, dims, strict=True)))
        for at in range(batch_size)
    ]
    results = [torch.stack(each) for each in zip(*samples, strict=True)]
    return results, [0] * len(results)


def keeps_meaning(operands: Sequence[Any], dims: Sequence[int | None], dtypes: Iterable[torch.dtype] = ()) -> bool:
    """Whether an elementwise call may take the batch as one more axis.

    A 0-d operand has less say in the dtype, and may be on the CPU. With an axis it would lose both properties.
    """
    tensors = [x for x in operands if isinstance(x, torch.Tensor)]
    is_uniform = (
        len({*dtypes, *(x.dtype for x in tensors)} - {torch.bool}) <= 1 and len({x.device for x in tensors}) == 1
    )
    return is_uniform or all(dim is None or x.ndim > 1 for x, dim in zip(operands, dims, strict=True))


def aligned(operands: Sequence[Any], dims: Sequence[int | None]) -> list[Any]:
    """Elementwise operands that broadcast as their samples do, with the batch in front."""
    pairs = list(zip(operands, dims, strict=True))
    rank = max(x.ndim + (dim is None) for x, dim in pairs if isinstance(x, torch.Tensor))
    return [x if dim is None else x.movedim(dim, 0)[(slice(None), *[None] * (rank - x.ndim))] for x, dim in pairs]
