"""The problem, the configs and the heuristic of top-p."""

from dataclasses import dataclass

import torch

from triton_ops.core.gpu import MAX_WARPS, WARP
from triton_ops.core.integers import ceil_div, ceil_pow2, clamp, floor_pow2
from triton_ops.core.tensors import Rows
from triton_ops.device.bucket_search import MOST_WEIGHED
from triton_ops.ops.thresholds.configs import suits_listing

MOST_LISTED_K = 4096  # up to this, the k best are listed by `topk`, and the cut is searched for among them alone
MOST_PER_THREAD = 16
TOP_P_SAMPLES = (1024, 2048, 4096)


@dataclass(frozen=True)
class Nucleus:
    """The rows that are searched for their cuts: the logits, or each row's k best."""

    dtype: torch.dtype
    src: Rows
    multiprocessors: int
    is_listed: bool = False
    largest_cluster: int = 1

    @property
    def n(self) -> int:
        return self.src.length

    @property
    def is_latency_bound(self) -> bool:
        return self.src.total <= self.multiprocessors


@dataclass(frozen=True)
class Search:
    """One program a row. It holds the first `held` of the row in registers, and reads the rest in each round."""

    held: int
    warps: int


@dataclass(frozen=True)
class Banded:
    """A band from a `sample` in runs of `run`, a pass of `block` a program, and a `Search` of the list."""

    sample: int
    run: int
    block: int
    warps: int
    held: int
    search_warps: int


@dataclass(frozen=True)
class Histogram:
    """A cluster of so many `members` reads a row twice, `block` at a time, and then writes its mask."""

    members: int
    block: int
    warps: int

    def capacity(self, problem: Nucleus) -> int:
        """The length of a member's list. A band is thin, unless it has one of the few values of a 16-bit float."""
        return clamp(ceil_pow2(problem.n // self.members // 16), 256, 2048)

    def fits(self, problem: Nucleus) -> bool:
        is_weighed = ceil_div(problem.n, self.members) <= MOST_WEIGHED - 1024 and not problem.is_listed
        return is_weighed and self.members <= problem.largest_cluster and suits_listing(self.block, self.warps)


TopPConfig = Search | Banded | Histogram


def search_of(length: int, per_thread: int) -> Search:
    block = clamp(ceil_pow2(length), WARP, MOST_PER_THREAD * WARP * MAX_WARPS)
    return Search(block, clamp(block // (per_thread * WARP), 1, MAX_WARPS))


def histogram_with(members: int, warps: int) -> Histogram:
    return Histogram(members, 32 * WARP * warps, warps)


def default_histogram(problem: Nucleus) -> Histogram | None:
    """Takes as few members as fill the GPU. More than 8 pay only on the longest rows."""
    n, rows = problem.n, problem.src.total
    filling = min(ceil_pow2(ceil_div(problem.multiprocessors, rows)), ceil_pow2(n) // 16384, 8 if n <= 2**20 else 16)
    members = clamp(max(filling, ceil_pow2(ceil_div(n, 200_000))), 1, problem.largest_cluster)
    part = n // members
    warps = ceil_pow2(part) // 2048 if problem.is_latency_bound else floor_pow2((part + 1024) // 4096)
    config = histogram_with(members, clamp(warps, 1, 8))
    return config if problem.largest_cluster > 1 and n > 512 and config.fits(problem) else None


def choose_top_p_config(problem: Nucleus) -> TopPConfig:
    """The launches of `Banded` spread a few rows over the whole GPU, which a cluster cannot."""
    is_brief = (problem.is_latency_bound and problem.n <= 8192) or (problem.src.total <= 2 and problem.n <= 2**18)
    return (not is_brief and default_histogram(problem)) or search_or_band(problem)


def search_or_band(problem: Nucleus) -> Search | Banded:
    if problem.n <= MOST_PER_THREAD * WARP * MAX_WARPS:
        return search_of(problem.n, 4 if problem.is_latency_bound else MOST_PER_THREAD)
    sample = clamp(ceil_pow2(problem.n) // 32, TOP_P_SAMPLES[0], TOP_P_SAMPLES[-1])
    if not problem.is_latency_bound:  # reading a list again costs less than holding registers that it may not fill
        search = search_of(min(problem.n // 32, 2048), MOST_PER_THREAD)
        return Banded(sample, 4, 1024, 1, search.held, search.warps)
    search = search_of(problem.n // 20, 8)
    if problem.src.total > 8:
        return Banded(sample, 4, 2048, 1, search.held, search.warps)
    # No long pass hides the sort of the sample.
    return Banded(clamp(floor_pow2(problem.n // 64), TOP_P_SAMPLES[0], sample), 4, 2048, 2, search.held, search.warps)
