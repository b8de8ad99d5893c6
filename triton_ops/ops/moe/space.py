"""The family for the tuner: each problem's key, which configs are legal, and which are worth trying."""

import itertools
import math
from collections.abc import Iterator

import torch

from triton_ops.core.integers import ceil_pow2, powers_of_2
from triton_ops.core.tensors import VECTOR_BYTES
from triton_ops.ops.moe.configs import COLUMNS_RANGE, ROWS_RANGE, STAGES_RANGE, Copy, Copying, Grouped, Grouping, Tokens
from triton_ops.ops.topk.configs import Tile
from triton_ops.tuning.space import Key, Space, why_malformed, why_overloaded


def _router_key(tokens: Tokens) -> Key:
    experts = tokens.experts
    family = (tokens.dtype.itemsize, tokens.src.kind, experts.padded_count, experts.padded_per_group)
    return Key(family, (tokens.src.total, tokens.k), (tokens.dtype, experts))


def _router_outline(shape: tuple[int, ...], k: int, flags: str) -> Key:
    return Key((flags, shape[-1]), (math.prod(shape[:-1]), k))


def _why_illegal_router(config: Tile, tokens: Tokens) -> str | None:
    if config.span > tokens.experts.padded_per_group:
        return f"span is above {tokens.experts.padded_per_group}, the experts in a group rounded up to a power of two"
    # The tile holds logits, scores and keys of up to 64 bits.
    return why_malformed(config) or why_overloaded(
        config.rows * tokens.experts.padded_count, config.warps, torch.float64
    )


def _router_candidates(tokens: Tokens) -> Iterator[Tile]:
    slots = tokens.experts.padded_count
    for threads, warps in itertools.product(powers_of_2(1, tokens.most_threads), (1, 2, 4)):
        if min(2 if tokens.is_latency_bound else 4, slots) <= slots // threads:
            yield tokens.tile(threads, warps)


ROUTERS = Space(1, (Tile,), (0.5, 0.5), _router_key, _why_illegal_router, _router_candidates, outline=_router_outline)


def _copy_key(problem: Copying) -> Key:
    tokens = problem.tokens
    return Key((problem.dtype.itemsize, tokens.kind), (tokens.total, problem.k, tokens.length), problem.dtype)


def _why_illegal_copy(config: Copy, problem: Copying) -> str | None:
    return why_malformed(config) or why_overloaded(config.rows * config.width, config.warps, problem.dtype)


def _copy_candidates(problem: Copying) -> Iterator[Copy]:
    return itertools.starmap(problem.tile, itertools.product((512, 2048, 8192), (1, 2, 4), (4, 8)))


def _may_borrow_copy(config: Copy, problem: Copying) -> bool:
    return config.width <= ceil_pow2(problem.tokens.length)


COPIES = Space(1, (Copy,), (0.5, 0.5, 1), _copy_key, _why_illegal_copy, _copy_candidates, _may_borrow_copy)


def _grouped_key(problem: Grouping) -> Key:
    sizes = (problem.slots, problem.experts, problem.k_dim, problem.width)
    is_aligned = [each * problem.dtype.itemsize % VECTOR_BYTES == 0 for each in sizes[2:]]
    return Key((problem.dtype.itemsize, problem.in_tf32, problem.reads_tokens, *is_aligned), sizes, problem.dtype)


def _why_illegal_grouped(config: Grouped, problem: Grouping) -> str | None:
    limits = {"rows": (ROWS_RANGE[0], problem.largest.rows), "columns": (COLUMNS_RANGE[0], problem.largest.columns)}
    for name, (least, most) in (limits | {"stages": STAGES_RANGE}).items():
        if not least <= getattr(config, name) <= most:
            return f"{name} must be from {least} to {most}"
    if config.copies and not problem.reads_tokens:
        return "copies must be false, because the rows are already in the experts' order"
    too_large = None if problem.fits(config) else "its stages do not fit in shared memory"
    return why_malformed(config, exempt=("stages", "copies")) or too_large


def _grouped_candidates(problem: Grouping) -> Iterator[Grouped]:
    is_short = problem.mean_run <= 32 and problem.op != "grouped_gradient"
    heights = (16, 32, 64) if is_short else (64, 128)
    return itertools.starmap(Grouped, itertools.product(heights, (64, 128, 256), (3, 4), (False, True)))


def _may_borrow_grouped(config: Grouped, problem: Grouping) -> bool:
    usual = problem.choose_config()
    return usual.rows // 2 <= config.rows <= 2 * usual.rows


GROUPS = Space(
    1, (Grouped,), (0.5, 0.5, 1, 1), _grouped_key, _why_illegal_grouped, _grouped_candidates, _may_borrow_grouped
)
