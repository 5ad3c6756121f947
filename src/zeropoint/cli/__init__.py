"""The `zeropoint` command."""

import io
import sys
from typing import Annotated

import typer

from zeropoint.errors import Error
from zeropoint.tools.machine import own_version

from .bench import bench
from .compare import compare
from .devices import devices
from .export import export
from .inspect import inspect
from .output import TROUBLE, warn
from .run import run

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (run, inspect, bench, compare, export, devices):
    app.command(no_args_is_help=command is not devices)(command)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"zeropoint {own_version()}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Run 8-bit quantized .tflite and .onnx models, fast and with the same bytes everywhere."""


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Names come from files, and not every terminal's encoding holds them all.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(arguments, prog_name="zeropoint")
    except Error as error:
        warn(f"error: {error}")
        sys.exit(TROUBLE)
