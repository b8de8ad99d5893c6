"""What the report says, with any training steps first, and then the verdict on the ops."""

import statistics
from collections.abc import Iterator, Sequence

from triton_ops.tools.bench.report import beside, charts, grid, steps, workloads
from triton_ops.tools.bench.report.blocks import Block, Chart, Section, Table
from triton_ops.tools.bench.report.workloads import MICROSECONDS, baselines_in, time_with_noise
from triton_ops.tools.bench.results import OURS, TORCH, Result, Run, Training, label_of, mean_lead

_MOST_BARS = 100
_METHOD = (
    "Each result was compared with a reference before it was timed, and a wrong one was not timed. The baselines ran"
    " in the same process on the same data, and were not checked. Other libraries are baselines where they are"
    " installed and have the call: FlashInfer and FlagGems for top-k, the grouped_mm experts of transformers for"
    " moe_experts, TRL for sparse attention, and TRL and Liger for the cross-entropy. Those two losses wait for the"
    " GPU, so they run outside a CUDA graph.",
    "GPU time is the median of 3 to 7 replays of a CUDA graph, which makes the call on several copies of the input. The"
    " L2 cache is flushed before each replay, and the implementations take turns. The figure after ± is the median"
    " distance from the median, and at least 1%. Two times are within the noise if they differ by less than their two"
    " such figures together.",
    "Wall time is that of an eager call, with the host's work. Peak memory is the most that one call allocates, with"
    " its results. Bandwidth is the bytes of the inputs and results over the GPU time, for cases that have no backward"
    " pass and gather no rows by index. The copy rate is that of negating up to 1 GiB in the same run, counting both"
    " directions; a case that mostly reads can exceed it.",
)


def sections_of(run: Run, training: Training | None = None, other: Run | None = None) -> list[Section]:
    """Returns the sections for which the run has something."""
    groups = run.compared()
    timed = [result for results in groups.values() for result in results]
    cells = grid.cells_of(timed)
    sections = {
        "Whole training steps": steps.real_steps(training) if training else (),
        "Steps of made-up models": steps.made_up_steps(training) if training else (),
        "Verdict": _verdict(run, timed, groups),
        "Speed-up for each workload": _speedups(groups),
        "Beside another GPU": beside.side_by_side(run, other) if other else (),
        "Bandwidth": _bandwidth(groups, run.copy_tb_per_s),
        "Time against n and k": grid.scaling(cells),
        "The grid": grid.heat_maps(cells),
        "Tuned against default": _tuning(timed),
        "Host time": _host_time(run),
        "Loss curves": steps.curves(training) if training else (),
        "Method": _method(run),
        "The workloads in figures": workloads.figures(run),
        "Plans": workloads.plans(run),
    }
    return [Section(title, listed) for title, blocks in sections.items() if (listed := list(blocks))]


def _verdict(run: Run, timed: Sequence[Result], groups: dict[str, list[Result]]) -> Iterator[Block]:
    losses = sorted((result for result in timed if result.lead < 1), key=lambda result: result.lead)
    if timed:
        beyond_noise = sum(map(_loses_beyond_noise, losses))
        yield (
            f"triton-ops is {mean_lead(timed):.2f} times as fast as the fastest baseline, in geometric mean."
            f" It is slower in {len(losses)} of {len(timed)} timed cases, and in {beyond_noise} by more than the noise."
        )
        yield "The mean speed-up over the fastest baseline of each case, the least, and the mean over each baseline:"
        yield _means(groups, baselines_in(timed))
    else:
        yield "Nothing was timed in this run."
    yield f"Exact results: {sum(result.status == 'exact' for result in run.results)} of {len(run.results)}."
    if run.unfinished:
        yield "The run was interrupted, so its last cases are missing."
    if troubled := [result for result in run.results if result.status != "exact" or result.error]:
        outcomes = [[r.title, "timed again" if r.status == "exact" else r.status, _brief(r.error)] for r in troubled]
        yield Table(["Case", "Outcome", "Error"], [], outcomes)
    if rows := [[r.title, name, _brief(error)] for r in run.results for name, error in r.baseline_errors.items()]:
        yield "Baselines that could not run, and so count nowhere:"
        yield Table(["Case", "Baseline", "Error"], [], rows)
    if losses:
        yield "Every case where it is slower, the worst first:"
        rows = [
            [r.title, _shortfall(r), r.fastest_baseline, *(time_with_noise(r, x) for x in (OURS, r.fastest_baseline))]
            for r in losses
        ]
        yield Table(["Case"], ["Ours takes", "Than", "Ours, µs", "Its µs"], rows)


