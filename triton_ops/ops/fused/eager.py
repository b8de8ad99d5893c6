"""Check, plan and launch a training op for real tensors. All but the launch is cached by what the plan depends on."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from triton_ops.configs import overrides
from triton_ops.configs.lookup import choose
from triton_ops.configs.notation import TensorSpec
from triton_ops.ops.checks import check_device
from triton_ops.ops.fused.call import FusedCall
from triton_ops.ops.fused.tuning import FUSED
from triton_ops.ops.tensors import spec_of
from triton_ops.runtime.device import gpu_of, runs_kernels
from triton_ops.runtime.execution import bind
from triton_ops.runtime.plan import Plan
from triton_ops.runtime.rows import VECTOR_BYTES

Results = tuple[torch.Tensor, ...]


def run_eagerly(kind: type[FusedCall], *arguments: Any) -> Results:
    """`arguments` are those of the registered op."""
    layouts = tuple(
        [
            None if x is None else (x.device, x.shape, x.stride(), x.dtype, x.data_ptr() % VECTOR_BYTES == 0)
            for x in arguments[: kind.tensors]
        ]
    )
    operands = kind.tensors + kind.numbers
    return _prepare(kind, layouts, arguments[operands:])(*arguments[:operands])


def zeros(results: Sequence[TensorSpec], device: torch.device) -> Results:
    return tuple(torch.zeros(each.shape, dtype=each.dtype, device=device) for each in results)


@overrides.plan_cache
def _prepare(kind: Any, layouts: tuple[Any, ...], options: tuple[Any, ...]) -> Callable[..., Results]:
    call = kind(*(each and spec_of(*each[1:]) for each in layouts), *options)
    device, results = next(filter(None, layouts))[0], call.results()
    check_device(call.op, "its input", device)
    if call.is_vacuous():
        return lambda *_: zeros(results, device)
    is_tunable = call.op in FUSED and call.is_tunable()
    for listener in overrides.listeners if is_tunable else ():
        listener(call)
    if device.type == "meta":
        return lambda *_: zeros(results, device)
    if not runs_kernels(device):
        return call.reference

    def build(plan: Plan) -> Callable[..., Results]:
        return bind(plan, device, zeros(results, torch.device("meta")))

    gpu = gpu_of(device)
    if is_tunable:
        return choose(FUSED[call.op], call.op, gpu.name, call.problem(gpu.multiprocessors), build)[0]
    return build(call.plan(call.core(gpu.multiprocessors), None))
