"""The oracle of top-k, and a way to force an algorithm."""

import dataclasses
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tests.support import DEVICE, as_bits, assert_same_bits, described
from triton_ops.core.execution import bind
from triton_ops.core.gpu import UNNAMED_GPU, gpu_of
from triton_ops.device.loads import sampled_columns
from triton_ops.ops.topk.cases import TopkCase
from triton_ops.ops.topk.configs import Block, Cluster, Nested, Prune, Radix, Sample, Tile
from triton_ops.tuning.verify import has_same_bits

_GUARD = 64
_POISON = 0x5A


class Case(NamedTuple):
    config: object
    n: int
    k: int


ALGORITHMS = {
    "tile": Case(Tile(rows=4, span=8, warps=1), 64, 6),
    "block": Case(Block(warps=2), 512, 21),
    "cluster": Case(Cluster(members=1, warps=2), 512, 21),
    "prune-fused": Case(Prune(chunk=16, group=32, headroom=1, warps=2, split=False), 1200, 13),
    "prune-split": Case(Prune(chunk=16, group=32, headroom=1, warps=2, split=True), 1200, 13),
    "nested": Case(Nested(chunk=16, group=32), 1200, 13),
    "sample-fused": Case(Sample(size=256, group=512, warps=1, split=False), 1200, 40),
    "sample-split": Case(Sample(size=256, group=2048, warps=1, split=True), 1200, 40),
    "radix": Case(Radix(segments=2, warps=4), 2400, 500),
}


def oracle_indices(input, k, dim=-1, largest=True, sorted=True, by="value"):
    input = input.detach().cpu()
    if by == "abs" and input.is_floating_point():
        input = input.abs()
    elif by == "abs":  # Python's integers have room for every magnitude
        magnitudes = [abs(each) - 2**62 for each in input.flatten().tolist()]
        input = torch.tensor(magnitudes, dtype=torch.int64).view(input.shape)
    indices = torch.sort(input, dim=dim, descending=largest, stable=True).indices.narrow(dim, 0, k)
    return indices if sorted else indices.sort(dim).values


def assert_matches_oracle(result, input, k, dim=-1, largest=True, sorted=True):
    input, indices = input.detach().cpu(), oracle_indices(input, k, dim, largest, sorted)
    assert_same_bits(result[1], indices)
    assert_same_bits(result[0], as_bits(input).gather(dim, indices).view(input.dtype))


def check_forced(config, input, k, dim=-1, largest=True, sorted=True, **changes):
    """Runs `config` into poisoned outputs and scratch memory, each with a guard band on both sides."""
    call = _described(input, k, dim, largest, sorted)
    plan = call.plan(dataclasses.replace(call.problem(gpu_of(input.device)), **changes), config)
    shape = input.narrow(dim, 0, k).shape
    sizes = (shape.numel() * input.element_size(), shape.numel() * 8, plan.scratch_bytes)
    memory = [torch.full((size + 2 * _GUARD,), _POISON, dtype=torch.uint8, device=input.device) for size in sizes]
    values, indices, scratch = (piece[_GUARD:-_GUARD] for piece in memory)
    result = values.view(input.dtype).view(shape), indices.view(torch.int64).view(shape)

    bind(dataclasses.replace(plan, scratch_bytes=0), input.device)(input, None, None, *result, scratch)

    assert_matches_oracle(result, input, k, dim, largest, sorted)
    for piece in memory:
        assert (piece[:_GUARD] == _POISON).all()
        assert (piece[-_GUARD:] == _POISON).all()


def plan_for(shape, k, dtype=torch.float32, dim=-1, largest=True, sorted=True, config=None):
    """The plan for a contiguous tensor that need not exist."""
    call = _described(torch.empty(shape, dtype=dtype, device="meta"), k, dim, largest, sorted)
    return call.plan(call.problem(UNNAMED_GPU), config)


def _described(input, k, dim, largest, sorted, by="value", lengths=None):
    return described(TopkCase, (input, lengths, None), k, dim, largest, sorted, by, torch.int64)


def selection_of(input, *arguments):
    return _described(input, *arguments).problem(gpu_of(input.device))


def is_exact(result, input, *arguments):
    """By the reference on the input's own device, which is quicker than the oracle at full size."""
    expected = _described(input, *arguments).expected(input.detach(), arguments[5] if arguments[5:] else None, None)
    return all(map(has_same_bits, result, expected))


@triton.jit
def _store_sampled_columns(columns_ptr, length, SAMPLE: tl.constexpr, RUN: tl.constexpr):
    tl.store(columns_ptr + tl.arange(0, SAMPLE), tl.ravel(sampled_columns(length, SAMPLE, RUN)))


def sampled(n, size, run):
    columns = torch.empty(size, dtype=torch.int64, device=DEVICE)
    _store_sampled_columns[(1,)](columns, n, size, run)
    return columns
