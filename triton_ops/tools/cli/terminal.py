"""Output and errors in which a user's text stays text."""

import contextlib
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import TextIO

import typer
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from triton_ops.tools.bench.results import printable
from triton_ops.tuning.store import StoreError


def new_console(stderr: bool = False, file: TextIO | None = None) -> Console:
    """Makes a console with no markup, which is wide where the output goes to a file."""
    width = None if (file or (sys.stderr if stderr else sys.stdout)).isatty() else 200
    return Console(file=file, stderr=stderr, markup=False, emoji=False, highlight=False, width=width)


def say(console: Console, line: str) -> None:
    """Unwrapped, so that paths and calls can be copied."""
    console.print(printable(line), soft_wrap=True)


def new_table(texts: Sequence[str], figures: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> Table:
    """Columns of text, then columns of figures."""
    columns = [Column(heading, overflow="fold") for heading in texts]
    columns += [Column(heading, justify="right", overflow="fold") for heading in figures]
    table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else Text(printable(cell)) for cell in row))
    return table


@contextlib.contextmanager
def refusing_bad_input() -> Iterator[None]:
    """Unlike typer's own errors, these do not repeat the usage, which would bury the cause."""
    try:
        yield
    except (ValueError, StoreError) as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(2) from None
