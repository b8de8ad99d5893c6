"""Each workload's figures and plan, also where no baseline ran."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from triton_ops.tools.bench.report.blocks import Block, Table
from triton_ops.tools.bench.results import OURS, Result, Run, label_of


class Unit(NamedTuple):
    name: str
    size: int  # in µs, or in bytes
    decimals: int

    def text(self, amount: float) -> str:
        return f"{amount / self.size:.{self.decimals}f}"

    def cells(self, amounts: Mapping[str, float], names: Sequence[str]) -> list[str]:
        return [self.text(amounts[name]) if name in amounts else "" for name in names]


MICROSECONDS, _MILLISECONDS, _MEGABYTES = Unit("µs", 1, 1), Unit("ms", 1000, 2), Unit("MB", 10**6, 1)


def figures(run: Run) -> Iterator[Block]:
    if groups := _workloads(run):
        yield (
            "Wall time and peak memory are ours, and then the fastest baseline's. The last column names the baseline"
            " that needs the least memory, where that is less than ours."
        )
    for group, results in groups.items():
        baselines = baselines_in(results)
        unit = _MILLISECONDS if statistics.median(each.gpu_us[OURS] for each in results) > 2000 else MICROSECONDS
        headings = ["Ours", *map(label_of, baselines), "Speed-up", "Of a copy", "Wall", "Peak, MB", "Least MB"]
        rows = [_row(each, baselines, unit, run.copy_tb_per_s) for each in results]
        yield Table([f"{label_of(group)}, in {unit.name}"], headings, rows)


def plans(run: Run) -> Iterator[Block]:
    results = [result for results in _workloads(run).values() for result in results]
    if rows := [[result.title, plan["config"], plan["origin"]] for result in results for plan in result.plans]:
        yield Table(["Case", "Config", "From"], [], rows)


def baselines_in(results: Sequence[Result]) -> list[str]:
    return list(dict.fromkeys(name for result in results for name in result.gpu_us if name != OURS))


def time_with_noise(result: Result, name: str, unit: Unit = MICROSECONDS) -> str:
    return " ± ".join(map(unit.text, result.timing_of(name)))


def _workloads(run: Run) -> dict[str, list[Result]]:
    return {group: results for group, results in run.timed().items() if results[0].name != "grid"}


def _row(result: Result, baselines: Sequence[str], unit: Unit, copy_rate: float | None) -> list[str]:
    has_baseline = len(result.gpu_us) > 1
    pair = [OURS, result.fastest_baseline] if has_baseline else [OURS]
    return [
        result.title,
        time_with_noise(result, OURS, unit),
        *unit.cells(result.gpu_us, baselines),
        f"{result.lead:.2f}x" if has_baseline else "",
        f"{result.tb_per_s / copy_rate:.0%}" if result.tb_per_s and copy_rate else "",
        " / ".join(unit.cells(result.wall_us, pair)) if result.wall_us else "",
        " / ".join(_MEGABYTES.cells(result.peak_bytes, pair)) if result.peak_bytes else "",
        _least_memory(result.peak_bytes) if OURS in result.peak_bytes else "",
    ]


def _least_memory(peaks: Mapping[str, int]) -> str:
    name = min(peaks, key=peaks.__getitem__)
    least, ours = _MEGABYTES.cells(peaks, [name, OURS])
    return f"{label_of(name)} {least}" if least != ours else ""
