"""Top-k for the config store: a call as text, its key, and which configs are legal."""

import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from triton_ops.configs import notation
from triton_ops.configs.notation import Flags, TensorSpec
from triton_ops.configs.space import Call, Key, Space, malformation
from triton_ops.kernels.topk.order import Order
from triton_ops.ops.tensors import one_for_each_row, rows_of
from triton_ops.ops.topk.checks import RANKINGS, result_shape
from triton_ops.ops.topk.configs import (
    MAX_TILE_K,
    SCRATCH_LIMIT,
    Block,
    Config,
    Lengths,
    Nested,
    Problem,
    Prune,
    Radix,
    Sample,
    Tile,
    can_sort,
)
from triton_ops.ops.topk.operands import COPY_WARPS
from triton_ops.ops.topk.planning import plan_topk
from triton_ops.runtime.device import MAX_WARPS, WARP
from triton_ops.runtime.integers import ceil_pow2

_MAX_SEGMENTS = 1024


@dataclass(frozen=True)
class TopkCall:
    """Checked arguments that select something, from at least one dimension."""

    input: TensorSpec
    k: int
    dim: int = -1
    largest: bool = True
    sorted: bool = True
    by: str = "value"
    lengths: TensorSpec | None = None
    op = "topk"

    def __str__(self) -> str:
        options = {"--smallest": not self.largest, "--unsorted": not self.sorted, "--lengths": bool(self.lengths)}
        return notation.call_line(self.op, self.input, self.k, self.ranking_options | options)

    @property
    def ranking_options(self) -> dict[str, bool]:
        rank = len(self.input.shape)
        return {f"--dim {self.dim % rank}": self.dim % rank != rank - 1, f"--by {self.by}": self.by != "value"}

    @property
    def result(self) -> TensorSpec:
        """The values."""
        shape = list(self.input.shape)
        shape[self.dim] = self.k
        return notation.contiguous(shape, self.input.dtype)

    def problem(self, multiprocessors: int) -> Problem:
        src, dst = rows_of(self.input, self.dim), rows_of(self.result, self.dim, like=self.input, wide=False)
        lengths = self.lengths and Lengths(self.lengths.dtype, one_for_each_row(self.lengths, self.input, self.dim))
        order = Order(self.largest, self.by == "abs")
        return Problem(self.input.dtype, src, dst, order, self.sorted, multiprocessors, lengths or None)


def selections(op: str, flags: Flags) -> list[TopkCall]:
    """The calls of `topk` that the flags describe, for `op`, which has checked that it takes them."""
    largest, sorted = (not notation.parse_switch(flags, name) for name in ("smallest", "unsorted"))
    ks, dims = notation.parse_ints(flags, "k"), notation.parse_ints(flags, "dim", -1)
    calls = []
    for input, k, dim, by in itertools.product(
        notation.parse_tensors(flags), ks, dims, notation.parse_choices(flags, "by", RANKINGS)
    ):
        if k < 1 or not input.shape:
            raise ValueError(f"--k {k} of --shape {input.layout} leaves nothing to choose")
        try:
            result_shape(input.shape, input.dtype, k, dim, op)
        except (RuntimeError, IndexError) as error:
            raise ValueError(str(error)) from None
        rows = [size for axis, size in enumerate(input.shape) if axis != dim % len(input.shape)]
        lengths = notation.contiguous(rows, torch.int64) if notation.parse_switch(flags, "lengths") else None
        calls.append(TopkCall(input, k, dim, largest, sorted, by, lengths))
    return calls


def _calls_of(op: str, flags: Flags) -> list[Call]:
    if op != "topk":
        raise ValueError(f"{notation.quoted(op)} is not topk")
    notation.check_flags(op, flags, ("shape", "k"), ("dtype", "dim", "smallest", "unsorted", "by", "lengths"))
    return list(selections(op, flags))


