"""The report's charts, as SVG."""

import contextlib
import io
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import matplotlib
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

_GAIN, _LOSS, _PALE, _BASELINE = "#2b6cb0", "#c53030", "#bcd6f0", "#718096"
_WIDTH = 9  # inches
_STYLE: Any = {
    "text.parse_math": False,  # a label with $ in it stays text
    "svg.fonttype": "none",
    "svg.hashsalt": "triton-ops",  # the same results give the same file
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}

Points = Sequence[tuple[float, float]]


class Panel(NamedTuple):
    title: str
    x_label: str
    lines: Mapping[str, tuple[Points, Points]]  # ours and the baseline's


class StepLine(NamedTuple):
    label: str
    is_ours: bool
    is_compiled: bool
    ms: Points  # by sequence length
    gb: Points
    out_of_memory: Sequence[int]  # the sequence lengths at which it was


class Bar(NamedTuple):
    label: str
    speedup: float
    baseline: str  # the fastest
    over_torch: float


@contextlib.contextmanager
def _styled() -> Iterator[None]:
    """matplotlib warns of glyphs that its font lacks, which a browser draws itself, and of crowded or empty axes."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


@_styled()
def speedup_bars(bars: Sequence[Bar], x_label: str) -> str:
    """Bars grow from 1, so that a loss points the other way."""
    figure = _figure(1.0 + 0.2 * len(bars))
    axes, places = figure.subplots(), range(len(bars))
    labels, speedups, _, over_torch = zip(*bars, strict=True)
    axes.barh(places, [each - 1 for each in over_torch], left=1, color=_PALE)
    colours = [_GAIN if each >= 1 else _LOSS for each in speedups]
    axes.barh(places, [each - 1 for each in speedups], left=1, color=colours)
    notes = axes.secondary_yaxis("right")
    notes.set_ticks(places, [f"{bar.speedup:.2f}x {bar.baseline}" for bar in bars])
    notes.tick_params(length=0)
    keys = {"over the fastest baseline": _GAIN, "over eager torch": _PALE}
    figure.legend(
        [Patch(color=each) for each in keys.values()], keys, loc="outside upper right", ncols=2, frameon=False
    )
    axes.set_yticks(places, labels)
    axes.set(xscale="log", xlabel=x_label, ylim=(len(bars) - 0.4, -0.6))
    axes.set_xlim(min(1, *speedups) / 1.05, max(2, *over_torch) * 1.05)
    axes.grid(axis="x", color="#e2e8f0")
    axes.set_axisbelow(True)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    return _svg(figure)


@_styled()
def step_costs(title: str, lines: Sequence[StepLine]) -> str:
    """The figure is narrow, so that it stays legible on a phone. A cross above the memory's axes marks a failure."""
    figure = Figure((_WIDTH / 2, 5.5), layout="constrained")
    time, memory = figure.subplots(2, sharex=True)
    failed = [line for line in lines if line.out_of_memory]
    for line in lines:
        style: Any = {"color": _GAIN if line.is_ours else _BASELINE, "label": line.label, "marker": "o", "ms": 5}
        style |= {} if line.is_compiled else {"linestyle": "--", "markerfacecolor": "white"}
        for axes, points in ((time, line.ms), (memory, line.gb)):
            axes.plot([x for x, _ in points], [y for _, y in points], **style)
        if line.out_of_memory:
            height, above = 1.06 + 0.1 * failed.index(line), memory.get_xaxis_transform()
            heights = [height] * len(line.out_of_memory)
            memory.plot(line.out_of_memory, heights, "x", color=_LOSS, transform=above, clip_on=False)
            words = f"{line.label} is out of memory"
            place: Any = {"xycoords": above, "textcoords": "offset points", "xytext": (-7, 0), "size": 8}
            memory.annotate(words, (min(line.out_of_memory), height), ha="right", va="center", color=_LOSS, **place)
    lengths = sorted({x for line in lines for x in (*(x for x, _ in line.ms), *line.out_of_memory)})
    time.set(title=title, ylabel="ms a step", ylim=(0, None))
    memory.set(xlabel="tokens in the sequence", ylabel="peak GB", ylim=(0, None), xticks=lengths)
    memory.set_xlim(0, max(lengths, default=1) * 1.04)
    figure.legend(*time.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    return _svg(figure)


@_styled()
def roofline(groups: Mapping[str, Points], copy_rate: float | None) -> str:
    """Points are (bytes, TB/s)."""
    figure = _figure(4)
    axes = figure.subplots()
    handles: list[Any] = [axes.plot(*zip(*each, strict=True), "o", ms=4, alpha=0.6)[0] for each in groups.values()]
    if copy_rate:
        handles.append(axes.axhline(copy_rate, color="black", linewidth=1))
    axes.legend(handles, [*groups, *[f"a copy: {copy_rate or 0:.2f} TB/s"] * bool(copy_rate)], loc="center left")
    axes.set(xscale="log", xlabel="bytes of the inputs and results", ylabel="TB/s")
    return _svg(figure)


@_styled()
def time_lines(panels: Sequence[Panel]) -> str:
    figure = _figure(4)
    for axes, panel in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        for label, (ours, theirs) in panel.lines.items():
            (line,) = axes.plot(*zip(*ours, strict=True), marker="o", markersize=3, label=label)
            axes.plot(*zip(*theirs, strict=True), color=line.get_color(), linestyle="--", linewidth=1)
        axes.set(xscale="log", yscale="log", title=panel.title, xlabel=panel.x_label, ylabel="µs")
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.18), ncols=4, frameon=False, columnspacing=0.8)
    return _svg(figure)


