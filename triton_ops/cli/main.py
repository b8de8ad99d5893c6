"""The command's entry point."""

import sys
import warnings

import typer

from triton_ops.cli.bench import bench
from triton_ops.cli.configs import configs
from triton_ops.cli.env import env
from triton_ops.cli.explain import explain
from triton_ops.cli.tune import tune

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (bench, tune, explain, env):
    app.command()(command)
app.add_typer(configs, name="configs")


@app.callback()
def _describe() -> None:
    """Triton kernels for choosing things on a GPU."""


def main() -> None:
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]  # not every terminal has a µ
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    app(prog_name="triton-ops")
