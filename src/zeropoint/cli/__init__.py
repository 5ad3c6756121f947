"""The `zeropoint` command."""

import importlib
import io
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated

import typer

from zeropoint import __version__
from zeropoint.errors import Error

from .output import TROUBLE, warn

#: Each is a function in the module of its own name.
COMMANDS = ("run", "inspect", "bench", "compare", "export", "devices")


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Names come from files, and not every terminal's encoding holds them all.
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    # Pillow warns of flaws that it reads past, such as damaged EXIF data, without naming the file.
    warnings.filterwarnings("ignore", module="PIL")
    # A command does not wait for the others to be imported.
    commands = [name for name in COMMANDS if [name] == arguments[:1]] or COMMANDS
    try:
        _application(commands)(arguments, prog_name="zeropoint")
    except (Error, OSError) as error:
        warn(f"error: {error}")
        sys.exit(TROUBLE)


def _application(commands: Sequence[str]) -> typer.Typer:
    application = typer.Typer(
        callback=_options,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode="markdown",
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name in commands:
        command = getattr(importlib.import_module(f"{__name__}.{name}"), name)
        application.command(no_args_is_help=name != "devices")(command)
    return application


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"zeropoint {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Run 8-bit quantized .tflite and .onnx models, fast and with the same bytes everywhere."""