def _key_of(problem: Problem) -> Key:
    # Putting so few winners in order costs next to nothing.
    like_sorted = problem.sorted or problem.k <= MAX_TILE_K
    family = (problem.dtype.itemsize, problem.dtype.is_floating_point, problem.src.kind, like_sorted)
    detail = (problem.dtype, problem.order, problem.sorted, bool(problem.lengths))
    return Key(family, (problem.rows, problem.n, problem.k), detail)


def _outline(shape: tuple[int, ...], k: int, words: str) -> Key | None:
    dim = int(match[1]) if "--dim" in words and (match := re.search("--dim ([0-9]) ", words + " ")) else -1
    if dim >= len(shape) or (dim < 0 and "--dim" in words):
        return None
    return Key((words, k <= MAX_TILE_K), (math.prod(shape) // shape[dim], shape[dim], k))


def _objection(config: Config, problem: Problem) -> str | None:
    """A legal config is exact, compiles in seconds, and keeps the promise about scratch memory."""
    if fault := malformation(config, exempt=("segments", "split")):
        return fault
    if isinstance(config, Radix) and config.segments > _MAX_SEGMENTS:
        return f"segments is above {_MAX_SEGMENTS}"
    if not config.fits(problem):
        return f"it cannot take k = {problem.k} of n = {problem.n} {notation.dtype_name(problem.dtype)} elements"
    if fault := next(filter(None, (overload(*share, problem.dtype) for share in _shares(config, problem))), None):
        return fault
    if problem.has_scratch_limit:
        try:
            scratch = plan_topk(problem, config).scratch_bytes
        except RuntimeError as error:
            return str(error)
        if scratch >= SCRATCH_LIMIT * problem.rows * problem.n * problem.dtype.itemsize:
            return f"its scratch memory would reach {SCRATCH_LIMIT:.0%} of the input"
    return None


def overload(elements: int, warps: int, dtype: torch.dtype) -> str | None:
    """Kernels are unrolled, so past this share they spill and take several times as long to compile."""
    if elements > (64 if dtype.itemsize == 8 else 128) * WARP * warps:
        return "it gives each thread more than its registers hold; it needs more warps or smaller blocks"
    return None


def _shares(config: Config, problem: Problem) -> Iterator[tuple[int, int]]:
    """The elements that each stage holds at once, and its warps."""
    if isinstance(config, Tile):
        yield config.rows * ceil_pow2(problem.n), config.warps
    elif isinstance(config, Block):
        yield ceil_pow2(problem.n), config.warps
    elif isinstance(config, Nested):
        yield config.group * config.chunk, COPY_WARPS
    elif isinstance(config, Prune):
        yield config.group * config.chunk, COPY_WARPS if config.split else config.warps
        yield config.keys(problem), config.warps
    elif isinstance(config, Sample):
        yield config.size, MAX_WARPS // 2 if config.split else config.warps
        yield config.group, COPY_WARPS if config.split else config.warps
        yield 0 if config.ends_in_radix(problem) else config.capacity(problem), config.warps


def _may_borrow(config: Config, problem: Problem) -> bool:
    """Not across the cliffs that lie between close shapes."""
    if isinstance(config, Tile):
        return max(WARP * config.warps // config.rows, 1) >= Tile.fewest_threads(problem)
    if isinstance(config, Nested):
        return True
    if problem.network and not can_sort(config, problem):
        return False
    if isinstance(config, Block):
        return not problem.is_latency_bound or problem.n <= 32 * WARP * config.warps
    if isinstance(config, Radix):
        return True
    if not config.split and problem.rows < problem.multiprocessors:
        return False
    if isinstance(config, Prune):
        return 2 * problem.k * config.chunk <= problem.n
    return problem.suits_sampling and min(config.capacity(problem), problem.max_block) <= 32 * WARP * config.warps


TOPK = Space(
    revision=2,
    algorithms=(Tile, Block, Prune, Nested, Sample, Radix),
    weights=(0.5, 1, 1),  # rows only decide how full the GPU is
    calls_of=_calls_of,
    key_of=_key_of,
    objection=_objection,
    plan=plan_topk,
    outline=_outline,
    may_borrow=_may_borrow,
)
