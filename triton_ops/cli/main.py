"""The command's entry point."""

import typer

from triton_ops.cli.bench import bench

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(bench)


@app.callback()
def _describe() -> None:
    """Triton kernels for choosing things on a GPU."""


def main() -> None:
    app(prog_name="triton-ops")
