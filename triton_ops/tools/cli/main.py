"""The command's entry point."""

import sys
import warnings
from collections.abc import Callable

import typer

from triton_ops.tools.cli.bench import bench
from triton_ops.tools.cli.configs import configs
from triton_ops.tools.cli.env import env
from triton_ops.tools.cli.explain import explain
from triton_ops.tools.cli.profile import profile
from triton_ops.tools.cli.report import compare, report
from triton_ops.tools.cli.run import SETTINGS, run
from triton_ops.tools.cli.tune import tune

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (bench, report, compare, tune, explain, env):
    app.command()(command)
for with_script in (run, profile):
    app.command(context_settings=SETTINGS)(with_script)
app.add_typer(configs, name="configs")


@app.callback()
def _describe() -> None:
    """Triton kernels for choosing things on a GPU."""


def main() -> None:
    """A user's script runs afterwards, out of reach of our settings and of click's handling of its exceptions."""
    afterwards: list[Callable[[], None]] = []
    on_errors, format_warning = sys.stdout.errors, warnings.formatwarning
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]  # not every terminal has a µ
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    try:
        app(prog_name="triton-ops", obj=afterwards)
    except SystemExit:
        if not afterwards:
            raise
    sys.stdout.reconfigure(errors=on_errors)  # type: ignore[union-attr]
    warnings.formatwarning = format_warning
    afterwards[0]()
