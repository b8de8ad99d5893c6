"""`triton-ops run`."""

import contextlib
import functools
import multiprocessing
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from triton_ops import enable, record_shapes
from triton_ops.cli.script import Arguments, Script, check_script, refusing_a_bad_list, run_as_main
from triton_ops.integrations.override import listen_on_cpu

_for_good = contextlib.ExitStack()


def run(
    context: typer.Context,
    script: Script,
    arguments: Arguments = None,
    record: Annotated[
        Path | None, typer.Option(dir_okay=False, metavar="FILE", help="List the calls there, for `tune --from`.")
    ] = None,
) -> None:
    """Run an unchanged script with torch's topk, kthvalue and median sent through our kernels."""
    check_script(script, record)
    with refusing_a_bad_list():
        _SetUp(record and record.expanduser().absolute())
    afterwards: list[Callable[[], None]] = context.obj
    afterwards.append(functools.partial(run_as_main, script, arguments or []))


class _SetUp:
    """Enables and records in this process, and in those that `multiprocessing` spawns from it."""

    def __init__(self, record: Path | None) -> None:
        self._record = record
        if record:
            _for_good.enter_context(record_shapes(record))
            listen_on_cpu()
        enable()
        multiprocessing.current_process()._config["triton_ops"] = self  # type: ignore[attr-defined]

    def __reduce__(self) -> tuple[Any, ...]:
        """A spawned process unpickles its parent's `_config`."""
        return _SetUp, (self._record,)
