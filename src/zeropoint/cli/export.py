"""`zeropoint export`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from zeropoint.api import export as exporter

from . import options
from .output import say, to_json


def export(
    model: options.ModelPath,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The object file; the header goes beside it.")
    ],
    target: Annotated[
        str | None, typer.Option(help="The instruction set, which need not be this machine's.")
    ] = None,
    triple: Annotated[
        str | None, typer.Option(help="The system, such as arm64-apple-macos; by default Linux.")
    ] = None,
    shape: options.Shapes = None,
    arithmetic: options.Arithmetic = "default",
    signature: options.Signature = None,
    json: options.Json = False,
) -> None:
    """Compile a model into an object file and a C header, with the weights inside."""
    written = exporter.export(
        model,
        output,
        target=target,
        triple=triple,
        shapes=options.parse_shapes(shape),
        arithmetic=arithmetic,
        signature=signature,
    )
    if json:
        print(to_json(asdict(written)))
        return
    say(
        f"{written.object_file}: {written.object_bytes:,} bytes, {written.target}, {written.triple}"
    )
    say(
        f"{written.header_file}: {written.function}, {written.workspace_bytes:,} bytes of workspace"
    )
