"""The `mlfast` command."""

import typer

from mlfast.cli.bench import bench
from mlfast.cli.demo import demo
from mlfast.cli.info import info

app = typer.Typer(
    help="Drop-in PyTorch ops with their own kernels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(bench)
app.command()(demo)
app.command()(info)
