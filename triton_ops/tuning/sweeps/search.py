"""Picks the winner among a call's candidates. It sees only a `Bench`, so it runs with no GPU too."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from triton_ops.tuning.data import USUAL_DATA
from triton_ops.tuning.sweeps.worker import Failure
from triton_ops.tuning.timing import Timing

_SCREENING_REPLAYS = 5
_FINAL_REPLAYS = 15
_FINALISTS = 4
_MOST_LOSS_ON_HARD_DATA = 1.1


class Bench(Protocol):
    """Each method raises `Failure` for what goes wrong."""

    def prepare(self, kind: str) -> None:
        """Makes the inputs that the other two use."""

    def check(self, config: Any) -> None: ...

    def time(self, configs: Sequence[Any], replays: int) -> Sequence[Sequence[float]]: ...


@dataclass
class Outcome:
    winner: Any = None
    timing: Timing | None = None  # None where no config works
    default_timing: Timing | None = None
    complete: bool = True
    screened: dict[Any, Timing] = field(default_factory=dict)
    failures: dict[Any, str] = field(default_factory=dict)  # the configs that do not work
    collapses: dict[Any, str] = field(default_factory=dict)  # those that are slow on hard data


def search(
    configs: Sequence[Any], hard_data: Sequence[str], bench: Bench, may_try: Callable[[Any], bool] = lambda config: True
) -> Outcome:
    """`configs[0]` is the default, and wins unless another beats it twice by more than the noise.

    `may_try` is asked before each other config, and can cut the search short. Raises `Failure` if there are no inputs.
    """
    default, outcome = configs[0], Outcome()
    bench.prepare(USUAL_DATA)
    tried = _checked(itertools.chain([default], filter(may_try, configs[1:])), bench, outcome)
    outcome.complete = len(tried) == len(configs)
    outcome.screened = _time(tried, _SCREENING_REPLAYS, bench, outcome)
    outcome.winner, outcome.timing = default, outcome.screened.get(default)
    outcome.default_timing = outcome.timing

    contenders = _faster_than(default, outcome.screened)
    for start in range(0, len(contenders), _FINALISTS):
        # The best of many noisy times flatters its config, so the finalists are timed afresh.
        bench.prepare(USUAL_DATA)
        finals = _time([default, *contenders[start : start + _FINALISTS]], _FINAL_REPLAYS, bench, outcome)
        finalists = _faster_than(default, finals)
        for kind in hard_data:
            finalists = finalists and _holding_up(default, finalists, kind, bench, outcome)
        if finalists:
            outcome.winner, outcome.timing = finalists[0], finals[finalists[0]]
            outcome.default_timing = finals.get(default)
            break
    if default in outcome.failures:
        outcome.default_timing = None
        outcome.timing = None if outcome.winner == default else outcome.timing
    return outcome


def _faster_than(default: Any, timings: dict[Any, Timing]) -> list[Any]:
    """The fastest first."""
    faster = [config for config in timings if default not in timings or timings[config].beats(timings[default])]
    return sorted(faster, key=timings.__getitem__)


def _holding_up(default: Any, finalists: list[Any], kind: str, bench: Bench, outcome: Outcome) -> list[Any]:
    bench.prepare(kind)
    timings = _time(_checked([default, *finalists], bench, outcome), _SCREENING_REPLAYS, bench, outcome)
    for config, timing in timings.items():
        if default in timings and (loss := timing.us / timings[default].us) > _MOST_LOSS_ON_HARD_DATA:
            outcome.collapses[config] = f"takes {loss:.2f} times as long as the default on {kind} data"
    return [config for config in finalists if config in timings and config not in outcome.collapses]


def _checked(configs: Iterable[Any], bench: Bench, outcome: Outcome) -> list[Any]:
    """`configs`, each checked as it comes."""
    seen = []
    for config in configs:
        seen.append(config)
        try:
            if config not in outcome.failures:
                bench.check(config)
        except Failure as failure:
            outcome.failures[config] = str(failure)
    return seen


def _time(configs: Sequence[Any], replays: int, bench: Bench, outcome: Outcome) -> dict[Any, Timing]:
    """Times the working configs together, so that noise hits all alike, or after a failure one by one."""
    configs = [config for config in configs if config not in outcome.failures]
    if len(configs) > 1:
        with contextlib.suppress(Failure):
            return dict(zip(configs, map(Timing.of, bench.time(configs, replays)), strict=True))
    timings = {}
    for config in configs:
        try:
            timings[config] = Timing.of(bench.time([config], replays)[0])
        except Failure as failure:
            outcome.failures[config] = str(failure)
    return timings
