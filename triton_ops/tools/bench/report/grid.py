"""The report's two views of the top-k grid."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from triton_ops.tools.bench.report import charts
from triton_ops.tools.bench.report.blocks import Block, Chart
from triton_ops.tools.bench.results import OURS, Result, label_of

_COLUMNS = ("1", "32", "500", "n / 32", "n / 2", "n")


class Cell(NamedTuple):
    rows: int
    n: int
    k: int
    dtype: str
    order: str
    result: Result

    @property
    def column(self) -> str | None:
        names = {self.n // 32: "n / 32", 1: "1", 32: "32", 500: "500", self.n // 2: "n / 2", self.n: "n"}
        return names.get(self.k)


def cells_of(results: Sequence[Result]) -> list[Cell]:
    """Returns the grid's cells on normal noise."""
    cells = []
    for result in results:
        match result.parameters:
            case {"shape": [int(rows), int(n)], "k": int(k), "dtype": str(dtype), "sorted": is_sorted, "data": "randn"}:
                if result.name == "grid" and all(0 < size < 2**63 for size in (rows, n, k)):
                    cells.append(Cell(rows, n, k, label_of(dtype), "sorted" if is_sorted else "unsorted", result))
    return sorted(cells, key=lambda cell: cell[:3])


def scaling(cells: Sequence[Cell]) -> Iterator[Block]:
    chosen = [cell for cell in cells if (cell.dtype, cell.order) == ("float32", "sorted")]
    panels = [
        _panel("k = 32", "n", [cell for cell in chosen if cell.k == 32], lambda cell: cell.n),
        _panel("n = 8191", "k", [cell for cell in chosen if cell.n == 8191], lambda cell: cell.k),
    ]
    if panels := [panel for panel in panels if panel.lines]:
        yield "Sorted top-k of float32. Solid lines are ours, and dashed ones the fastest baseline."
        yield Chart("Time against n and against k", charts.time_lines(panels))


def _panel(title: str, x_label: str, cells: Sequence[Cell], x_of: Callable[[Cell], int]) -> charts.Panel:
    lines: dict[str, tuple[list[tuple[float, float]], list[tuple[float, float]]]] = {}
    for cell in cells:
        ours, theirs = lines.setdefault(f"{cell.rows} row" + "s" * (cell.rows > 1), ([], []))
        ours.append((x_of(cell), cell.result.gpu_us[OURS]))
        theirs.append((x_of(cell), cell.result.gpu_us[cell.result.fastest_baseline]))
    return charts.Panel(title, x_label, lines)


def heat_maps(cells: Sequence[Cell]) -> Iterator[Block]:
    if cells:
        yield "Each cell has the speed-up over the fastest baseline, and the algorithm chosen. Rows are shapes."
    for dtype in sorted({cell.dtype for cell in cells}):
        panels: dict[str, dict[tuple[str, str], tuple[float, str]]] = {}
        for cell in cells:
            if cell.dtype == dtype and cell.column:
                algorithm = label_of(cell.result.plans[0]["config"].partition(" ")[0]) if cell.result.plans else ""
                place = f"{cell.rows}x{cell.n}", cell.column
                panels.setdefault(f"{dtype}, {cell.order}", {})[place] = cell.result.lead, algorithm
        rows = list(dict.fromkeys(f"{cell.rows}x{cell.n}" for cell in cells if cell.dtype == dtype))
        if panels:
            yield Chart(
                f"Speed-ups over the grid in {dtype}", charts.heat_map(rows, _COLUMNS, dict(sorted(panels.items())))
            )
