"""Decides when a call may skip torch's dispatcher, which costs more than a small launch does."""

import torch
from torch.autograd import forward_ad

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


def needs_dispatcher(tensor: torch.Tensor) -> bool:
    """Whether something must see the call as one op: a compiler, a tracer, a subclass, a mode or a transform."""
    return (
        torch.compiler.is_compiling()
        or type(tensor) not in _PLAIN_TYPES
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state() is not None
        or tensor.is_neg()  # its memory does not hold its values
    )


def needs_autograd(tensor: torch.Tensor) -> bool:
    return (tensor.requires_grad and torch.is_grad_enabled()) or forward_ad._current_level >= 0
