"""Picks each algorithm's tile, and then the algorithm that should take the least time.

The estimates are in picoseconds for one query and kv head. They were fitted to 16-bit floats on an H100.
"""

from dataclasses import replace
from typing import Any, TypeVar

from triton_ops.core.integers import ceil_div, ceil_pow2, clamp, floor_pow2, round_up
from triton_ops.ops.attention.configs import (
    FEWEST_HEADS,
    MOST_COEFFICIENT_BYTES,
    AttentionProblem,
    Blocks,
    Config,
    Gather,
    Latent,
    Masked,
    why_illegal,
)

_Tiled = TypeVar("_Tiled", Gather, Masked, Blocks)
_LAUNCH = 5e6  # picoseconds for each small launch


def _fitted(problem: AttentionProblem, config: _Tiled, *limits: dict[str, Any]) -> _Tiled:
    """Lowers the config's fields to one set of limits after another, until it fits in shared memory."""
    for each in (*limits, {"stages": 1 + problem.gpu.has_tma}):
        if problem.shared_memory(config) > problem.gpu.shared_memory:
            config = replace(config, **{name: min(most, getattr(config, name)) for name, most in each.items()})
    return config


def choose_gather(problem: AttentionProblem) -> Gather:
    width = sum(problem.key_widths if problem.is_backward else problem.value_widths)
    if problem.dtype.itemsize == 4:
        heads, slots = clamp(floor_pow2(4096 // width), FEWEST_HEADS, 16), 32 if width <= 128 else 16
        if width > 256:  # the registers spill anyway, so a step should do as much as shared memory allows
            heads, slots = clamp(ceil_pow2(problem.group), FEWEST_HEADS, 16), 32
        config = Gather(heads, slots, stages=2, warps=4)
    else:
        # Hopper's faster instruction takes at least 16 heads. With wide rows, only a short step lets programs overlap.
        heads, is_wide = clamp(ceil_pow2(problem.group), 16, min(floor_pow2(20000 // width), 64)), width > 192
        slots = 32 if is_wide and heads == 16 and not problem.is_backward else 64
        config = Gather(heads, slots, 5 if is_wide and problem.is_backward else 3, warps=4)
    return _fitted(problem, config, {"stages": 3}, {"heads": 16}, {"slots": 32}, {"slots": 16}, {"heads": FEWEST_HEADS})


def choose_masked(problem: AttentionProblem) -> Masked:
    width = problem.both_widths
    if problem.dtype.itemsize == 4:
        config = Masked(16 if width > 256 else 64 if problem.is_backward else 32, 32, stages=2, warps=4)
    elif problem.is_backward and not problem.recomputes_coefficients:
        config = Masked(128, 64, stages=5, warps=8)
    else:  # two small programs on a multiprocessor overlap one's softmax with the other's matmuls
        config = Masked(64, 64, stages=3, warps=4) if width <= 256 else Masked(128, 64, stages=3, warps=8)
    return _fitted(problem, config, {"keys": 32}, {"stages": 3}, {"rows": 64, "warps": 4}, {"rows": 32}, {"rows": 16})


def choose_blocks(problem: AttentionProblem) -> Blocks:
    config = (
        Blocks(32, 5, 8 if problem.block_keys > 64 else 4) if problem.is_backward else Blocks(64, stages=3, warps=4)
    )
    if problem.dtype.itemsize == 4:
        config = replace(config, rows=16, stages=2)
    return _fitted(problem, config, {"stages": 3})


def estimates(problem: AttentionProblem) -> dict[Config, float]:
    """Returns the time of each legal algorithm, with the tile that suits it."""
    if problem.suits_latent:
        return {Latent(): 1}
    gather, masked, blocks = choose_gather(problem), choose_masked(problem), choose_blocks(problem)
    # float32 slows the matmuls by so much more than it slows gathering.
    slowdown = 1 if problem.dtype.itemsize == 2 else 10 if problem.is_backward else 5
    others: dict[Config, float] = {masked: _masked_time(problem), blocks: _blocks_time(problem)}
    legal = {config: slowdown * time for config, time in others.items() if not why_illegal(config, problem)}
    return {gather: _gather_time(problem, gather), **legal}


def choose_config(problem: AttentionProblem) -> Config:
    times = estimates(problem)
    return min(times, key=times.__getitem__)


def _visible(problem: AttentionProblem) -> float:
    """The keys among which a query chooses on average. Its indices are taken to be causal, with a window or without."""
    return problem.n - min(problem.q_len, problem.n) / 2


def _slots(problem: AttentionProblem) -> float:
    return min(problem.k * problem.block, _visible(problem))


def _by_slot_time(problem: AttentionProblem) -> float:
    return 120 + 1.7 * (problem.d + problem.dv * problem.has_value) * problem.dtype.itemsize / 2


def _by_block_time(problem: AttentionProblem) -> float:
    elements = round_up(problem.group, FEWEST_HEADS) * problem.both_widths
    return (115 + elements * (0.25 + 0.011 * problem.block) * problem.dtype.itemsize / 2) / problem.block


def adds_up_by_block(problem: AttentionProblem) -> bool:
    """Which way gathering takes to the keys' gradient. See `key_plan.py`. A tile of terms takes up to 128 heads."""
    return problem.group > 128 or _by_block_time(problem) < _by_slot_time(problem)


def _gather_time(problem: AttentionProblem, config: Gather) -> float:
    """It pays for the bytes of each slot."""
    width = sum(problem.key_widths) + sum(problem.value_widths)
    of_a_slot = ceil_div(problem.group, config.heads) * width * (0.25 + 0.005 * config.heads)
    if problem.is_backward:
        of_a_slot = 1.2 * of_a_slot + min(_by_slot_time(problem), _by_block_time(problem))
    return _slots(problem) * of_a_slot


def _masked_time(problem: AttentionProblem) -> float:
    """It pays for each head with each visible key, and for packing all keys."""
    width, heads = problem.both_widths, round_up(problem.q_len * problem.group, 128) / problem.q_len
    of_a_pair = 0.55 + 0.0031 * width
    if problem.is_backward and problem.recomputes_coefficients:
        of_a_pair *= 2.3
    elif problem.is_backward:
        # With many keys, a chunk has too few programs for the GPU.
        wave_bytes = problem.gpu.multiprocessors * 128 * 2 * problem.n * problem.dtype.itemsize
        of_a_pair = (2.4 + 0.005 * width) * max(wave_bytes / MOST_COEFFICIENT_BYTES, 1)
    packing = 1.5 * problem.n * width / problem.q_len + 3 * _LAUNCH / (problem.rows * problem.kv_heads)
    return _visible(problem) * heads * of_a_pair + packing


def _blocks_time(problem: AttentionProblem) -> float:
    """It pays for each head with each chosen block, for the partials, for each program's start, and for the sort."""
    width, entries = problem.both_widths, _slots(problem) / problem.block
    of_a_pair = 1 + 0.011 * width if problem.is_backward else 0.8 + 0.0043 * width
    of_a_partial = 0.75 * (problem.key_width if problem.is_backward else problem.value_width)
    heads = entries * problem.group + 128 * min(entries, problem.blocks / min(problem.q_len, 2048))
    sorting = 100 * entries + 8 * _LAUNCH / (problem.rows * problem.kv_heads)
    return heads * (problem.block_keys * of_a_pair + of_a_partial) + sorting