def _brief(error: str) -> str:
    """Leaves out the paragraph of advice that torch adds when it runs out of memory."""
    return error.partition(" Tried to allocate")[0]


def _means(groups: dict[str, list[Result]], baselines: Sequence[str]) -> Table:
    def mean_over(baseline: str, results: Sequence[Result]) -> str:
        leads = [result.lead_over(baseline) for result in results if baseline in result.gpu_us]
        count = f" in {len(leads)}" * (len(leads) < len(results))
        return f"{statistics.geometric_mean(leads):.2f}x{count}" if leads else ""

    rows = [
        [label_of(name), str(len(each)), f"{mean_lead(each):.2f}x", f"{min(result.lead for result in each):.2f}x"]
        + [mean_over(baseline, each) for baseline in baselines]
        for name, each in groups.items()
    ]
    return Table(["Group"], ["Cases", "Speed-up", "Least", *map(label_of, baselines)], rows)


def _loses_beyond_noise(result: Result) -> bool:
    return result.timing_of(result.fastest_baseline).beats(result.timing_of(OURS))


def _shortfall(result: Result) -> str:
    return f"{1 / result.lead - 1:+.1%}" + " (noise)" * (not _loses_beyond_noise(result))


def _speedups(groups: dict[str, list[Result]]) -> Iterator[Block]:
    def bar(result: Result) -> charts.Bar:
        over_torch = result.lead_over(TORCH) if TORCH in result.gpu_us else result.lead
        label = label_of(result.title.removesuffix(", with backward"))  # the axis says so
        return charts.Bar(label, result.lead, label_of(result.fastest_baseline), over_torch)

    for name, results in groups.items():
        if len(results) <= _MOST_BARS and results[0].name != "grid":
            title = f"{label_of(name)}: speed-up"
            yield Chart(title, charts.speedup_bars(list(map(bar, results)), title))


def _bandwidth(groups: dict[str, list[Result]], copy_rate: float | None) -> Iterator[Block]:
    largest_first = sorted(groups.items(), key=lambda group: -len(group[1]))  # or the grid would hide the others
    points = {label_of(name): [(r.nbytes, r.tb_per_s) for r in each if r.tb_per_s] for name, each in largest_first}
    if points := {name: each for name, each in points.items() if each}:
        yield "No launch takes much under 2 µs, so a small case is far below the copy rate however good its kernel is."
        yield Chart("Bandwidth against size, and the copy rate", charts.roofline(points, copy_rate))


def _tuning(timed: Sequence[Result]) -> Iterator[Block]:
    if points := [(r.default_us, r.default_us / r.gpu_us[OURS]) for r in timed if r.default_us]:
        gains = [gain for _, gain in points]
        yield (
            f"Cases that ran with a stored config: {len(points)}. Their speed-up over the heuristic's config was"
            f" {statistics.geometric_mean(gains):.2f} in geometric mean, and from {min(gains):.2f} to {max(gains):.2f}."
        )
        yield Chart("The gain from stored configs", charts.tuning_gains(points))


def _host_time(run: Run) -> Iterator[Block]:
    if names := list(dict.fromkeys(name for times in run.wall_us.values() for name in times)):
        yield "Wall time of one eager call on a tiny input, in µs."
        rows = [[title, *MICROSECONDS.cells(times, names)] for title, times in run.wall_us.items()]
        yield Table(["Call"], names, rows)


def _method(run: Run) -> Iterator[Block]:
    versions = ", ".join(f"{name} {version}" for name, version in run.versions.items())
    yield f"Run on {run.gpu or 'no GPU'}, with {versions}."
    yield from _METHOD
