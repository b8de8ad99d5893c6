"""`triton-ops run`."""

import contextlib
import functools
import importlib.util
import multiprocessing
import os
import runpy
import sys
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from triton_ops import enable, record_shapes
from triton_ops.integrations.override import listen_on_cpu

# Whatever follows the script is the script's, `--help` included.
SETTINGS = {"allow_interspersed_args": False}

Script = Annotated[str, typer.Argument(metavar="SCRIPT", help="A Python file.")]
Arguments = Annotated[list[str] | None, typer.Argument(metavar="[ARGS]...", help="The script's own.")]


def check_script(script: str, record: Path | None) -> None:
    if record and record.suffix.lower() == ".py":
        raise typer.BadParameter(f"{record} is a Python file; name a list such as shapes.txt", param_hint="--record")
    if not Path(script).is_file():
        raise typer.BadParameter(f"{script} is not a file", param_hint="SCRIPT")


@contextlib.contextmanager
def refusing_a_bad_list() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise typer.BadParameter(str(error), param_hint="--record") from None


def run_as_main(script: str, arguments: list[str]) -> None:
    sys.argv = [script, *arguments]
    sys.path.insert(0, str(Path(script).resolve().parent))
    runpy.run_path(str(Path(script).absolute()), run_name="__main__")


_for_good = contextlib.ExitStack()


def run(
    context: typer.Context,
    script: Script,
    arguments: Arguments = None,
    record: Annotated[
        Path | None, typer.Option(dir_okay=False, metavar="FILE", help="List the calls there, for `tune --from`.")
    ] = None,
    patch: Annotated[
        bool, typer.Option("--patch", help="Also patch each model of transformers that it loads.")
    ] = False,
) -> None:
    """Run an unchanged script with torch's topk, kthvalue, median and nanmedian sent through our kernels."""
    check_script(script, record)
    if patch and not importlib.util.find_spec("transformers"):
        raise typer.BadParameter("the transformers library is not installed", param_hint="--patch")
    with refusing_a_bad_list():
        _SetUp(record and record.expanduser().absolute(), patch)
    afterwards: list[Callable[[], None]] = context.obj
    afterwards.append(functools.partial(run_as_main, script, arguments or []))


def _report(model: object, patched: object) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(f"triton-ops patched {type(model).__name__}:\n{textwrap.indent(str(patched), '  ')}", file=sys.stderr)


class _SetUp:
    """Enables, patches and records in this process, and in those that `multiprocessing` spawns from it."""

    def __init__(self, record: Path | None, patches: bool) -> None:
        self._arguments = record, patches
        if patches:
            from triton_ops.integrations.transformers.loading import patch_loaded_models

            patch_loaded_models(_report)
        if record:
            _for_good.enter_context(record_shapes(record))
            listen_on_cpu()
        enable()
        multiprocessing.current_process()._config["triton_ops"] = self  # type: ignore[attr-defined]

    def __reduce__(self) -> tuple[Any, ...]:
        """A spawned process unpickles its parent's `_config`."""
        return _SetUp, self._arguments
