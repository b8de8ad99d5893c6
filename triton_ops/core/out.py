"""torch's rules for `out=`."""

import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from triton_ops.core.checks import check_tensor
from triton_ops.core.memory import check_memory


def check_writable(function: str, name: str, out: torch.Tensor, device: torch.device) -> None:
    if out.device != device:
        raise RuntimeError(f"{function}: {name} must be on {device} like the input, but it is on {out.device}")
    if not torch.compiler.is_compiling():
        check_memory(function, [name], [out])
    strides = out.stride()
    if 0 in strides and out.numel() > 0 and any(out.size(d) > 1 and strides[d] == 0 for d in range(out.ndim)):
        raise RuntimeError(f"{function}: {name} is expanded, so several of its elements share one memory location")


def refuse_autograd(function: str, arguments: Iterable[object]) -> None:
    if torch.is_grad_enabled() and any(isinstance(item, torch.Tensor) and item.requires_grad for item in arguments):
        raise RuntimeError(
            f"{function}: out= does not support automatic differentiation, but an argument requires grad"
        )


def resize_out(function: str, out: torch.Tensor, shape: Sequence[int], strides: Sequence[int]) -> None:
    """A tensor of the right shape keeps its own strides."""
    if out.shape == tuple(shape):
        return
    if torch.compiler.is_compiling():
        out.resize_(shape)
        return
    if out.numel() > 0:
        warnings.warn(f"{function}: out was resized from {list(out.shape)} to {list(shape)}", stacklevel=4)
    out.resize_(shape).as_strided_(shape, strides)


def check_out_pair(function: str, out: Any, input: torch.Tensor, index_dtype: torch.dtype = torch.int64) -> None:
    """Checks the `out` of a function that gives values and indices."""
    check_tensor(function, "input", input)
    if not (isinstance(out, tuple | list) and len(out) == 2 and all(isinstance(item, torch.Tensor) for item in out)):
        raise TypeError(f"{function}: out must be a tuple of two tensors, (values, indices)")
    for name, tensor, dtype in (("out[0] (values)", out[0], input.dtype), ("out[1] (indices)", out[1], index_dtype)):
        if tensor.dtype != dtype:
            raise RuntimeError(f"{function}: {name} must have dtype {dtype}, but it has {tensor.dtype}")
        check_writable(function, name, tensor, input.device)
    if out[0] is out[1]:
        raise RuntimeError(f"{function}: out[0] (values) and out[1] (indices) are the same tensor")
    refuse_autograd(function, (input, *out))


def write_out(function: str, results: Sequence[torch.Tensor], out: Sequence[torch.Tensor]) -> Any:
    """Copying the few results lets `out` have any strides, and even overlap the input."""
    for target, source in zip(out, results, strict=True):
        resize_out(function, target, source.shape, source.stride())
        target.copy_(source)
    return tuple(out)
