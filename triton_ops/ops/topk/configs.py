"""A config for each of top-k's algorithms."""

import math
from dataclasses import dataclass

from triton_ops.core.gpu import WARP
from triton_ops.core.integers import ceil_div, ceil_pow2
from triton_ops.core.tensors import Rows
from triton_ops.ops.topk.kernels.threshold import MARGIN
from triton_ops.ops.topk.problem import Selection

MAX_TILE_BLOCK = 1024
MAX_TILE_K = 32
MOST_LISTED = 16384  # in shared memory
SCRATCH_LIMIT = 0.15


@dataclass(frozen=True)
class Tile:
    """`rows` short rows a program; threads share `span` columns of each."""

    rows: int
    span: int
    warps: int

    @classmethod
    def sharing(cls, columns: int, src: Rows, threads: int, warps: int) -> "Tile":
        """Returns the tile with so many `threads` a row, which load whole vectors and share at most `columns`."""
        return cls(warps * WARP // threads, min(columns, threads * src.align.value), warps)

    @staticmethod
    def fewest_threads(problem: Selection) -> int:
        """One thread that ranks a row's 32 winners by itself spills, and takes up to four times as long."""
        return 4 if problem.k > 16 else 1

    @staticmethod
    def chunk(problem: Selection) -> int:
        """Returns a vector's length where pruning pays, or 1. Pruning doubles the rounds, so it needs many rows."""
        leaves_little = 8 * ceil_pow2(problem.k) * problem.vector <= ceil_pow2(problem.n)
        is_busy = problem.k > 2 and problem.rows > 24 * problem.multiprocessors
        return problem.vector if problem.loads_whole_vectors and leaves_little and is_busy else 1

    def fits(self, problem: Selection) -> bool:
        short = self.span <= ceil_pow2(problem.n) <= MAX_TILE_BLOCK
        return short and problem.k <= MAX_TILE_K and problem.dtype.itemsize <= 4


@dataclass(frozen=True)
class Block:
    """One row a program, whole in registers."""

    warps: int

    def fits(self, problem: Selection) -> bool:
        return problem.n <= problem.max_block


@dataclass(frozen=True)
class Cluster:
    """A cluster of so many `members` holds a whole row in its registers."""

    members: int
    warps: int

    def block(self, problem: Selection) -> int:
        return max(ceil_pow2(ceil_div(problem.n, self.members)), problem.vector * WARP * self.warps)

    def fits(self, problem: Selection) -> bool:
        block, is_possible = self.block(problem), self.members <= problem.largest_cluster
        has_space = block <= problem.max_block and min(block, problem.k) <= MOST_LISTED
        return is_possible and has_space and problem.dtype.itemsize <= 4


@dataclass(frozen=True)
class Prune:
    """Maxima of `chunk` neighbours, `group` chunks at a time, then one program a row that holds them all.

    `split` takes the maxima in a launch of their own, which spreads each row over the GPU. A `headroom` of 2 makes
    space for twice the maxima, so that rows of twice the length need no other compilation.
    """

    chunk: int
    group: int
    headroom: int
    warps: int
    split: bool

    def block(self, problem: Selection) -> int:
        return self.headroom * ceil_pow2(problem.chunks(self.chunk))

    def keys(self, problem: Selection) -> int:
        """The most that the program holds at once: the maxima, or the chosen chunks."""
        return max(self.block(problem), ceil_pow2(problem.k) * self.chunk)

    def fits(self, problem: Selection) -> bool:
        return self.keys(problem) <= problem.max_block and problem.can_prune(self.chunk)


@dataclass(frozen=True)
class Nested:
    """Maxima as in a split `Prune`, then a top-k of them and a top-k of the chosen chunks, each planned anew."""

    chunk: int
    group: int

    def fits(self, problem: Selection) -> bool:
        return problem.can_prune(self.chunk) and problem.chunks(self.chunk) < problem.n


@dataclass(frozen=True)
class Sample:
    """A threshold from `size` elements of each row, then a pass that lists what reaches it, `group` at a time.

    `split` makes that pass in launches of its own, which spread each row over the GPU. Only then may the list outgrow
    one program's registers, and go to radix selection.
    """

    size: int
    group: int
    warps: int
    split: bool

    @property
    def run(self) -> int:
        """Neighbours sampled together. They cost less to read, but tell less where neighbours are alike."""
        return 8 if self.split else 16

    def capacity(self, problem: Selection) -> int:
        """The list's length, which serves all but a few rows. With `split`, an overflow costs far more."""
        expected = problem.k * self.size / problem.n
        rank = (expected + max(MARGIN.value * (math.sqrt(expected) + 1), self.run + 1)) * 17 / 16
        most = rank + (MARGIN.value if self.split else 1) * math.sqrt(rank)
        return max(ceil_pow2(math.ceil(most * problem.n / self.size)), 64)

    def ends_in_radix(self, problem: Selection) -> bool:
        return self.capacity(problem) > problem.max_candidates

    def fits(self, problem: Selection) -> bool:
        has_capacity = self.split or not self.ends_in_radix(problem)
        is_well_formed = self.size >= 64 and self.group >= 32
        return is_well_formed and has_capacity and self.capacity(problem) < problem.n <= 2**30


@dataclass(frozen=True)
class Radix:
    """Each row in at most `segments` parts, one a program."""

    segments: int
    warps: int

    def fits(self, problem: Selection) -> bool:
        return problem.n <= self.segments * 2**30  # a segment counts in 32 bits


@dataclass(frozen=True)
class Drop:
    """A top-k of the losers, planned anew, and then a copy of all else, `block` positions a program."""

    block: int

    def fits(self, problem: Selection) -> bool:
        return problem.has_few_losers


Config = Tile | Block | Cluster | Prune | Nested | Sample | Radix | Drop


def can_sort(config: Block | Cluster | Prune | Sample | Radix, problem: Selection) -> bool:
    """Whether its own kernel can sort the winners. That is unrolled, so a thread takes only so many positions."""
    if isinstance(config, Cluster | Radix) or (isinstance(config, Sample) and config.ends_in_radix(problem)):
        return False
    return problem.sorted_width is not None and problem.sorted_width <= problem.most_per_thread * WARP * config.warps
