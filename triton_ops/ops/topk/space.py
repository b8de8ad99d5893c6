"""Top-k for the config store: a problem's key, and which configs are legal for it."""

import math
import re
from collections.abc import Iterator

from triton_ops.core.device import MAX_WARPS, WARP
from triton_ops.core.integers import ceil_pow2
from triton_ops.core.tensors import dtype_name
from triton_ops.ops.topk.candidates import candidates
from triton_ops.ops.topk.configs import (
    MAX_TILE_K,
    SCRATCH_LIMIT,
    Block,
    Config,
    Drop,
    Nested,
    Prune,
    Radix,
    Sample,
    Selection,
    Tile,
    can_sort,
)
from triton_ops.ops.topk.heuristic import most_keys
from triton_ops.ops.topk.operands import COPY_WARPS
from triton_ops.ops.topk.planning import plan_topk
from triton_ops.tuning.space import Key, Space, why_malformed, why_overloaded

MAX_SEGMENTS = 1024


def _key_of(problem: Selection) -> Key:
    # Putting so few winners in order costs next to nothing.
    like_sorted = problem.sorted or problem.k <= MAX_TILE_K
    family = (
        problem.dtype.itemsize,
        problem.dtype.is_floating_point,
        problem.src.kind,
        like_sorted,
        problem.has_few_losers,
    )
    detail = (problem.dtype, problem.order, problem.sorted, bool(problem.lengths), bool(problem.starts))
    return Key(family, (problem.rows, problem.n, problem.k), detail)


def _outline(shape: tuple[int, ...], k: int, words: str) -> Key | None:
    dim = int(match[1]) if "--dim" in words and (match := re.search("--dim ([0-9]) ", words + " ")) else -1
    if dim >= len(shape) or (dim < 0 and "--dim" in words) or k > shape[dim]:
        return None
    n = shape[dim]
    return Key((words, k <= MAX_TILE_K, k == n, 32 * (n - k) <= n <= 2**30), (math.prod(shape) // n, n, k))


def _why_illegal(config: Config, problem: Selection) -> str | None:
    """A legal config also keeps the promise about scratch memory."""
    if fault := why_malformed(config, exempt=("segments", "split")):
        return fault
    if isinstance(config, Radix) and config.segments > MAX_SEGMENTS:
        return f"segments is above {MAX_SEGMENTS}"
    if not config.fits(problem):
        return f"it cannot take k = {problem.k} of n = {problem.n} {dtype_name(problem.dtype)} elements"
    if fault := next(filter(None, (why_overloaded(*share, problem.dtype) for share in _shares(config, problem))), None):
        return fault
    if problem.has_scratch_limit:
        try:
            scratch = plan_topk(problem, config).scratch_bytes
        except RuntimeError as error:
            return str(error)
        if scratch >= SCRATCH_LIMIT * problem.rows * problem.n * problem.dtype.itemsize:
            return f"its scratch memory would reach {SCRATCH_LIMIT:.0%} of the input"
    return None


def _shares(config: Config, problem: Selection) -> Iterator[tuple[int, int]]:
    """The elements that each stage holds at once, and its warps."""
    if isinstance(config, Tile):
        yield config.rows * ceil_pow2(problem.n), config.warps
    elif isinstance(config, Block):
        yield ceil_pow2(problem.n), config.warps
    elif isinstance(config, Drop):
        yield 4 * config.block, COPY_WARPS  # a column takes several registers
    elif isinstance(config, Nested):
        yield config.group * config.chunk, COPY_WARPS
    elif isinstance(config, Prune):
        yield config.group * config.chunk, COPY_WARPS if config.split else config.warps
        yield config.keys(problem), config.warps
    elif isinstance(config, Sample):
        yield config.size, MAX_WARPS // 2 if config.split else config.warps
        yield config.group, COPY_WARPS if config.split else config.warps
        yield 0 if config.ends_in_radix(problem) else config.capacity(problem), config.warps


def _may_borrow(config: Config, problem: Selection) -> bool:
    """Not across the cliffs that lie between close shapes."""
    if isinstance(config, Tile):
        return max(WARP * config.warps // config.rows, 1) >= Tile.fewest_threads(problem)
    if isinstance(config, Nested | Drop):
        return True
    if problem.sorted_width and not can_sort(config, problem):
        return False
    if isinstance(config, Block):
        has_enough_warps = problem.n <= 64 * WARP * config.warps
        return problem.n <= most_keys(problem) and (has_enough_warps or not problem.is_latency_bound)
    if isinstance(config, Radix):
        return True
    if not config.split and problem.rows < problem.multiprocessors:
        return False
    if isinstance(config, Prune):
        return 2 * problem.k * config.chunk <= problem.n and (
            config.split or config.keys(problem) <= most_keys(problem)
        )
    held = min(config.capacity(problem), problem.max_candidates)
    return problem.suits_sampling and held <= 32 * WARP * config.warps


_ALGORITHMS = (Tile, Block, Prune, Nested, Sample, Radix, Drop)
_WEIGHTS = (0.5, 1, 1)  # rows only decide how full the GPU is
TOPK = Space(
    3,
    _ALGORITHMS,
    _WEIGHTS,
    _key_of,
    _outline,
    _why_illegal,
    candidates,
    _may_borrow,
    lender="topk",
    still_serving=(2,),
)
