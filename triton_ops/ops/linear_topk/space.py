"""The problem of `linear_topk`, its two algorithms, and the choice between them."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from triton_ops.core.device import WARP, Gpu
from triton_ops.core.integers import ceil_div, ceil_pow2, clamp, floor_pow2, round_up
from triton_ops.core.rows import Rows
from triton_ops.core.tensors import TensorSpec
from triton_ops.kernels.tile_product import STEP
from triton_ops.kernels.topk.order import Order
from triton_ops.ops.dense_product import suits_tiles
from triton_ops.ops.topk.configs import Selection
from triton_ops.tuning.space import Key, Space, why_malformed

MOST_SCRATCH = 2**27  # bytes, for the scores or the candidates of one band of rows
_FEW_SCORES = 2**23  # bytes; below this, the launches cost more than the scores do
MOST_IN_BAND = 2**16
BLOCK = 128
RESCORED_ROWS = 64  # the fewest for which Triton uses the first product's instruction
_FAST_SHARED_MEMORY = 200_000  # the GPUs with this much also load tiles in hardware, as `Chunks` needs to be fast


@dataclass(frozen=True)
class Scoring:
    """The k best scores of `rows` rows of `width` against a table of `n`."""

    dtype: torch.dtype
    rows: int
    width: int
    n: int
    k: int
    order: Order
    sorted: bool
    packs_for_tiles: bool  # whether the table has the product's dtype, but not a layout that a descriptor can take
    multiprocessors: int
    shared_memory: int
    partial_bytes: int = 0  # of a softmax's partials, for each row

    @property
    def has_fast_tiles(self) -> bool:
        return self.shared_memory >= _FAST_SHARED_MEMORY

    def why_no_tiles(self) -> str | None:
        if self.dtype.itemsize != 2 or not self.width or max(self.n, self.width) >= 2**30:
            return "it takes 16-bit floats, and sizes from 1 to 2**30 - 1"
        return None

    def why_no_room(self, shared_memory: int, pieces: int) -> str | None:
        """For a launch that counts so many `pieces` of work in 32 bits."""
        if shared_memory > self.shared_memory:
            return f"it needs {shared_memory} bytes of shared memory, and there are {self.shared_memory}"
        return "its band has too many rows" if pieces >= 2**30 else None

    def resident(self, config: Any) -> int:
        """The programs of a config with tiles that the GPU holds at once."""
        return (2 if 2 * config.shared_memory(self) <= self.shared_memory else 1) * self.multiprocessors

    def rescoring_stages(self, config: Any) -> int:
        """So that the second product fits wherever the first does."""
        return min(config.stages, ceil_div(self.width, STEP.value), 3)

    def among(self, src: Rows, dst: Rows, is_final: bool) -> Selection:
        """Every choice but the last keeps its winners in index order, so that the next one breaks ties by it."""
        return Selection(self.dtype, src, dst, self.order, self.sorted and is_final, self.multiprocessors)


def scoring_of(
    dtype: torch.dtype,
    input: TensorSpec,
    weight: TensorSpec,
    k: int,
    gpu: Gpu,
    largest: bool = True,
    sorted: bool = True,
    partial_bytes: int = 0,
) -> Scoring:
    (n, width), packs = weight.shape, weight.dtype == dtype and not suits_tiles(weight)
    sizes, order = (math.prod(input.shape[:-1]), width, n, k), Order(largest)
    return Scoring(dtype, *sizes, order, sorted, packs, gpu.multiprocessors, gpu.shared_memory, partial_bytes)


@dataclass(frozen=True)
class Slices:
    """torch multiplies a `band` of rows with `blocks` times 128 rows of the table, and `topk` reads the scores."""

    band: int
    blocks: int

    def width(self, problem: Scoring) -> int:
        return min(self.blocks * BLOCK, problem.n)

    def products(self, problem: Scoring) -> int:
        return ceil_div(problem.rows, self.band) * ceil_div(problem.n, self.width(problem))


@dataclass(frozen=True)
class Chunks:
    """For a `band` of rows at a time, the best score of each `chunk`, from tiles of `rows` by `columns` scores."""

    band: int
    chunk: int
    rows: int
    columns: int
    stages: int
    warps: int

    def products(self, problem: Scoring) -> int:
        return ceil_div(problem.rows, self.band)

    def stripes(self, problem: Scoring) -> int:
        """Enough tiles that a row of maxima also ends on a 16-byte boundary."""
        return round_up(problem.n, max(self.columns, 8 * self.chunk)) // self.columns

    def shared_memory(self, problem: Scoring) -> int:
        """The tiles in flight, and room to reorder the maxima."""
        tiles = self.stages * (self.rows + self.columns) * STEP.value * problem.dtype.itemsize
        return tiles + 4 * self.rows * self.columns // self.chunk + 2048


Config = Slices | Chunks


def choose_config(problem: Scoring) -> Config:
    config = chunks_for(problem, cheapest_chunk(problem))
    is_fast = problem.has_fast_tiles and not _why_illegal(config, problem)
    return config if is_fast and _pays(config.chunk, problem) else slices_for(problem)


def _microseconds_besides_product(chunk: int, problem: Scoring) -> float:
    """Of `Chunks`, from the bytes that each step moves and the rates that it reaches on an H100."""
    band, row_bytes = min(_band(problem, chunk), problem.rows), 2 * problem.width
    slots, reading_table = band * problem.k, problem.n * row_bytes / 3e6
    choosing = 30 + 2 * (band * problem.n / chunk + slots * chunk) / 0.9e6 + slots / 1e4
    read_again = max(slots * chunk / RESCORED_ROWS - problem.n, 0)  # a chunk is read for each piece of its run
    rescoring = (slots + read_again) * row_bytes / 7e6 + min(slots * chunk / problem.n, 1) * reading_table
    # Cut into bands of fewer rows than this, the product would wait for the table.
    waiting = max(1 - band / min(problem.rows, 400), 0) * reading_table
    return (choosing + rescoring + waiting) * problem.rows / band + 2 * problem.packs_for_tiles * reading_table


def _pays(chunk: int, problem: Scoring) -> bool:
    """`Slices` writes and reads every score instead."""
    return _microseconds_besides_product(chunk, problem) < problem.rows * problem.n / 5e5


def cheapest_chunk(problem: Scoring) -> int:
    """Without 16-byte loads, the second product has no registers for a large one."""
    chunks = (16, 32, 64) if problem.width % 8 else (16, 32, 64, 128, 256)
    return min(chunks, key=lambda chunk: _microseconds_besides_product(chunk, problem))


def _band(problem: Scoring, chunk: int) -> int:
    per_row = (problem.n // chunk + problem.k * chunk) * problem.dtype.itemsize + 48 * problem.k + problem.partial_bytes
    return clamp(floor_pow2(MOST_SCRATCH // per_row), 128, MOST_IN_BAND)


def chunks_for(problem: Scoring, chunk: int) -> Chunks:
    rows = 64 if problem.rows <= 64 else 128
    return Chunks(_band(problem, chunk), chunk, rows, columns=256, stages=3, warps=rows // 16)


def slices_for(problem: Scoring, nbytes: int = MOST_SCRATCH) -> Slices:
    """A band of 1024 rows keeps the product bound by arithmetic. Fewer are taken where their winners would not fit."""
    itemsize = problem.dtype.itemsize
    nbytes = clamp(problem.rows * problem.n * itemsize // 4, _FEW_SCORES, nbytes)
    width = max(floor_pow2(nbytes // itemsize // min(problem.rows, 1024)), ceil_pow2(16 * problem.k), BLOCK)
    while width < problem.n and ceil_div(problem.n, width) * problem.k * (itemsize + 8) > width * itemsize // 2:
        width *= 2
    band = floor_pow2(nbytes // itemsize // min(width, problem.n))
    return Slices(min(band, MOST_IN_BAND), ceil_pow2(ceil_div(min(width, problem.n), BLOCK)))


def _why_illegal(config: Config, problem: Scoring) -> str | None:
    if fault := why_malformed(config, exempt=("stages",)):
        return fault
    if isinstance(config, Slices):
        return f"a slice must hold k = {problem.k} scores" if config.width(problem) < problem.k else None
    if fault := problem.why_no_tiles():
        return fault
    if problem.k * config.chunk >= problem.n:
        return f"k = {problem.k} of its chunks leave out none of the n = {problem.n} rows"
    # With fewer rows or warps, the first product would not use the same instruction as the second.
    if not (16 <= config.chunk <= config.columns <= 256 and 64 <= config.rows <= 256 and config.warps >= 4):
        return "it needs 16 <= chunk <= columns <= 256, from 64 to 256 rows, and at least 4 warps"
    if config.rows * config.columns > 128 * WARP * config.warps:
        return "it gives each thread more than its registers hold; it needs more warps or smaller tiles"
    band = min(config.band, problem.rows)
    pieces = max(band * problem.k, ceil_div(band, config.rows) * config.stripes(problem))
    return problem.why_no_room(config.shared_memory(problem), pieces)


def _key_of(problem: Scoring) -> Key:
    family = (problem.dtype.itemsize, problem.packs_for_tiles)
    return Key(
        family, (problem.rows, problem.width, problem.n, problem.k), (problem.dtype, problem.order, problem.sorted)
    )


def _may_borrow(config: Config, problem: Scoring) -> bool:
    return is_like(config, choose_config(problem), problem)


def is_like(config: Config, own: Config, problem: Scoring) -> bool:
    """Only tiles, and only with about the heuristic's `own` chunk and band, on which the scratch memory depends."""
    if isinstance(config, Chunks) and isinstance(own, Chunks):
        is_alike = own.chunk // 2 <= config.chunk <= 2 * own.chunk and config.rows <= max(ceil_pow2(problem.rows), 64)
        return is_alike and min(config.band, problem.rows) <= own.band
    return False


def _candidates(problem: Scoring) -> Iterator[Config]:
    """All keep to the heuristic's bound on scratch memory."""
    yield from (slices_for(problem, nbytes) for nbytes in (MOST_SCRATCH, MOST_SCRATCH // 4))
    chunks = {clamp(cheapest_chunk(problem) * each // 2, 16, 256) for each in (1, 2, 4)}
    tiles = ((64, 128, 4), (64, 256, 4), (128, 128, 4), (128, 128, 8), (128, 256, 8), (256, 128, 8))
    for chunk, (rows, columns, warps), stages in itertools.product(sorted(chunks), tiles, (3, 4)):
        if rows <= max(ceil_pow2(problem.rows), 64) and 2 * problem.k * chunk <= problem.n:
            yield replace(chunks_for(problem, chunk), rows=rows, columns=columns, stages=stages, warps=warps)


SCORINGS = Space(1, (Slices, Chunks), (0.5, 1, 1, 1), _key_of, lambda *_: None, _why_illegal, _candidates, _may_borrow)
