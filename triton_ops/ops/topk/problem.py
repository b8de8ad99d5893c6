"""Top-k's problem: what a config must suit, and the sizes that follow from it."""

from dataclasses import dataclass, replace

import torch

from triton_ops.core.gpu import WARP
from triton_ops.core.integers import ceil_div, ceil_pow2, round_up
from triton_ops.core.tensors import VECTOR_BYTES, Rows, make_rows, packed_rows
from triton_ops.device.keys import Order


@dataclass(frozen=True)
class Selection:
    """The k best of each row of `src`, written to the same row of `dst`. Neither is empty."""

    dtype: torch.dtype
    src: Rows
    dst: Rows
    order: Order
    sorted: bool
    multiprocessors: int
    lengths: Rows | None = None
    starts: Rows | None = None
    index_dtype: torch.dtype = torch.int64
    spare_positions: int = 0  # that follow the k of `dst`, where more are asked for than a row has elements
    is_input_aligned: bool = False  # whether the first row is known to start on a 16-byte boundary
    finishes_windows: bool = False  # whether the selecting kernel calls `finish_window`
    largest_cluster: int = 1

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
    def has_windows(self) -> bool:
        return bool(self.lengths or self.starts)

    @property
    def is_latency_bound(self) -> bool:
        """Whether rows are so few that the time is that of one program, which more threads shorten."""
        return self.rows <= 2 * self.multiprocessors

    @property
    def has_few_waves(self) -> bool:
        """Whether rows are too few, at a program each, to even out which multiprocessor gets the last ones."""
        return self.rows < 8 * self.multiprocessors

    @property
    def vector(self) -> int:
        """Elements in the widest load."""
        return VECTOR_BYTES // self.dtype.itemsize

    @property
    def loads_whole_vectors(self) -> bool:
        return self.src.is_aligned and not self.has_windows

    @property
    def compares_pairs(self) -> bool:
        """Whether 16-bit elements stay two to a register, so that a thread can hold twice as many."""
        return self.dtype.itemsize == 2 and self.loads_whole_vectors

    @property
    def side_by_side(self) -> int:
        """The strided rows whose elements of one column can be loaded as a vector."""
        src = self.src
        is_dense = src.lie_across and src.strides[0] == 1 and self.is_input_aligned and not self.has_windows
        extents = (src.sizes[0], src.step, *src.strides[1:])
        return self.vector if is_dense and all(each % self.vector == 0 for each in extents) else 1

    @property
    def max_block(self) -> int:
        """The most keys that one program holds in registers."""
        return 8192 if self.dtype.itemsize == 8 else 32768

    @property
    def max_candidates(self) -> int:
        """The length of a sampled row's list, if one program is to select from it."""
        return min(self.max_block, 16384)

    @property
    def widest_sort(self) -> int:
        """The most that one program sorts. More would not fit in its shared memory."""
        return 2048 if self.dtype.itemsize == 8 else 4096

    @property
    def sorts_whole_row(self) -> bool:
        """Whether so many win that finding them first does not pay."""
        return self.sorted and 4 * self.k > ceil_pow2(self.n) and self.n <= self.widest_sort

    @property
    def sorts_by_network(self) -> bool:
        """Whether a bitonic network sorts. Ranking takes far fewer serial steps, but twice the registers.

        So the network serves many rows of 8 or 16 bits, where the list is short or the row is not much longer.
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

        But a wide network costs more than they do, and beside 8-bit rows a buffer in scratch memory could break its
        limit. The last rounds on a long row's candidates are cheaper than ranking 4096 entries.
        """
        is_sampled = self.k > 1024 and self.n > (2**17 if self.is_latency_bound else 2**14)
        has_slack = self.k <= 256 if by_network else self.dtype.itemsize > 1 and not is_sampled
        return max(ceil_pow2(self.n if self.sorts_whole_row else self.k + self.k // 4 * has_slack), WARP)

    @property
    def most_per_thread(self) -> int:
        """The most of the `sorted_width` that one thread takes."""
        return 16 if self.dtype.itemsize < 8 else 2 if self.sorts_by_network else 8

    @property
    def has_few_losers(self) -> bool:
        """Whether the winners are wanted in index order, and the others are far quicker to find."""
        losers, is_plain = self.n - self.k, self.src.is_contiguous and not self.has_windows
        return not self.sorted and (losers == 0 or (is_plain and 32 * losers <= self.n <= 2**30))

    @property
    def most_listed(self) -> int:
        """The most keys that go on to the last step of a selection."""
        return self.sorted_width or max(ceil_pow2(self.k + self.k // 3), WARP)

    @property
    def lists_only_winners(self) -> bool:
        """Whether so many win, in index order, that a block gains nothing from a longer candidate list."""
        return not self.sorted and 4 * self.most_listed >= ceil_pow2(self.n)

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
        """The narrowest dtype that holds a column."""
        return torch.uint16 if self.n <= 2**16 else torch.int32 if self.n <= 2**31 else torch.int64

    def chunks(self, chunk: int) -> int:
        """Maxima stored for each row: space for any skew, and a multiple of 16 so that they load as vectors."""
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
