"""A user's script, for `run` and `profile`."""

import contextlib
import runpy
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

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
