"""`triton-ops report`."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from triton_ops.tools.bench.report.beside import shared_workloads
from triton_ops.tools.bench.results_file import load_run, load_training
from triton_ops.tools.cli.terminal import new_console, refusing_bad_input, say


def report(
    results: Annotated[Path, typer.Argument(metavar="RESULTS.json", help="Results of `triton-ops bench`.")],
    output: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A .html or a .md file. [default: RESULTS.html]")
    ] = None,
    training: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Results of `python bench/training`, to open the report with.")
    ] = None,
    beside: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Results from another GPU, to show beside the same workloads.")
    ] = None,
) -> None:
    """Write a benchmark run as one HTML page, or as Markdown with SVG charts. Needs no GPU."""
    logging.getLogger("matplotlib").setLevel(logging.ERROR)  # its notes on fonts and caches, which begin on import
    from triton_ops.tools.bench.report import content, pages

    with refusing_bad_input():
        run, output = load_run(results), output or results.with_suffix(".html")
        write = {".html": pages.write_html, ".md": pages.write_markdown}.get(output.suffix.lower())
        if write is None:
            raise ValueError(f"--output must end in .html or .md, which {output} does not")
        loops, other = load_training(training) if training else None, load_run(beside) if beside else None
        if other and not shared_workloads(run, other):
            raise ValueError(f"--beside {beside} has none of the workloads that {results} timed")
        if output.exists() and any(map(output.samefile, filter(None, (results, training, beside)))):
            raise ValueError(f"--output {output} is the results file")
        try:
            write(pages.TITLE.format(run.gpu or "no GPU"), content.sections_of(run, loops, other), output)
        except OSError as error:
            raise ValueError(f"cannot write {error.filename}: {error.strerror}") from None
    say(new_console(), f"The report is in {output}")
