"""The problems, configs and heuristics of the router, the dispatch and the grouped GEMMs."""

from dataclasses import dataclass, replace

import torch

from triton_ops.core.gpu import WARP, Gpu
from triton_ops.core.integers import ceil_div, ceil_pow2, clamp
from triton_ops.core.tensors import VECTOR_BYTES, Rows
from triton_ops.ops.moe.kernels.route import Experts
from triton_ops.ops.moe.kernels.tile_access import TMA_EXTENT
from triton_ops.ops.topk.configs import Tile


@dataclass(frozen=True)
class Tokens:
    dtype: torch.dtype
    src: Rows
    experts: Experts
    k: int
    multiprocessors: int

    @property
    def is_latency_bound(self) -> bool:
        return self.src.total <= 8 * self.multiprocessors

    @property
    def most_threads(self) -> int:
        """Several warps on one token must exchange every round's best, so only a long row has them."""
        return max(self.experts.padded_count // 32, WARP)

    def tile(self, threads: int, warps: int) -> Tile:
        return Tile.sharing(self.experts.padded_per_group, self.src, threads, max(warps, threads // WARP))

    def choose_config(self, per_thread: int = 32) -> Tile:
        slots = self.experts.padded_count
        threads = clamp(slots // (4 if self.is_latency_bound else per_thread), 1, self.most_threads)
        return self.tile(threads, 1 if self.is_latency_bound else clamp(32 // slots, 1, 4))


MOST_EXPERTS = 2**20


@dataclass(frozen=True)
class Copy:
    """A program takes `width` columns of `rows` tokens."""

    rows: int
    width: int
    warps: int


@dataclass(frozen=True)
class Copying:
    """Each of the `tokens` is written `k` times, in `dtype`."""

    dtype: torch.dtype
    tokens: Rows
    k: int
    multiprocessors: int

    def tile(self, row_bytes: int = 2048, vectors: int = 1, warps: int = 4) -> Copy:
        """Each thread takes so many `vectors`."""
        width = min(row_bytes // self.dtype.itemsize, ceil_pow2(self.tokens.length))
        elements = vectors * warps * WARP * VECTOR_BYTES // self.dtype.itemsize
        return Copy(clamp(elements // width, 1, ceil_pow2(self.tokens.total)), width, warps)


def check_slots(function: str, name: str, slots: int) -> None:
    if slots >= TMA_EXTENT.value:
        raise RuntimeError(f"{function}: {name} is too large: it makes {slots} rows, and the limit is 2**30 - 1")


ROWS_RANGE, COLUMNS_RANGE, STAGES_RANGE = (16, 128), (64, 256), (2, 5)
_LEAST_SHARED_MEMORY = 2**16  # where a GPU does not say


@dataclass(frozen=True)
class Grouped:
    """A program has up to `rows` by `columns` sums, and loads `stages` steps ahead.

    With `copies`, the tokens are first dispatched. Otherwise the matmul gathers them as it goes.
    """

    rows: int
    columns: int
    stages: int
    copies: bool

    @property
    def warps(self) -> int:
        return 8 if self.rows * self.columns > 128 * 128 else 4

    def within(self, height: int, width: int) -> "Grouped":
        """Shrinks the tile to what a result of this size needs."""
        rows = clamp(ceil_pow2(height), ROWS_RANGE[0], self.rows)
        columns = clamp(ceil_pow2(width), COLUMNS_RANGE[0], self.columns)
        return replace(self, rows=rows, columns=columns)


@dataclass(frozen=True)
class Grouping:
    """The `experts` share `slots` rows, and each has a matrix of `k_dim` by `width`.

    A matmul with those matrices has a result of that width. A gradient's results are such matrices.
    """

    op: str
    dtype: torch.dtype
    slots: int
    experts: int
    k_dim: int
    width: int
    reads_tokens: bool  # that are not yet in the experts' order
    in_tf32: bool
    gpu: Gpu

    @property
    def block_k(self) -> int:
        return 128 // self.dtype.itemsize

    @property
    def mean_run(self) -> int:
        return ceil_div(self.slots, self.experts)

    @property
    def has_tma(self) -> bool:
        return self.dtype.itemsize == 2 and self.gpu.has_tma

    def fits(self, config: Grouped, with_result: bool = False) -> bool:
        """Whether the config fits in shared memory, which a result passes through on its way to a TMA store."""
        elements = config.stages * (config.rows + config.columns) * self.block_k
        elements += with_result * config.rows * config.columns
        return elements * self.dtype.itemsize + 1024 <= max(self.gpu.shared_memory, _LEAST_SHARED_MEMORY)

    @property
    def largest(self) -> Grouped:
        """The largest tile. Past it, float32 spills registers or takes long to compile."""
        side = 128 if self.in_tf32 else 64
        return Grouped(128, 256, 4, True) if self.dtype.itemsize == 2 else Grouped(side, side, 3, True)

    def fitted(self, config: Grouped) -> Grouped:
        """The nearest legal config."""
        rows, columns = min(config.rows, self.largest.rows), min(config.columns, self.largest.columns)
        limits = [(columns, config.stages), (columns, 3), (128, 3), (64, 3), (64, 2)]
        smaller = (Grouped(rows, min(columns, a), min(config.stages, b), config.copies) for a, b in limits)
        return next(filter(self.fits, smaller))

    def for_gradient(self, gathers: bool) -> Grouped:
        """A matmul that gathers is faster with a tile of which two fit on a multiprocessor."""
        return self.fitted(Grouped(128, 128, 3, False) if gathers else Grouped(128, 256, 3, self.reads_tokens))

    def choose_config(self) -> Grouped:
        copies = self.reads_tokens and self.has_tma and self._copies_pay()
        if self.op == "grouped_gradient":
            return self.for_gradient(self.reads_tokens and not copies)
        rows = 128 if self.mean_run > 48 else 64 if self.mean_run > 8 else 16
        is_large = rows == 128 and ceil_div(self.slots, rows) * ceil_div(self.width, 256) >= self.gpu.multiprocessors
        if self.op == "moe_experts_backward" and not copies:
            return self.fitted(Grouped(rows, 128, 3, False))
        return self.fitted(Grouped(rows, 256 if is_large else 128, 4, copies))

    def _copies_pay(self) -> bool:
        """A TMA descriptor loads faster than a gather, which repays the copy if each row is read often enough."""
        read, other = (self.width, self.k_dim) if self.op == "grouped_gradient" else (self.k_dim, self.width)
        least = {"moe_experts": 4096, "moe_experts_backward": 256, "grouped_gradient": 512}[self.op]
        return other > least or read * self.dtype.itemsize % VECTOR_BYTES > 0
