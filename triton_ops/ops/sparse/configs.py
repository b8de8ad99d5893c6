"""The problems, configs and heuristics of the gathering kernels and of `linear_topk`."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch

from triton_ops.core.gpu import SMEM_WITH_TMA, WARP, Gpu
from triton_ops.core.integers import ceil_div, ceil_pow2, clamp, floor_pow2, round_up
from triton_ops.core.tensors import VECTOR_BYTES, Rows, TensorSpec, contiguous, in_vectors
from triton_ops.device.keys import Order
from triton_ops.device.matmul import BLOCK_K
from triton_ops.ops.common.matrices import suits_tma
from triton_ops.ops.topk.problem import Selection
from triton_ops.tuning.space import why_malformed

MOST_PARTS = 1024
_CACHED_BYTES = 2**24  # a column tile of the table that stays in the L2 cache
_FEW_PARTIAL_SUMS = 2**24


@dataclass(frozen=True)
class Gather:
    """A program takes `width` columns for `slots` slots of `rows` rows at once. Up to `parts` programs share a sum."""

    rows: int
    slots: int
    width: int
    parts: int
    warps: int


@dataclass(frozen=True)
class Gathering:
    """Each of the result's `height` rows reads about `slots` of the rows `read`."""

    op: str
    dtype: torch.dtype  # of the rows as they are read
    read: Rows
    height: int
    slots: int
    multiprocessors: int
    packs: bool  # whether the rows are first copied to contiguous ones

    @property
    def has_full_vectors(self) -> bool:
        return bool(self.read.align.value * self.dtype.itemsize == VECTOR_BYTES)

    def tile(self, slots: int, row_bytes: int, warps: int) -> Gather:
        """Fits a tile to the problem. Threads lie along rows and columns, so none needs another's slots."""
        vector, slots = VECTOR_BYTES // self.dtype.itemsize, min(slots, ceil_pow2(self.slots))
        width = min(row_bytes // self.dtype.itemsize, ceil_pow2(self.read.length))
        if self.has_full_vectors:
            rows = warps * WARP * vector // width
        else:  # Triton spreads the columns over all warps first, and a thread would pay for an index with each load
            width = min(max(width, 4 * WARP), ceil_pow2(self.read.length))
            rows = WARP * self.read.align.value // width
        if self.op != "gather_linear":
            # Given an index for each thread, Triton would lay the threads along the slots, at five times the cost.
            slots = clamp(width // (2 * self.read.align.value), 1, slots)
        rows = clamp(rows, 1, ceil_pow2(self.height))
        return Gather(rows, slots, width, parts=1, warps=clamp(rows * width // (WARP * vector), 1, warps))

    def tiles_and_steps(self, config: Gather) -> tuple[int, int]:
        """The programs that a row of the result takes, and the steps of each one's loop."""
        of_slots, of_columns = ceil_div(self.slots, config.slots), ceil_div(self.read.length, config.width)
        return (of_slots, of_columns) if self.op == "gather_linear" else (of_columns, of_slots)

    def registers(self, config: Gather) -> int | None:
        """Left to itself, the assembler saves registers by waiting for one load before it starts the next."""
        loaded = config.rows * config.slots * config.width * self.dtype.itemsize // (WARP * config.warps)
        return 64 if self.has_full_vectors and 4 * VECTOR_BYTES <= loaded <= 8 * VECTOR_BYTES else None

    def most_parts(self) -> int:
        """Many partial sums of `gather_linear` may take as much memory as its input, and no more."""
        sums = max(_FEW_PARTIAL_SUMS, self.height * self.read.length // 2)
        return clamp(sums // (self.height * self.slots), 1, MOST_PARTS)

    def choose_config(self) -> Gather:
        if self.op == "table_gradient":
            return self._gradients_tile()
        # `moe_combine` reads each row once, so it gains nothing from narrow column tiles that stay in the cache.
        row_bytes, warps = {"gather_linear": (128, 1), "moe_combine": (1024, 4)}.get(self.op, (256, 4))
        config = self.tile(8, row_bytes, warps)
        if self.op == "ragged_matmul":  # a long run is cut into pieces instead
            return config
        if self.op == "gather_linear" and self.slots == 1:  # further rows keep as many loads in flight
            config = replace(config, rows=min(4 * config.rows, ceil_pow2(self.height)))
        column_tiles, steps = self.tiles_and_steps(config)
        spare = 32 * self.multiprocessors // (ceil_div(self.height, config.rows) * column_tiles * config.warps)
        parts = min(spare, steps // 8, MOST_PARTS)
        if self.op == "gather_linear" and self.has_full_vectors and 2 * self.height * self.slots >= self.read.total:
            # Rows of the table are read several times, so a part of its columns should stay in the cache.
            table_bytes = self.read.total * self.read.length * self.dtype.itemsize
            parts = max(parts, min(ceil_pow2(ceil_div(table_bytes, _CACHED_BYTES)), self.most_parts(), steps // 2, 32))
        return replace(config, parts=floor_pow2(parts))

    def _gradients_tile(self) -> Gather:
        """Most runs are short. A GPU starts under two programs a nanosecond, so each must write a few kilobytes."""
        tile_bytes = 1024 * self.dtype.itemsize
        if self.read.length > 512 and self.read.total * tile_bytes <= _CACHED_BYTES // 2:
            return self.tile(2, tile_bytes, warps=2)
        tile = self.tile(2, tile_bytes // 2, warps=1 if self.read.length > 256 else 4)
        return replace(tile, rows=2) if self.slots == tile.rows == 1 else tile


MOST_SCRATCH = 2**27  # bytes, for the scores or the candidates of one row chunk
_FEW_SCORES = 2**23  # bytes; below this, the launches cost more than the scores do
MOST_IN_ROW_CHUNK = 2**16
BLOCK = 128
RESCORED_ROWS = 64  # the fewest for which Triton uses the first matmul's instruction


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
    packs_for_tma: bool  # whether the table has the matmul's dtype, but not a layout that a TMA descriptor can take
    multiprocessors: int
    shared_memory: int
    has_tensor_memory: bool
    partial_bytes: int = 0  # of a softmax's partials, for each row
    rounds: bool = True  # whether the scores are rounded to the factors' dtype

    @property
    def score_dtype(self) -> torch.dtype:
        return self.dtype if self.rounds else torch.float32

    @property
    def most_stages(self) -> int:
        """Those of a GEMM with tiles of 128 by 256 that also stores them. See `RowChunks.shared_memory`."""
        return (3 if self.rounds else 2) if self.has_tensor_memory else 4

    @property
    def has_tma(self) -> bool:
        return self.shared_memory >= SMEM_WITH_TMA

    def why_no_tiles(self) -> str | None:
        if self.dtype.itemsize != 2 or not self.width or max(self.n, self.width) >= 2**30:
            return "it takes 16-bit floats, and sizes from 1 to 2**30 - 1"
        return None

    def why_too_large(self, shared_memory: int, pieces: int) -> str | None:
        """Checks the shared memory of a launch, and the `pieces` of work that it counts in 32 bits."""
        if shared_memory > self.shared_memory:
            return f"it needs {shared_memory} bytes of shared memory, and there are {self.shared_memory}"
        return "band is too many rows" if pieces >= 2**30 else None

    def resident(self, config: Any) -> int:
        """The programs of a config with tiles that the GPU holds at once."""
        return (2 if 2 * config.shared_memory(self) <= self.shared_memory else 1) * self.multiprocessors

    def rescoring_stages(self, config: Any) -> int:
        """Limits the stages, so that the second matmul fits wherever the first does."""
        return min(config.stages, ceil_div(self.width, BLOCK_K.value), 3)

    def among(self, src: Rows, dst: Rows, is_final: bool) -> Selection:
        """Every choice but the last keeps its winners in index order, so that the next one breaks ties by it."""
        return Selection(self.score_dtype, src, dst, self.order, self.sorted and is_final, self.multiprocessors)


def scoring_of(
    dtype: torch.dtype,
    input: TensorSpec,
    weight: TensorSpec,
    k: int,
    gpu: Gpu,
    largest: bool = True,
    sorted: bool = True,
    partial_bytes: int = 0,
    rounds: bool = True,
    by: str = "value",
) -> Scoring:
    (n, width), packs = weight.shape, weight.dtype == dtype and not suits_tma(weight)
    sizes, order = (math.prod(input.shape[:-1]), width, n, k), Order(largest, by == "abs")
    of_gpu = gpu.multiprocessors, gpu.shared_memory, gpu.has_tensor_memory
    return Scoring(dtype, *sizes, order, sorted, packs, *of_gpu, partial_bytes, rounds or dtype == torch.float32)


@dataclass(frozen=True)
class Slices:
    """torch multiplies a `band` of rows with `blocks` times 128 rows of the table, and `topk` reads the scores."""

    band: int
    blocks: int

    def width(self, problem: Scoring) -> int:
        return min(self.blocks * BLOCK, problem.n)

    def matmul_count(self, problem: Scoring) -> int:
        return ceil_div(problem.rows, self.band) * ceil_div(problem.n, self.width(problem))


@dataclass(frozen=True)
class Chunks:
    """A GEMM takes `band` rows at a time, in tiles of `rows` by `columns`, and keeps each `chunk`'s best score."""

    band: int
    chunk: int
    rows: int
    columns: int
    stages: int
    warps: int

    def matmul_count(self, problem: Scoring) -> int:
        return ceil_div(problem.rows, self.band)

    def column_tiles(self, problem: Scoring) -> int:
        """Enough tiles that a row of maxima also ends on a 16-byte boundary."""
        return round_up(problem.n, max(self.columns, 8 * self.chunk)) // self.columns

    def shared_memory(self, problem: Scoring) -> int:
        """The tiles in flight, and space to reorder the maxima."""
        tiles = self.stages * (self.rows + self.columns) * BLOCK_K.value * problem.dtype.itemsize
        return tiles + 4 * self.rows * self.columns // self.chunk + 2048


ScoringConfig = Slices | Chunks


def choose_scoring_config(problem: Scoring) -> ScoringConfig:
    config = chunks_for(problem, cheapest_chunk(problem))
    is_fast = problem.has_tma and not why_illegal_scoring(config, problem)
    return config if is_fast and _pays(config.chunk, problem) else slices_for(problem)


def _microseconds_besides_matmul(chunk: int, problem: Scoring) -> float:
    """Estimates the cost of `Chunks` from the bytes that each step moves and its rate on an H100."""
    band, row_bytes = min(_row_chunk(problem, chunk), problem.rows), 2 * problem.width
    slots, reading_table = band * problem.k, problem.n * row_bytes / 3e6
    choosing = 30 + 2 * (band * problem.n / chunk + slots * chunk) / 0.9e6 + slots / 1e4
    read_again = max(slots * chunk / RESCORED_ROWS - problem.n, 0)  # a chunk is read for each piece of its run
    rescoring = (slots + read_again) * row_bytes / 7e6 + min(slots * chunk / problem.n, 1) * reading_table
    # Cut into row chunks of fewer rows than this, the matmul would wait for the table.
    waiting = max(1 - band / min(problem.rows, 400), 0) * reading_table
    return (choosing + rescoring + waiting) * problem.rows / band + 2 * problem.packs_for_tma * reading_table


def _pays(chunk: int, problem: Scoring) -> bool:
    """Whether `Chunks` beats `Slices`, which writes and reads every score."""
    return _microseconds_besides_matmul(chunk, problem) < problem.rows * problem.n / 5e5


def cheapest_chunk(problem: Scoring) -> int:
    """Without 16-byte loads, the second matmul has no registers for a large one."""
    chunks = (16, 32, 64) if problem.width % 8 else (16, 32, 64, 128, 256)
    return min(chunks, key=lambda chunk: _microseconds_besides_matmul(chunk, problem))


def _row_chunk(problem: Scoring, chunk: int) -> int:
    per_row = (problem.n // chunk + problem.k * chunk) * problem.score_dtype.itemsize
    per_row += 48 * problem.k + problem.partial_bytes
    return clamp(floor_pow2(MOST_SCRATCH // per_row), 128, MOST_IN_ROW_CHUNK)


def chunks_for(problem: Scoring, chunk: int) -> Chunks:
    rows = 64 if problem.rows <= 64 else 128
    return Chunks(_row_chunk(problem, chunk), chunk, rows, columns=256, stages=3, warps=rows // 16)


def slices_for(problem: Scoring, nbytes: int = MOST_SCRATCH) -> Slices:
    """1024 rows at a time keep the matmul bound by arithmetic. Fewer are taken where their winners would not fit."""
    itemsize = problem.score_dtype.itemsize
    nbytes = clamp(problem.rows * problem.n * itemsize // 4, _FEW_SCORES, nbytes)
    width = max(floor_pow2(nbytes // itemsize // min(problem.rows, 1024)), ceil_pow2(16 * problem.k), BLOCK)
    while width < problem.n and ceil_div(problem.n, width) * problem.k * (itemsize + 8) > width * itemsize // 2:
        width *= 2
    band = floor_pow2(nbytes // itemsize // min(width, problem.n))
    return Slices(min(band, MOST_IN_ROW_CHUNK), ceil_pow2(ceil_div(min(width, problem.n), BLOCK)))


def why_illegal_scoring(config: ScoringConfig, problem: Scoring) -> str | None:
    if fault := why_malformed(config, exempt=("stages",)):
        return fault
    if isinstance(config, Slices):
        return f"a slice must hold k = {problem.k} scores" if config.width(problem) < problem.k else None
    if fault := problem.why_no_tiles():
        return fault
    if problem.k * config.chunk >= problem.n:
        return f"k = {problem.k} of its chunks leave out none of the n = {problem.n} rows"
    # With fewer rows or warps, the first matmul would not use the same instruction as the second.
    if not (16 <= config.chunk <= config.columns <= 256 and 64 <= config.rows <= 256 and config.warps >= 4):
        return "it needs 16 <= chunk <= columns <= 256, from 64 to 256 rows, and at least 4 warps"
    if config.rows * config.columns > 128 * WARP * config.warps:
        return "it gives each thread more than its registers hold; it needs more warps or smaller tiles"
    band = min(config.band, problem.rows)
    pieces = max(band * problem.k, ceil_div(band, config.rows) * config.column_tiles(problem))
    return problem.why_too_large(config.shared_memory(problem), pieces)


def gathering(op: str, read: TensorSpec, dtype: torch.dtype, height: int, slots: int, gpu: Gpu) -> Gathering:
    """Each element of a strided row costs a 32-byte sector, so a copy pays once a quarter of the rows are read."""
    rows = in_vectors(read)
    packs = rows.step > 1 and 4 * height * slots >= rows.total
    read = contiguous(read.shape, dtype) if packs else read
    return Gathering(op, read.dtype, in_vectors(read), height, slots, gpu.multiprocessors, packs)
