"""The indexer's problem, its config, and the heuristic, whose thresholds come from an H100."""

from dataclasses import dataclass, replace

import torch

from triton_ops.core.gpu import Gpu
from triton_ops.core.integers import ceil_div, ceil_pow2, clamp, floor_pow2, round_up
from triton_ops.ops.indexer.kernels.scores import HEAD_STEPS

MOST_HEADS, MOST_WIDTH = 128, 256
MOST_SCRATCH = 300 * 10**6  # bytes, for the scores or the slots' gradients of one chunk of queries
MOST_COLUMNS = 256  # of the tensor cores' widest instruction
FEWEST_KEYS = 64  # below this, Triton uses another instruction, which may round otherwise
_ENOUGH_SCRATCH = 110 * 10**6  # bytes; with less, the launches of each chunk count


@dataclass(frozen=True)
class Tiles:
    """A program keeps `queries` queries with all their heads, and streams their keys, `keys` at a time.

    A launch scores up to `chunk` queries, whose top-k follows. A tile's keys are shared out such that each
    multiprocessor gets about so many `programs`.
    """

    chunk: int
    queries: int
    keys: int
    programs: int
    stages: int
    warps: int


@dataclass(frozen=True)
class Indexing:
    """The k best of `n` keys, or of their blocks, for each of the `q_len` queries in each of `batches`."""

    dtype: torch.dtype
    batches: int
    q_len: int
    heads: int
    d: int
    n: int
    k: int
    block: int
    sorted: bool
    has_starts: bool
    has_mask: bool
    in_tf32: bool
    gpu: Gpu

    @property
    def rows(self) -> int:
        return self.batches * self.q_len

    @property
    def blocks(self) -> int:
        return ceil_div(self.n, self.block)

    @property
    def padded_heads(self) -> int:
        return ceil_pow2(self.heads)

    @property
    def padded_d(self) -> int:
        return max(ceil_pow2(self.d), 16)

    @property
    def fewest_queries(self) -> int:
        """With fewer in a tile, each step of the sum over the heads would move data between threads."""
        return max(clamp(8 * self.padded_heads, 16, 8 * HEAD_STEPS.value) // self.padded_heads, 1)

    @property
    def row_bytes(self) -> int:
        """The scratch memory for a query: its scores, and under a key mask its winners."""
        return 4 * self.blocks + 8 * min(self.k, self.blocks) * self.has_mask

    def spacing(self, keys: int) -> int:
        """The positions that a block takes in tiles of so many `keys`."""
        return round_up(self.block, min(ceil_pow2(self.block), keys))

    def width(self, config: Tiles) -> int:
        """The columns of d in a step of the GEMM. With all of them in one, the queries stay in shared memory."""
        if self.dtype == torch.float32:
            return min(self.padded_d, 32)  # FMAs are unrolled over a step
        fits = self.shared_memory(config, self.padded_d) <= self.gpu.shared_memory
        return self.padded_d if fits else min(self.padded_d, 64)

    def shared_memory(self, config: Tiles, width: int) -> int:
        """Estimates a program's bytes: its tiles, and a buffer through which the scores pass on their way out.

        On Hopper, only the maxima of blocks need that buffer.
        """
        columns, copies = config.queries * self.padded_heads, 1 if width == self.padded_d else config.stages
        tiles = (copies * columns + config.stages * config.keys) * width * self.dtype.itemsize
        if self.gpu.architecture not in ("", "sm_90"):
            return tiles + 2**15
        return tiles + 64 + 4 * config.keys * min(config.queries, 64) * (self.block > 1)


def choose_config(problem: Indexing) -> Tiles:
    """On Hopper, two programs of 4 warps fit on a multiprocessor, which was as fast as any other tile."""
    columns = MOST_COLUMNS if problem.dtype.itemsize == 2 and problem.gpu.has_tma else 128
    most = min(columns // problem.padded_heads, 32, ceil_pow2(problem.q_len), MOST_SCRATCH // problem.row_bytes)
    queries = max(floor_pow2(most), problem.fewest_queries)
    chunk = clamp(_ENOUGH_SCRATCH // problem.row_bytes, 16 * problem.gpu.multiprocessors, 2**16)
    programs = 2 if problem.rows < problem.gpu.multiprocessors else 8 if problem.n <= 16384 else 4
    keys = 128 if problem.block > FEWEST_KEYS and queries * problem.padded_heads <= 32 else FEWEST_KEYS
    config = Tiles(chunk, queries, keys, programs, stages=3, warps=4)
    fits = problem.shared_memory(config, problem.width(config)) <= problem.gpu.shared_memory
    return config if fits and problem.dtype.itemsize == 2 else replace(config, stages=2)
