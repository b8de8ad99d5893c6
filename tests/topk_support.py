"""The oracle of top-k, and a way to force an algorithm."""

import dataclasses

import torch
from support import assert_same_bits

from triton_ops.ops.topk.eager import problem_of
from triton_ops.ops.topk.planning import plan_topk
from triton_ops.reference import as_bits
from triton_ops.runtime.execution import bind

_GUARD = 64
_POISON = 0x5A


def assert_matches_oracle(result, input, k, dim=-1, largest=True, sorted=True):
    input = input.detach().cpu()
    indices = torch.sort(input, dim=dim, descending=largest, stable=True).indices.narrow(dim, 0, k)
    if not sorted:
        indices = indices.sort(dim).values
    assert_same_bits(result[1], indices)
    assert_same_bits(result[0], as_bits(input).gather(dim, indices).view(input.dtype))


def check_forced(config, input, k, dim=-1, largest=True, sorted=True):
    """Runs `config` into poisoned outputs and scratch memory, each with a guard band on both sides."""
    plan = plan_topk(problem_of(input, k, dim, largest, sorted), config)
    shape = input.narrow(dim, 0, k).shape
    sizes = (shape.numel() * input.element_size(), shape.numel() * 8, plan.scratch_bytes)
    memory = [torch.full((size + 2 * _GUARD,), _POISON, dtype=torch.uint8, device=input.device) for size in sizes]
    values, indices, scratch = (piece[_GUARD:-_GUARD] for piece in memory)
    result = values.view(input.dtype).view(shape), indices.view(torch.int64).view(shape)

    bind(dataclasses.replace(plan, scratch_bytes=0), input.device)(input, *result, scratch)

    assert_matches_oracle(result, input, k, dim, largest, sorted)
    for piece in memory:
        assert (piece[:_GUARD] == _POISON).all()
        assert (piece[-_GUARD:] == _POISON).all()


def plan_for(shape, k, dtype=torch.float32, dim=-1, largest=True, sorted=True, config=None):
    """The plan for a contiguous tensor that need not exist."""
    like = torch.empty(shape, dtype=dtype, device="meta")
    return plan_topk(problem_of(like, k, dim, largest, sorted), config)
