"""The arguments that several commands take."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from zeropoint.api.devices import Options
from zeropoint.api.model import Model
from zeropoint.api.versions import Recipe, Versions
from zeropoint.errors import InvalidValueError
from zeropoint.loaders import ARITHMETICS, ModelFile
from zeropoint.quant import Shape
from zeropoint.tools.pictures import PRESETS, Normalization

from .output import warn


def _model_option(text: str, **settings: Any) -> Any:
    return typer.Option(help=text, rich_help_panel="How the model runs", **settings)


def _picture_option(text: str, metavar: str | None = None, *names: str) -> Any:
    return typer.Option(
        *names, help=text, metavar=metavar, rich_help_panel="How pictures become inputs"
    )


ModelPath = Annotated[Path, typer.Argument(metavar="MODEL", help="A .tflite or .onnx file.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Device = Annotated[str, _model_option("cpu, opencl, cuda (both also with :N) or reference.")]
Target = Annotated[str | None, _model_option("The instruction set; see `zeropoint devices`.")]
Threads = Annotated[int | None, _model_option("By default, the cores this process may use.")]
Arithmetic = Annotated[str, _model_option(f"Whose rounding to use: {', '.join(ARITHMETICS)}.")]
Signature = Annotated[str | None, _model_option("One of a .tflite file's named entry points.")]
Shapes = Annotated[
    list[str] | None,
    _model_option("An input's shape, such as 1,224,224,3. Repeat it for each.", metavar="SIZES"),
]
Preset = Annotated[
    str | None,
    _picture_option(
        "raw (0 to 255), unit (0 to 1), symmetric (-1 to 1) or imagenet. Without it, a uint8 "
        "input takes pixels as they are, and an int8 input pixels less 128.",
        "PRESET",
    ),
]
Mean = Annotated[
    str | None, _picture_option("Subtracted from pixels of 0 to 255: one number, or R,G,B.", "N")
]
Std = Annotated[str | None, _picture_option("Then divides them: one number, or R,G,B.", "N")]
Size = Annotated[
    str | None,
    _picture_option("Resize to this, such as 640x480, where the model takes other sizes.", "WxH"),
]
Draft = Annotated[
    bool,
    _picture_option(
        "Decode large JPEG files at a fraction of their size. That is several times faster, "
        "and changes the pixels a little.",
        None,
        "--draft",
    ),
]


def open_model(
    path: Path,
    device: str,
    target: str | None,
    threads: int | None,
    arithmetic: str,
    signature: str | None,
) -> Model:
    """Unlike `load`, this compiles nothing: the command knows better for which shapes."""
    options = Options(device, target, threads)
    return Model(Versions(Recipe(ModelFile.open(path), options, arithmetic, signature)))


def parse_shapes(texts: Sequence[str] | None) -> list[Shape]:
    for text in texts or ():
        if not re.fullmatch(r"[(\[]?\d+( *[,x] *\d+)*[)\]]?", text):
            raise InvalidValueError(f"--shape takes sizes such as 1,224,224,3, got {text!r}")
    return [tuple(map(int, re.findall(r"\d+", text))) for text in texts or ()]


def input_shapes(model: Model, texts: Sequence[str] | None) -> tuple[Shape, ...]:
    """The shapes given with --shape, or else the file's, with a word on sizes that it left open."""
    shapes = model.versions.complete(parse_shapes(texts))
    for info, shape in zip(model.inputs, shapes, strict=True):
        if not texts and None in info.shape[1:]:
            warn(f"input {info.name!r} is {info}; assuming {list(shape)}, which --shape changes")
    return shapes


def parse_size(text: str | None) -> tuple[int, int] | None:
    """The height and the width."""
    if text is None:
        return None
    if not (match := re.fullmatch(r"([1-9]\d{0,3})(?:[x×,]([1-9]\d{0,3}))?", text.lower())):
        raise InvalidValueError(f"--size takes a width and a height, as in 640x480, got {text!r}")
    return int(match[2] or match[1]), int(match[1])


def parse_normalization(
    preset: str | None, mean: str | None, std: str | None
) -> Normalization | None:
    if mean is None and std is None:
        if preset is not None and preset not in PRESETS:
            raise InvalidValueError(f"--normalize takes {', '.join(PRESETS)}, got {preset!r}")
        return None if preset is None else PRESETS[preset]
    if preset is not None:
        raise InvalidValueError("give either --normalize, or --mean and --std")
    return Normalization(_numbers("--mean", mean or "0"), _numbers("--std", std or "1"))


def _numbers(option: str, text: str) -> tuple[float, ...]:
    try:
        return tuple(map(float, text.split(",")))
    except ValueError:
        raise InvalidValueError(f"{option} takes one number or R,G,B, got {text!r}") from None
