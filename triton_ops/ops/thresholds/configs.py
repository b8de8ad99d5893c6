"""What a plan for ranks is made from: the problem, and a config that names an algorithm and its sizes."""

import math
from dataclasses import dataclass

import torch

from triton_ops.core.device import MAX_WARPS, WARP
from triton_ops.core.integers import ceil_div, ceil_pow2, clamp, round_up
from triton_ops.core.rows import Rows
from triton_ops.kernels.thresholds.band import SLACK_OF_MEDIANS, spread_of_median
from triton_ops.kernels.thresholds.listing import MARGIN, SLACK
from triton_ops.kernels.thresholds.planes import MOST_KEYS
from triton_ops.kernels.topk.order import Order
from triton_ops.ops.topk.configs import SCRATCH_LIMIT, Radix

MOST_ENTRIES = 16384  # in one program's registers
LONG_ROW = 2**15  # above this length, scratch memory is promised to stay under `SCRATCH_LIMIT` of the input


@dataclass(frozen=True)
class Ranks:
    """The elements of given ranks in each row of `src`, written to the same row of `dst`."""

    dtype: torch.dtype
    src: Rows
    dst: Rows
    order: Order
    multiprocessors: int
    k: int | None = None  # or else the ranks are in a tensor, whose rows are `ks`
    ks: Rows | None = None
    pair: bool = False
    nan_wins: bool = False

    @property
    def rows(self) -> int:
        return self.src.total

    @property
    def n(self) -> int:
        return self.src.length

    @property
    def words(self) -> int:
        """Of 32 keys, in a row."""
        return ceil_pow2(ceil_div(self.n, 32))

    @property
    def groups(self) -> int:
        return self.dst.length // (1 + self.pair)

    @property
    def share(self) -> float:
        """Where the rank lies in the row, or the middle if that is not known. A band is widest there."""
        return 0.5 if self.k is None else self.k / self.n

    @property
    def most_scratch(self) -> float:
        return SCRATCH_LIMIT * self.rows * self.n * self.dtype.itemsize if self.n > LONG_ROW else math.inf


@dataclass(frozen=True)
class Planes:
    """`rows` whole rows a program, in registers."""

    rows: int
    warps: int

    def words(self, problem: Ranks) -> int:
        """In a row, with the padding that gives each thread one."""
        return max(problem.words, WARP * self.warps // self.rows)

    def fits(self, problem: Ranks) -> bool:
        most_a_thread = 1 if problem.dtype.itemsize == 8 else 4 if self.warps < MAX_WARPS else 2
        return problem.n <= MOST_KEYS and self.rows * problem.words <= most_a_thread * WARP * self.warps


@dataclass(frozen=True)
class Band:
    """Bounds from `samples` of `sample` elements each, in runs of `run` neighbours. Then a pass, `block` a program."""

    samples: int
    sample: int
    run: int
    block: int
    warps: int

    def capacity(self, length: int, share: float = 0.5) -> int:
        return band_capacity(length, self.sample, self.run, share, self.samples)

    def fits(self, problem: Ranks) -> bool:
        has_samples = 1024 <= self.sample <= MOST_ENTRIES and (self.samples == 1 or 16 <= self.samples <= 128)
        is_sampled = has_samples and self.run <= 32 and self.samples * self.sample <= problem.n <= 2**31 - 2**17
        has_entries = problem.dtype.itemsize <= 4 and problem.src.is_contiguous
        return is_sampled and has_entries and suits_listing(self.block, self.warps)


Config = Planes | Band | Radix


def suits_listing(block: int, warps: int) -> bool:
    """Whether each thread gets from one to four words."""
    return 32 * WARP * warps <= block <= 128 * WARP * warps


def band_capacity(length: int, sample: int, run: int, share: float = 0.5, samples: int = 1) -> int:
    """Room for the band of all but a few rows. In a sorted row, a whole run falls on one side of a bound."""
    deviation = math.sqrt(share * (1 - share) * sample) * spread_of_median(samples)
    margin = MARGIN.value * deviation + (SLACK if samples == 1 else SLACK_OF_MEDIANS).value + run
    gaps = margin + min(margin, min(share, 1 - share) * sample + run)  # near an end of the row, the band stops there
    return round_up(math.ceil((gaps + MARGIN.value * math.sqrt(gaps)) * length / sample), 16)


def warps_for(entries: int) -> int:
    """That hold so many, 32 to a thread."""
    return clamp(entries // (32 * WARP), 1, MAX_WARPS)
