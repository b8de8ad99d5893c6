"""Replaces the kernel behind `torch.topk`. Autograd, compilers and checkpoint policies still see `aten.topk`."""

import functools
import threading
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch

from triton_ops.core.checks import REAL_DTYPES
from triton_ops.core.compat import unregister, untraced
from triton_ops.core.device import INTERPRETED
from triton_ops.core.entry import prepare, run_dispatched
from triton_ops.core.memory import check_memory, keys_of
from triton_ops.core.out import write_out
from triton_ops.ops.topk.op import Topk

_switching = threading.Lock()
_library: torch.library.Library | None = None


def enable() -> AbstractContextManager[Any]:
    """Sends `torch.topk` and `Tensor.topk` on CUDA through our kernels, in all threads, from now on.

    In a `with` statement it does so until the block ends.
    """
    return _switch(True)


def disable() -> AbstractContextManager[Any]:
    """Gives `torch.topk` its own kernel back: from now on, or in a `with` statement until the block ends."""
    return _switch(False)


def _switch(on: bool) -> ExitStack:
    global _library
    with _switching:
        was_on = _library is not None
        if on and _library is None:
            _library = _override()
        elif not on and _library is not None:
            unregister(_library)
            _library = None
    restore = ExitStack()
    restore.callback(_switch, was_on)
    return restore


def _override() -> torch.library.Library:
    return _replace_kernels(["CUDA"] * torch.backends.cuda.is_built() + ["CPU"] * INTERPRETED, _topk)


@functools.cache
def listen_on_cpu() -> torch.library.Library:
    """Lets `record_shapes` hear of `torch.topk` on CPU tensors, for good. torch's own kernel still computes it."""
    return _replace_kernels(["CPU"] * (not INTERPRETED), functools.partial(_topk, only_listens=True))


def _replace_kernels(keys: list[str], replacement: Callable[..., Any]) -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    for key in keys:
        for name in ("topk", "topk.values"):
            kernel = functools.partial(replacement, torch.library.get_kernel(f"aten::{name}", key).call_boxed)
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
                library.impl(name, kernel, key, with_keyset=True, allow_override=True)
    return library


@untraced
def _topk(
    original: Callable[..., Any],
    keyset: Any,
    input: torch.Tensor,
    k: int,
    dim: int = -1,
    largest: bool = True,
    sorted: bool = True,
    only_listens: bool = False,
    **out: torch.Tensor,
) -> Any:
    """A bad call goes to the `original` too, so that it raises torch's own error."""
    if not _is_ours(input.shape, input.dtype, k, dim, sorted) or (out and not _suits(input, **out)):
        return original(keyset, input, k, dim, largest, sorted, **out)
    options = (k, dim, largest, sorted, "value")
    if only_listens:
        if keys := keys_of((input, None), may_record=False):
            prepare(Topk, keys, options)
        return original(keyset, input, k, dim, largest, sorted, **out)
    check_memory("topk", out, out.values())
    result = run_dispatched(Topk, (input, None), options)
    return write_out("topk", result, (out["values"], out["indices"])) if out else result


def _is_ours(shape: torch.Size, dtype: torch.dtype, k: int, dim: int, sorted: bool) -> bool:
    if dtype not in REAL_DTYPES or not -len(shape) <= dim < len(shape) or not 0 < k <= shape[dim]:
        return False
    # The one family in which we measured no gain on an H100: both sides spend their time sorting a few short rows.
    return not (dtype == torch.float64 and sorted and k > 256 and shape[dim] <= 4096 and shape.numel() <= 2**19)


def _suits(input: torch.Tensor, values: torch.Tensor, indices: torch.Tensor) -> bool:
    has_dtypes = values.dtype == input.dtype and indices.dtype == torch.int64
    return has_dtypes and input.device == values.device == indices.device
