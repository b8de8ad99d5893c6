"""`triton-ops configs`."""

from pathlib import Path
from typing import Annotated

import typer

from triton_ops.core.gpu import is_part_of
from triton_ops.tools.cli.terminal import new_console, new_table, refusing_bad_input, say
from triton_ops.tools.cli.tune_output import FIGURES, config_of, figures_of
from triton_ops.tuning.calls import space_of, spaces
from triton_ops.tuning.folders import folders, is_shipped, op_of, stored_files, why_no_folder, why_stray
from triton_ops.tuning.index import why_outdated
from triton_ops.tuning.space import config_text
from triton_ops.tuning.store import Entry, StoreError, read

configs = typer.Typer(no_args_is_help=True, help="Look at the stored configs.", rich_markup_mode=None)


@configs.command("list")
def list_configs(
    op: Annotated[str | None, typer.Option(metavar="NAME", help="Only this op.")] = None,
    gpu: Annotated[str | None, typer.Option(metavar="NAME", help="Only GPUs with this in their name.")] = None,
) -> None:
    """Show every stored entry, file by file in the order of lookup, and every fault."""
    console, op = new_console(), op and op.strip().lower()
    if op:
        with refusing_bad_input():
            space_of(op)
    for fault in filter(None, map(why_no_folder, folders().values())):
        say(console, fault)
    paths = [path for path in stored_files() if op in (None, op_of(path))]
    paths = [path for path in paths if not gpu or is_part_of(gpu, path.parent.name)]
    for path in paths:
        entries, faults = survey(path)
        say(console, f"{path}: {len(entries)} usable")
        for fault in faults:
            say(console, f"  {fault}")
        rows = [[each.call, config_of(each), each.triton, *figures_of(each)] for each in entries]
        console.print(new_table(["call", "config", "Triton"], FIGURES, rows) if rows else "")
    if not paths:
        say(console, f"No such configs are stored in {', '.join(map(str, folders().values()))}")


def survey(path: Path) -> tuple[list[Entry], list[str]]:
    """The entries that a lookup would use, and a line for each that it would not."""
    if fault := why_stray(path) if op_of(path) in spaces() else "no op has this name":
        return [], [f"ignored: {fault}"]
    try:
        contents = read(path)
    except StoreError as error:
        return [], [f"unreadable: {error}"]
    entries, faults = [], [f"damaged: {fault}" for fault in contents.faults]
    for entry in contents.entries.values():
        if reason := why_outdated(entry.revision, entry.triton, space_of(path.stem), is_shipped(path)):
            faults.append(f"outdated: {entry.call}, {config_text(entry.config)}: {reason}")
        else:
            entries.append(entry)
    return entries, faults