@_styled()
def heat_map(
    rows: Sequence[str], columns: Sequence[str], panels: Mapping[str, Mapping[tuple[str, str], tuple[float, str]]]
) -> str:
    """A cell has a speed-up and a word."""
    figure = _figure(0.9 + 0.33 * len(rows))
    for axes, (title, cells) in zip(
        figure.subplots(1, len(panels), sharey=True, squeeze=False)[0], panels.items(), strict=True
    ):
        values = [[cells.get((row, column), (math.nan,))[0] for column in columns] for row in rows]
        axes.pcolormesh(values, cmap="RdBu", norm=LogNorm(1 / 32, 32), edgecolors="white")
        for (row, column), (speedup, word) in cells.items():
            place = columns.index(column) + 0.5, rows.index(row) + 0.5
            colour = "white" if abs(math.log2(speedup)) > 3 else "black"
            axes.text(*place, f"{speedup:.1f}x\n{word}", ha="center", va="center", size=7, color=colour)
        axes.set_xticks([at + 0.5 for at in range(len(columns))], columns)
        axes.set_yticks([at + 0.5 for at in range(len(rows))], rows)
        axes.tick_params(labeltop=True)
        axes.set(title=title, xlabel="k", ylim=(len(rows), 0))
    return _svg(figure)


@_styled()
def tuning_gains(points: Points) -> str:
    """Points are (the default's µs, the speed-up over it)."""
    figure = _figure(3)
    axes = figure.subplots()
    axes.plot(*zip(*points, strict=True), "o", ms=4, color=_GAIN)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlabel="µs with the default config", ylabel="speed-up with the stored one")
    return _svg(figure)


def _figure(height: float) -> Figure:
    return Figure((_WIDTH, height), layout="constrained")


def _svg(figure: Figure) -> str:
    for axes in figure.axes:
        for axis in (axes.xaxis, axes.yaxis):
            if axis.get_scale() == "log":  # matplotlib's own labels for these are in the math notation that is off
                axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
                axis.set_minor_formatter(NullFormatter())
    figure.savefig(text := io.StringIO(), format="svg", metadata={"Date": None, "Creator": None})
    return text.getvalue()
