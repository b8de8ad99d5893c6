"""Replaces the kernels behind `torch.topk`, `torch.kthvalue`, `torch.median` and `torch.nanmedian`.

Autograd, compilers and checkpoint policies still see aten's ops. `torch.quantile` has no kernel to replace: it is
made of a sort and a dozen other ops, above autograd.
"""

import functools
import itertools
import threading
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor

from triton_ops.core.checks import REAL_DTYPES
from triton_ops.core.compat import unregister, untraced
from triton_ops.core.entry import prepare, run_dispatched
from triton_ops.core.gpu import INTERPRETED
from triton_ops.core.memory import check_memory, keys_of
from triton_ops.core.op import Op, Operands, Options
from triton_ops.core.out import write_out
from triton_ops.ops.thresholds.kthvalue import Kthvalue, Median, Nanmedian
from triton_ops.ops.topk.topk import Topk

_switching = threading.Lock()
_library: torch.library.Library | None = None


def enable() -> AbstractContextManager[Any]:
    """Sends torch's `topk`, `kthvalue`, `median` and `nanmedian` on CUDA through our kernels, in all threads.

    It does so from now on, or in a `with` statement until the block ends.
    """
    return _switch(True)


def disable() -> AbstractContextManager[Any]:
    """Gives torch its own kernels back: from now on, or in a `with` statement until the block ends."""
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
    return _replace_kernels(["CUDA"] * torch.backends.cuda.is_built() + ["CPU"] * INTERPRETED, only_listens=False)


@functools.cache
def listen_on_cpu() -> torch.library.Library:
    """Lets `record_shapes` hear of those calls on CPU tensors, for good. torch's own kernels still compute them."""
    return _replace_kernels(["CPU"] * (not INTERPRETED), only_listens=True)


def _replace_kernels(keys: list[str], only_listens: bool) -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    for key, (name, translate) in itertools.product(keys, _TRANSLATIONS.items()):
        original = torch.library.get_kernel(f"aten::{name}", key).call_boxed
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            kernel = functools.partial(_kernel, original, translate, only_listens)
            library.impl(name, kernel, key, with_keyset=True, allow_override=True)
    return library


class _Call(NamedTuple):
    op: type[Op]
    operands: Operands
    options: Options
    reshape: Callable[[Any], Any] = lambda results: results  # to torch's


@untraced
def _kernel(
    original: Callable[..., Any],
    translate: Callable[..., _Call | None],
    only_listens: bool,
    keyset: Any,
    input: Tensor,
    *arguments: Any,
    **out: Tensor,
) -> Any:
    """A bad call goes to the `original` too, so that it raises torch's own error."""
    is_ours = input.dtype in REAL_DTYPES and (not out or _suits(input, **out))
    call = translate(input, *arguments) if is_ours else None
    if call and only_listens and (keys := keys_of(call.operands, may_record=False)):
        prepare(call.op, keys, call.options)
    if call is None or only_listens:
        return original(keyset, input, *arguments, **out)
    check_memory(call.op.name, out, out.values())
    results = call.reshape(run_dispatched(*call[:3]))
    return write_out(call.op.name, results, (out["values"], out["indices"])) if out else results


def _suits(input: Tensor, values: Tensor, indices: Tensor) -> bool:
    has_dtypes = values.dtype == input.dtype and indices.dtype == torch.int64
    return has_dtypes and input.device == values.device == indices.device


def _has_rank(input: Tensor, k: int, dim: int) -> bool:
    return -input.ndim <= dim < input.ndim and 0 < k <= input.shape[dim]


def _topk(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> _Call | None:
    options = (k, dim, largest, sorted, "value", torch.int64)
    return _Call(Topk, (input, None, None), options) if _has_rank(input, k, dim) else None


def _dropping(dim: int, keepdim: bool) -> Callable[[Any], Any]:
    """Drops `dim` in place, because autograd must not take the results for views."""
    return lambda results: results if keepdim else tuple([each.squeeze_(dim) for each in results])


def _kthvalue(input: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> _Call | None:
    return _Call(Kthvalue, (input, None), (k, dim), _dropping(dim, keepdim)) if _has_rank(input, k, dim) else None


def _median(op: type[Median], input: Tensor, dim: int, keepdim: bool = False) -> _Call | None:
    return _Call(op, (input,), (dim, False), _dropping(dim, keepdim)) if _has_rank(input, 1, dim) else None


def _median_of_all(op: type[Median], input: Tensor) -> _Call | None:
    return _Call(op, (input.reshape(-1),), (0, True), lambda x: x[0].squeeze_(0)) if input.numel() else None


_TRANSLATIONS: dict[str, Callable[..., _Call | None]] = {
    "topk": _topk,
    "topk.values": _topk,
    "kthvalue": _kthvalue,
    "kthvalue.values": _kthvalue,
    **{
        op.name + overload: functools.partial(translate, op)
        for op in (Median, Nanmedian)
        for overload, translate in ((".dim", _median), (".dim_values", _median), ("", _median_of_all))
    },
}
