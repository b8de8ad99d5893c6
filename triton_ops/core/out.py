"""torch's rules for `out=`."""

import warnings
from collections.abc import Iterable, Sequence

import torch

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
