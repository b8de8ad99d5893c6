"""Top-p for the config store: its problem, its two algorithms, and the choice between them."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from triton_ops.core.device import MAX_WARPS, WARP
from triton_ops.core.integers import ceil_pow2, clamp, floor_pow2
from triton_ops.core.rows import Rows
from triton_ops.ops.thresholds.configs import suits_listing
from triton_ops.tuning.space import Key, Space, why_malformed

MOST_LISTED_K = 4096  # up to this, the k best are listed by `topk`, and the cut is searched for among them alone
MOST_PER_THREAD = 16
_SAMPLES = (1024, 2048, 4096)


@dataclass(frozen=True)
class Nucleus:
    """The rows that are searched for their cuts: the logits, or each row's k best."""

    dtype: torch.dtype
    src: Rows
    multiprocessors: int
    is_listed: bool = False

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


Config = Search | Banded


def _search(length: int, per_thread: int) -> Search:
    block = clamp(ceil_pow2(length), WARP, MOST_PER_THREAD * WARP * MAX_WARPS)
    return Search(block, clamp(block // (per_thread * WARP), 1, MAX_WARPS))


def choose_config(problem: Nucleus) -> Config:
    if problem.n <= MOST_PER_THREAD * WARP * MAX_WARPS:
        return _search(problem.n, 4 if problem.is_latency_bound else MOST_PER_THREAD)
    sample = clamp(ceil_pow2(problem.n) // 32, _SAMPLES[0], _SAMPLES[-1])
    if not problem.is_latency_bound:  # reading a list again costs less than holding registers that it may not fill
        search = _search(min(problem.n // 32, 2048), MOST_PER_THREAD)
        return Banded(sample, 4, 1024, 1, search.held, search.warps)
    search = _search(problem.n // 20, 8)
    if problem.src.total > 8:
        return Banded(sample, 4, 2048, 1, search.held, search.warps)
    # No long pass hides the sort of the sample.
    return Banded(clamp(floor_pow2(problem.n // 64), _SAMPLES[0], sample), 4, 2048, 2, search.held, search.warps)


def _key_of(problem: Nucleus) -> Key:
    family = (problem.dtype.itemsize, problem.src.kind, problem.is_listed)
    return Key(family, (problem.src.total, problem.n), problem.dtype)


def _why_illegal(config: Config, problem: Nucleus) -> str | None:
    if fault := why_malformed(config):
        return fault
    warps = config.search_warps if isinstance(config, Banded) else config.warps
    if warps > MAX_WARPS or not WARP * warps <= config.held <= 2 * MOST_PER_THREAD * WARP * warps:
        return f"held must give each thread of at most {MAX_WARPS} warps from 1 to {2 * MOST_PER_THREAD} elements"
    if problem.is_listed and (isinstance(config, Banded) or config.held < problem.n):
        return f"the {problem.n} best need a search that holds them"
    if isinstance(config, Banded) and not (config.sample in _SAMPLES and config.run <= 32 <= problem.n):
        return f"sample must be one of {_SAMPLES}, in runs of at most 32 from rows of at least 32"
    if isinstance(config, Banded) and not suits_listing(config.block, config.warps):
        return "block must give each thread from 32 to 128 elements"
    return None


def _may_borrow(config: Config, problem: Nucleus) -> bool:
    default = choose_config(problem)
    return type(config) is type(default) and (isinstance(config, Banded) or config.held == default.held)


def _candidates(problem: Nucleus) -> Iterator[Config]:
    if problem.n <= 32768:
        yield from (_search(problem.n, per_thread) for per_thread in (1, 4, 8, 16, 32))
    if isinstance(default := choose_config(problem), Banded):
        yield from (replace(default, sample=sample, run=run) for sample, run in itertools.product(_SAMPLES[1:], (4, 8)))
        yield from (replace(default, block=block, warps=warps) for block, warps in ((1024, 1), (2048, 1), (4096, 4)))
        yield from (replace(default, held=held, search_warps=held // 512) for held in (1024, 2048, 4096, 8192))


NUCLEI = Space(1, (Search, Banded), (0.5, 1), _key_of, lambda *_: None, _why_illegal, _candidates, _may_borrow)
