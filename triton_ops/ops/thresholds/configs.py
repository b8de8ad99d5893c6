"""The problem, the configs and the heuristic of ranks."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from triton_ops.core.gpu import MAX_WARPS, WARP
from triton_ops.core.integers import ceil_div, ceil_pow2, clamp, floor_pow2, powers_of_2, round_up
from triton_ops.core.plan import COPY_WARPS, Buffer, Scratch
from triton_ops.core.tensors import VECTOR_BYTES, Rows, packed_rows
from triton_ops.device.keys import Order
from triton_ops.ops.thresholds.kernels import sample as sampling
from triton_ops.ops.thresholds.kernels.band import SLACK_OF_MEDIANS, spread_of_median
from triton_ops.ops.thresholds.kernels.bit_planes import MOST_KEYS
from triton_ops.ops.thresholds.kernels.listing import MARGIN, RECORD, SLACK
from triton_ops.ops.thresholds.kernels.ranks import QuantileMethod
from triton_ops.ops.topk.configs import Radix

MOST_ENTRIES = 16384  # in one program's registers
MOST_LISTED = 4608  # in a member's shared memory, of which a kernel may declare 48 KB
SCRATCH_LIMIT = 0.5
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
    nans: str = "last"  # see `kernels/ranks.py`, also for the next two
    method: QuantileMethod | None = None
    q: float | None = None  # the one quantile, of which `k` is then the rank in a row with no NaN
    largest_cluster: int = 1
    strided: Rows | None = None  # the input's own rows, if `src` is a copy

    @property
    def rows(self) -> int:
        return self.src.total

    @property
    def n(self) -> int:
        return self.src.length

    @property
    def bitmasks(self) -> int:
        """The bitmasks of 32 keys in a row."""
        return ceil_pow2(ceil_div(self.n, 32))

    @property
    def groups(self) -> int:
        return self.dst.length // (1 + self.pair)

    @property
    def results(self) -> int:
        """The elements to find, in all rows together."""
        return self.rows * self.dst.length

    @property
    def share(self) -> float:
        """Where the rank lies in the row, or the middle if that is not known. A band is widest there."""
        return 0.5 if self.k is None else self.k / self.n

    @property
    def most_scratch(self) -> float:
        return SCRATCH_LIMIT * self.rows * self.n * self.dtype.itemsize if self.n > LONG_ROW else math.inf

    def with_any_copy(self) -> "Ranks":
        """Copies strided rows, unless a program's registers hold so many that it uses most of each sector."""
        wastes_sectors = self.src.lie_across and self.n > 1024 and self.rows * self.n >= 2**20
        if self.src.is_contiguous or not (wastes_sectors or self.n > MOST_KEYS):
            return self
        return replace(self, src=packed_rows(self.rows, self.n, VECTOR_BYTES // self.dtype.itemsize), strided=self.src)


@dataclass(frozen=True)
class Planes:
    """`rows` whole rows a program, in registers."""

    rows: int
    warps: int

    def bitmasks(self, problem: Ranks) -> int:
        """The bitmasks in a row, with the padding that gives each thread one."""
        return max(problem.bitmasks, WARP * self.warps // self.rows)

    def fits(self, problem: Ranks) -> bool:
        most_a_thread = 1 if problem.dtype.itemsize == 8 else 4 if self.warps < MAX_WARPS else 2
        return problem.n <= MOST_KEYS and self.rows * problem.bitmasks <= most_a_thread * WARP * self.warps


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

    def passes(self, problem: Ranks, scratch: Scratch) -> Iterator["BandPass"]:
        """Each pass after the first narrows the list of the one before, until one program can hold it."""
        config, rows, groups, share = self, problem.rows, problem.groups, problem.share
        extent = problem.n + (problem.src.kind == "unaligned") * VECTOR_BYTES
        while True:
            capacity, sampled = config.capacity(extent, share), rows * config.samples * config.sample
            records = scratch.take(torch.int64, rows * groups * RECORD.value)
            proposals = records if config.samples == 1 else scratch.take(torch.int64, records.numel * config.samples)
            lists = scratch.take(torch.uint64, max(rows * groups * capacity, sampled))  # it holds the samples first
            yield BandPass(config, rows, groups, ceil_div(extent, config.block), capacity, records, proposals, lists)
            if capacity <= MOST_ENTRIES:
                return
            # The next takes the smallest sample that leaves what one program holds, or else the largest.
            bands = [Band(1, sample, 1, 32 * WARP * COPY_WARPS, COPY_WARPS) for sample in (4096, 8192, MOST_ENTRIES)]
            config = next((each for each in bands if each.capacity(capacity) <= MOST_ENTRIES), bands[-1])
            rows, groups, share, extent = rows * groups, 1, 0.5, capacity

    def scratch_bytes(self, problem: Ranks) -> int:
        list(self.passes(problem, scratch := Scratch()))
        return scratch.nbytes


@dataclass(frozen=True)
class Sample:
    """A cluster of so many `members`. Each samples `sample` elements in runs of `run`, and reads `block` at a time."""

    members: int
    sample: int
    run: int
    block: int
    warps: int

    def capacity(self, problem: Ranks) -> int:
        """Returns the length of a member's list that serves all but a few rows."""
        size, share = self.members * self.sample, min(problem.share, 1 - problem.share)
        margin = sampling.MARGIN.value * math.sqrt(share * (1 - share) * size) + sampling.SLACK.value
        margin *= 1 + sampling.LOOSENESS.value / 2
        gaps = margin + min(margin, share * size) + self.run
        listed = (gaps + sampling.MARGIN.value * math.sqrt(gaps)) * problem.n / size
        # A band of ties lies in one stretch of the row, of which one member may get a further piece.
        return round_up(math.ceil(listed / self.members) + (self.members > 1) * 256, 512)

    def fits(self, problem: Ranks) -> bool:
        has_entries = problem.dtype.itemsize <= 4 and problem.src.is_contiguous and self.run <= 32 <= problem.n <= 2**28
        is_held = WARP * self.warps <= self.sample <= 32 * WARP * self.warps and self.capacity(problem) <= MOST_LISTED
        return (
            has_entries
            and is_held
            and self.members <= problem.largest_cluster
            and suits_listing(self.block, self.warps)
        )


class BandPass(NamedTuple):
    """The sizes and the scratch memory of one pass of a `Band`."""

    config: Band
    rows: int
    groups: int
    blocks: int
    capacity: int
    records: Buffer
    proposals: Buffer
    lists: Buffer


RanksConfig = Planes | Sample | Band | Radix


def suits_listing(block: int, warps: int) -> bool:
    """Whether each thread gets from one to four bitmasks."""
    return 32 * WARP * warps <= block <= 128 * WARP * warps


def band_capacity(length: int, sample: int, run: int, share: float = 0.5, samples: int = 1) -> int:
    """Returns a list's length that holds the band of all but a few rows. In a sorted row, a run falls on one side."""
    deviation = math.sqrt(share * (1 - share) * sample) * spread_of_median(samples)
    margin = MARGIN.value * deviation + (SLACK if samples == 1 else SLACK_OF_MEDIANS).value + run
    gaps = margin + min(margin, min(share, 1 - share) * sample + run)  # near an end of the row, the band stops there
    return round_up(math.ceil((gaps + MARGIN.value * math.sqrt(gaps)) * length / sample), 16)


def warps_for(entries: int) -> int:
    """Returns the warps that hold so many entries, 32 to a thread."""
    return clamp(entries // (32 * WARP), 1, MAX_WARPS)


_SAMPLES = (1024, 2048, 4096, 8192, 16384)
_TALLY_BYTES = 1100  # of scratch memory, for each segment and for each byte of a result's keys


def choose_ranks_config(problem: Ranks) -> RanksConfig:
    if (planes := _default_planes(problem)).fits(problem):
        return planes
    if _suits_radix(problem):
        return radix_for(problem, waves=4)
    bands = bands_for(problem, 4, 64) if problem.rows < problem.multiprocessors else bands_for(problem, 1, 32)
    band = next((x for x in bands if x.fits(problem) and x.scratch_bytes(problem) < problem.most_scratch), None)
    if band and problem.groups > 3:  # they share its pass
        return band
    return default_sample(problem) or band or radix_for(problem, waves=4)


def _suits_radix(problem: Ranks) -> bool:
    """Whether Radix, which needs no sample and can split a row over the whole GPU, beats Sample and Band.

    It makes a pass over a row for each byte of each result, so only narrow dtypes gain. It reads unaligned rows slowly,
    and on a small input its extra launches cost more than it saves.
    """
    results, is_aligned = problem.results, problem.src.is_aligned
    if problem.dtype.itemsize == 1 and problem.dst.length == 1:
        has_few_long_rows = 4 * problem.rows <= problem.multiprocessors and problem.n > 2**20
        return has_few_long_rows or (is_aligned and problem.rows * problem.n >= 2**24)
    return problem.dtype.itemsize == 2 and is_aligned and results <= 2 and 2**21 < problem.n <= 3 * 2**22 // results


def samples_for(problem: Ranks, members: int, warps: int) -> Iterator[Sample]:
    """Yields those that fit, from the sample that takes least time together with the search of its band."""
    part = problem.n / members
    deviation = 2 * math.sqrt(problem.share * (1 - problem.share) / members)
    best = max(floor_pow2(round(3 * (deviation * part) ** (2 / 3))), WARP * warps)
    for size in (best << doublings for doublings in range(5)):
        # Neighbours tell less than strangers, but each run costs 64 bytes of the memory's time.
        run = clamp(ceil_pow2(math.ceil(1024 * size / (part * problem.dtype.itemsize))), 1, 8)
        if (config := Sample(members, size, run, 32 * WARP * warps, warps)).fits(problem):
            yield config


def default_sample(problem: Ranks) -> Sample | None:
    """Takes as few members as fill the GPU and hold the band, because each repeats the searches."""
    clusters, size = problem.rows * problem.groups, problem.multiprocessors
    filling = min(ceil_pow2(ceil_div(3 * size // 2, clusters)), ceil_pow2(problem.n) // 16384)
    for members in powers_of_2(clamp(filling, 1, problem.largest_cluster), problem.largest_cluster):
        part = problem.n // members
        is_too_few = 3 * clusters * members < size and part * problem.dtype.itemsize > 2**19  # to use the memory's rate
        warps = MAX_WARPS if clusters * members <= size and part > 2**16 else 8
        config = next(samples_for(problem, members, warps), None)
        if problem.largest_cluster > 1 and config and config.sample <= 16 * WARP * warps and not is_too_few:
            return config
    return None


def _default_planes(problem: Ranks) -> Planes:
    if problem.rows <= 4 * problem.multiprocessors and problem.bitmasks > 1:  # a whole warp adds up in one instruction
        return Planes(1, clamp(problem.bitmasks // WARP, 1, MAX_WARPS))
    is_large = problem.rows * problem.n >= 2**15 * problem.multiprocessors
    per_thread = 2 if is_large and problem.dtype.itemsize <= 2 else 1
    is_long = problem.bitmasks > 256 or (problem.bitmasks == 256 and per_thread == 1 and not problem.src.is_aligned)
    if is_large and is_long and problem.src.is_contiguous and problem.dtype.itemsize <= 4:
        per_thread *= 2  # so that one row's loads hide another's search
    fewest = 4 if is_large and problem.src.lie_across else 1
    return planes_with(problem, clamp(problem.bitmasks // (WARP * per_thread), fewest, MAX_WARPS), per_thread)


def planes_with(problem: Ranks, warps: int, per_thread: int = 1) -> Planes:
    return Planes(max(per_thread * WARP * warps // problem.bitmasks, 1), warps)


def bands_for(problem: Ranks, warps: int, per_thread: int) -> Iterator[Band]:
    """Yields first the configs whose list one program can hold, from the smallest sample on, and then the others."""
    has_few_rows = problem.rows < problem.multiprocessors  # a miss then costs far more, and runs make it likelier
    sizes = [(1, sample) for sample in _SAMPLES]
    several = [(16, 4096), (64, 4096), (128, 8192)] if has_few_rows else []
    bands = {x: Band(*x, 1 if has_few_rows else 8, per_thread * WARP * warps, warps) for x in (*sizes, *several)}
    takes_one_step = [each for each in sizes if bands[each].capacity(problem.n, problem.share) <= MOST_ENTRIES]
    return map(bands.__getitem__, dict.fromkeys([*takes_one_step, sizes[-1], *several, *reversed(sizes)]))


def radix_for(problem: Ranks, waves: int, warps: int = 8) -> Radix:
    affordable = min(problem.most_scratch / (problem.results * _TALLY_BYTES) - problem.dtype.itemsize, 512)
    segments = clamp(ceil_div(waves * problem.multiprocessors, problem.results), 1, int(affordable))
    return Radix(max(segments, ceil_div(problem.n, 2**30)), warps)
