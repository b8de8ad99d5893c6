"""Attention for the tuner: a problem's key, and which configs are worth trying."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from triton_ops.core.integers import ceil_pow2
from triton_ops.ops.attention.configs import (
    AttentionProblem,
    Blocks,
    Config,
    Gather,
    Latent,
    Masked,
    why_illegal,
)
from triton_ops.ops.attention.heuristic import choose_config, estimates
from triton_ops.tuning.space import Key, Space


def _key_of(problem: AttentionProblem) -> Key:
    heads = (ceil_pow2(problem.group), problem.key_widths, problem.value_widths, problem.has_value, problem.is_aligned)
    family = (problem.is_backward, problem.dtype.itemsize, problem.in_tf32, *heads, problem.block)
    detail = (problem.dtype, problem.batches, problem.kv_heads, problem.group, problem.d, problem.dv, problem.choices)
    return Key(family, (problem.rows * problem.kv_heads, problem.n, problem.k), detail)


def _candidates(problem: AttentionProblem) -> Iterator[Config]:
    """An algorithm that should take over twice as long as the best gets only one try."""
    times = estimates(problem)
    yield from times
    for config in (each for each, time in times.items() if time <= 2 * min(times.values())):
        if isinstance(config, Gather):
            tiles = itertools.product((config.slots // 2, config.slots, 2 * config.slots), (3, 5))
            yield from (replace(config, slots=slots, stages=stages) for slots, stages in tiles)
            yield replace(config, heads=config.heads // 2)
        elif isinstance(config, Masked):
            for rows, keys, stages in itertools.product((64, 128), (32, 64), (3, 5)):
                yield Masked(rows, keys, stages, warps=rows // 16)
        elif isinstance(config, Blocks):
            yield from (
                replace(config, rows=rows, stages=stages) for rows, stages in itertools.product((32, 64), (3, 5))
            )


def _may_borrow(config: Config, problem: AttentionProblem) -> bool:
    """The algorithms grow differently with the length, so a neighbour's choice between them says little."""
    return type(config) is type(choose_config(problem))


ATTENTION = Space(1, (Gather, Latent, Masked, Blocks), (0.5, 1, 1), _key_of, why_illegal, _candidates, _may_borrow)
