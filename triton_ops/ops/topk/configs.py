"""What a top-k plan is made from: the problem, and a config that names an algorithm and its block sizes."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from triton_ops.core.device import WARP
from triton_ops.core.integers import ceil_div, ceil_pow2, round_up
from triton_ops.core.rows import VECTOR_BYTES, Rows, make_rows, packed_rows
from triton_ops.kernels.topk.order import Order
from triton_ops.kernels.topk.threshold import MARGIN

MAX_TILE_BLOCK = 1024
MAX_TILE_K = 32
SCRATCH_LIMIT = 0.15


class PerRow(NamedTuple):
    dtype: torch.dtype
    rows: Rows


@dataclass(frozen=True)
class Selection:
    """The k best of each row of `src`, written to the same row of `dst`. Neither is empty."""

    dtype: torch.dtype
    src: Rows
    dst: Rows
    order: Order
    sorted: bool
    multiprocessors: int
    lengths: PerRow | None = None
    starts: PerRow | None = None
    index_dtype: torch.dtype = torch.int64
    spare_places: int = 0  # that follow the k of `dst`, where more are asked for than a row has elements
    is_input_aligned: bool = False  # whether the first row is known to start on a 16-byte boundary

    @property
    def rows(self) -> int:
        return self.src.total

    @property
    def n(self) -> int:
        return self.src.length

    @property
    def k(self) -> int:
        return self.dst.length

    @property
    def is_latency_bound(self) -> bool:
        """With so few rows, the time is that of one program, and more threads shorten it."""
        return self.rows <= 2 * self.multiprocessors

    @property
    def has_few_waves(self) -> bool:
        """With a program for each row, too few to even out which multiprocessor gets the last ones."""
        return self.rows < 8 * self.multiprocessors

    @property
    def vector(self) -> int:
        """Elements in the widest load."""
        return VECTOR_BYTES // self.dtype.itemsize

    @property
    def loads_whole_vectors(self) -> bool:
        return self.src.is_aligned and not (self.lengths or self.starts)

    @property
    def compares_pairs(self) -> bool:
        """Whether 16-bit elements stay two to a register, so that a thread can hold twice as many."""
        return self.dtype.itemsize == 2 and self.loads_whole_vectors

    @property
    def side_by_side(self) -> int:
        """The strided rows whose elements of one column can be loaded as a vector."""
        src = self.src
        is_dense = (
            src.lie_across and src.strides[0] == 1 and self.is_input_aligned and not (self.lengths or self.starts)
        )
        extents = (src.sizes[0], src.step, *src.strides[1:])
        return self.vector if is_dense and all(each % self.vector == 0 for each in extents) else 1

    @property
    def max_block(self) -> int:
        """The most keys that one program holds in registers."""
        return 8192 if self.dtype.itemsize == 8 else 32768

    @property
    def max_candidates(self) -> int:
        """In a sampled row's list, if one program is to select from it."""
        return min(self.max_block, 16384)

    @property
    def widest_sort(self) -> int:
        """In one program. More would not fit in its shared memory."""
        return 2048 if self.dtype.itemsize == 8 else 4096

    @property
    def sorts_whole_row(self) -> bool:
        """Whether so many win that finding them first does not pay."""
        return self.sorted and 4 * self.k > ceil_pow2(self.n) and self.n <= self.widest_sort

    @property
    def sorts_by_network(self) -> bool:
        """Rather than by ranks, which take far fewer steps one after another, but twice the registers.

        So it serves many rows of 8 or 16 bits, where the list is short or the row is not much longer.
        """
        if self.sorts_whole_row and self.n <= 256:
            return True
        if not self.sorted or self.is_latency_bound or self.dtype.itemsize > 2:
            return False
        width = self._width(by_network=True)
        return width <= 256 or self.n <= 4 * width <= 8192

    @property
    def sorted_width(self) -> int | None:
        """How many the selecting program puts in order, if the winners are to be sorted and it can."""
        if not self.sorted or self.k > self.widest_sort:
            return None
        return min(self._width(self.sorts_by_network), self.widest_sort)

    def _width(self, by_network: bool) -> int:
        """Slack spares the search its last rounds.

        But a wide network costs more than they do, and beside bytes a room in scratch memory could break its limit.
        The last rounds on a long row's candidates are cheaper than ranking 4096 entries.
        """
        is_sampled = self.k > 1024 and self.n > (2**17 if self.is_latency_bound else 2**14)
        has_slack = self.k <= 256 if by_network else self.dtype.itemsize > 1 and not is_sampled
        return max(ceil_pow2(self.n if self.sorts_whole_row else self.k + self.k // 4 * has_slack), WARP)

    @property
    def most_places(self) -> int:
        """Of the `sorted_width`, in one thread."""
        return 16 if self.dtype.itemsize < 8 else 2 if self.sorts_by_network else 8

    @property
    def has_few_losers(self) -> bool:
        """Whether the winners are wanted in index order, and the others are far quicker to find."""
        losers, is_plain = self.n - self.k, self.src.is_contiguous and not self.lengths and not self.starts
        return not self.sorted and (losers == 0 or (is_plain and 32 * losers <= self.n <= 2**30))

    @property
    def shortlist(self) -> int:
        """The most keys that go on to the last step of a selection."""
        return self.sorted_width or max(ceil_pow2(self.k + self.k // 3), WARP)

    @property
    def lists_only_winners(self) -> bool:
        """Whether so many win, in index order, that a block gains nothing from a longer shortlist."""
        return not self.sorted and 4 * self.shortlist >= ceil_pow2(self.n)

    @property
    def suits_sampling(self) -> bool:
        """Whether few enough win that a list of candidates is much shorter than the row."""
        return 8 * self.k <= self.n

    @property
    def has_scratch_limit(self) -> bool:
        """Whether scratch memory is promised to stay under `SCRATCH_LIMIT` of the input."""
        return self.n >= 16384 and self.k <= 128

    @property
    def max_skew(self) -> int:
        """The most elements that can lie between a 16-byte boundary and the start of a row."""
        return self.vector - 1 if self.src.is_contiguous and not self.src.is_aligned else 0

    @property
    def key_dtype(self) -> torch.dtype:
        return {1: torch.uint8, 2: torch.uint16, 4: torch.uint32, 8: torch.uint64}[self.dtype.itemsize]

    @property
    def column_dtype(self) -> torch.dtype:
        """The narrowest that holds a column."""
        return torch.uint16 if self.n <= 2**16 else torch.int32 if self.n <= 2**31 else torch.int64

    def chunks(self, chunk: int) -> int:
        """Maxima stored for each row: room for any skew, and a multiple of 16 so that they load as vectors."""
        return round_up(ceil_div(self.n + self.max_skew, chunk), 16)

    def among_losers(self) -> "Selection":
        """The choice of the n - k worst. It reads each row backwards, so that ties go to the highest index."""
        src = make_rows(self.n, -1, self.src.sizes, self.src.as_unaligned().strides)
        dst = packed_rows(self.rows, self.n - self.k)
        return replace(self, src=src, dst=dst, order=replace(self.order, largest=not self.order.largest))

    def among_maxima(self, chunk: int) -> "Selection":
        """The choice of k chunks, in index order."""
        src, dst = packed_rows(self.rows, self.chunks(chunk), self.vector), packed_rows(self.rows, self.k)
        return replace(self, dtype=self.key_dtype, src=src, dst=dst, order=Order(), sorted=False, lengths=None)

    def among_candidates(self, chunk: int) -> "Selection":
        """The choice of k elements in the k chosen chunks, laid end to end."""
        return replace(self, src=packed_rows(self.rows, round_up(self.k * chunk, 16), self.vector), lengths=None)

    def can_prune(self, chunk: int) -> bool:
        """Whether a skew fits in chunk 0, and choosing k chunks leaves less to do."""
        return chunk >= self.vector and self.among_candidates(chunk).n < self.n


@dataclass(frozen=True)
class Tile:
    """`rows` short rows a program; threads share `span` columns of each."""

    rows: int
    span: int
    warps: int

    @classmethod
    def sharing(cls, columns: int, src: Rows, threads: int, warps: int) -> "Tile":
        """With so many `threads` a row, each of which loads whole vectors. They share at most `columns`."""
        return cls(warps * WARP // threads, min(columns, threads * src.align.value), warps)

    @staticmethod
    def fewest_threads(problem: Selection) -> int:
        """For a row. One thread that ranks 32 winners by itself spills, and takes up to four times as long."""
        return 4 if problem.k > 16 else 1

    @staticmethod
    def chunk(problem: Selection) -> int:
        """A vector, where pruning pays. It saves steps, but doubles the rounds, so there must be many rows."""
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
class Prune:
    """Maxima of `chunk` neighbours, `group` chunks at a time, then one program a row that holds them all.

    `split` takes the maxima in a launch of their own, which spreads each row over the GPU. A `headroom` of 2 makes
    room for twice the maxima, so that rows of twice the length need no other compilation.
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
        """Room for the candidates of all but a few rows. Split, a row with more costs far more."""
        expected = problem.k * self.size / problem.n
        rank = (expected + max(MARGIN.value * (math.sqrt(expected) + 1), self.run + 1)) * 17 / 16
        most = rank + (MARGIN.value if self.split else 1) * math.sqrt(rank)
        return max(ceil_pow2(math.ceil(most * problem.n / self.size)), 64)

    def ends_in_radix(self, problem: Selection) -> bool:
        return self.capacity(problem) > problem.max_candidates

    def fits(self, problem: Selection) -> bool:
        has_room = self.split or not self.ends_in_radix(problem)
        is_well_formed = self.size >= 64 and self.group >= 32
        return is_well_formed and has_room and self.capacity(problem) < problem.n <= 2**30


@dataclass(frozen=True)
class Radix:
    """Each row in at most `segments` parts, one a program."""

    segments: int
    warps: int

    def fits(self, problem: Selection) -> bool:
        return problem.n <= self.segments * 2**30  # a segment counts in 32 bits


@dataclass(frozen=True)
class Drop:
    """A top-k of the losers, planned anew, and then a copy of all else, `block` places a program."""

    block: int

    def fits(self, problem: Selection) -> bool:
        return problem.has_few_losers


Config = Tile | Block | Prune | Nested | Sample | Radix | Drop


def can_sort(config: Block | Prune | Sample | Radix, problem: Selection) -> bool:
    """Whether its own kernel can sort the winners. That is unrolled, so a thread takes only so many places."""
    if isinstance(config, Radix) or (isinstance(config, Sample) and config.ends_in_radix(problem)):
        return False
    return problem.sorted_width is not None and problem.sorted_width <= problem.most_places * WARP * config.warps
