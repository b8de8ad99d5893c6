"""Finds out what a small module computes, by running its code on random tensors on the CPU.

The module's own tensors are not used, so they may be sharded, offloaded or on the meta device.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import Module

from triton_ops.core.compat import ignoring_all_modes
from triton_ops.integrations.transformers.replacing import original_class


@contextlib.contextmanager
def probing() -> Iterator[None]:
    """Makes the outcome the same in any program, and leaves no trace in that program's random numbers."""
    with ignoring_all_modes(), torch.random.fork_rng([]), torch.inference_mode(False), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        with torch.autocast("cpu", enabled=False):
            yield


def stand_in(module: Module, dtype: torch.dtype) -> Any:
    """Returns a module of the same class and settings, with normal noise for its tensors and with no hooks."""
    twin: Any = object.__new__(original_class(module))
    Module.__init__(twin)
    vars(twin).update({name: x for name, x in vars(module).items() if name not in (*vars(twin), "forward")})
    twin.training = module.training
    for name in (*module._parameters, *module._buffers):
        own = getattr(module, name)
        vars(twin)[name] = own if own is None else torch.randn(own.shape, dtype=torch.float32).to(dtype)
    for name, child in module._modules.items():
        vars(twin)[name] = child if child is None else stand_in(child, dtype)
    return twin


def settings_of(module: Module) -> tuple[Any, ...]:
    """Returns a key that is equal for modules whose stand-ins are alike."""
    plain = [(name, x) for name, x in vars(module).items() if isinstance(x, (int, float, str)) or callable(x)]
    tensors = [(name, x is not None and x.shape) for name, x in (*module._parameters.items(), *module._buffers.items())]
    children = [(name, settings_of(child)) for name, child in module.named_children()]
    own = [each for each in plain if each[0] not in ("layer_idx", "forward", "_old_forward")]
    return original_class(module), *own, *tensors, *children


def attribute_among(module: Any, *names: str) -> str | None:
    """Returns the first name under which the module has a number."""
    return next((name for name in names if isinstance(getattr(module, name, None), (int, float))), None)
