"""Check, plan and launch a program for real tensors. All but the launch is cached by what the plan depends on."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from triton_ops import reference
from triton_ops.ops.chain.planning import plan_chain
from triton_ops.ops.chain.program import Program, infer_results
from triton_ops.ops.pointwise.configs import problem_of
from triton_ops.ops.pointwise.eager import keys_of, number_check, signatures_of, with_strides
from triton_ops.ops.pointwise.inference import Inferred, Signature
from triton_ops.runtime.device import runs_kernels
from triton_ops.runtime.execution import bind, bind_single

Run = Callable[[Sequence[Any]], Sequence[torch.Tensor]]  # from a program's operands to its results


def prepare(program: Program, operands: Sequence[Any]) -> Run:
    """The function that runs `program` on operands that are laid out like these."""
    return _prepare(program, torch.get_default_dtype(), *keys_of(operands))


@functools.lru_cache(maxsize=4096)
def _prepare(program: Program, default_dtype: torch.dtype, *keys: Any) -> Run:
    signatures = signatures_of(keys)
    results = infer_results(program, signatures)
    if results[0].result.device.type == "cpu" and not runs_kernels(results[0].result.device):
        return _by_reference(program, results)
    by_shape: dict[Any, list[int]] = {}
    for position, (_, layout) in enumerate(results):
        by_shape.setdefault(layout.shape, []).append(position)
    launches = [_bind([results[at] for at in group], signatures) for group in by_shape.values()]
    if len(launches) == 1:
        return launches[0]
    order = [at for group in by_shape.values() for at in group]

    def run(operands: Sequence[Any]) -> Sequence[torch.Tensor]:
        made = dict(zip(order, [tensor for launch in launches for tensor in launch(operands)], strict=True))
        return tuple(made[position] for position in range(len(results)))

    return run


def _bind(results: Sequence[Inferred], signatures: Sequence[Signature]) -> Run:
    """One launch, for results of one shape."""
    values, layouts = zip(*results, strict=True)
    device = layouts[0].device
    likes = [each.empty("meta") for each in layouts]
    if 0 in layouts[0].shape or device.type == "meta":
        return lambda operands: tuple(each.empty() for each in layouts)
    plan = plan_chain(problem_of(values, [*signatures, *layouts]))
    if len(likes) == 1:
        run_single = bind_single(plan, device, likes[0])
        return lambda operands: (run_single(operands),)
    run = bind(plan, device, likes)
    return lambda operands: run(*operands)


def _by_reference(program: Program, results: Sequence[Inferred]) -> Run:
    check_numbers = number_check([each.value for each in results])

    @torch.no_grad()
    def run(operands: Sequence[Any]) -> Sequence[torch.Tensor]:
        check_numbers(operands)
        pairs = zip(program.evaluate(operands, reference.pointwise), results, strict=True)
        return tuple(with_strides(tensor, layout.strides) for tensor, (_, layout) in pairs)

    return run
