"""`zeropoint compare`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from zeropoint.quant import Spec
from zeropoint.tools.comparison import Comparison, Layer, compare_layers
from zeropoint.tools.report import FIGURES, figures, page
from zeropoint.tools.samples import make_sample, read_bytes
from zeropoint.tools.witnesses import other_side

from . import options
from .output import FINDINGS, protect, say, shortened, table, to_json, warn, writing


def compare(
    model: options.ModelPath,
    inputs: Annotated[
        list[Path],
        typer.Argument(
            metavar="INPUT...", help="A picture or .npy file for each input, or one .npz file."
        ),
    ],
    against: Annotated[
        str,
        typer.Option(
            metavar="OTHER",
            help="litert (its reference kernels), litert-builtin, onnxruntime, a .npz file of "
            "tensors by name or index, or zeropoint with arithmetic=NAME, target=NAME or "
            "device=NAME.",
        ),
    ],
    tolerance: Annotated[
        int, typer.Option(min=0, metavar="STEPS", help="How far a layer itself may be off.")
    ] = 0,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write a page with plots.")
    ] = None,
    normalize: options.Preset = None,
    mean: options.Mean = None,
    std: options.Std = None,
    device: options.Device = "cpu",
    target: options.Target = None,
    threads: options.Threads = None,
    arithmetic: options.Arithmetic = "default",
    signature: options.Signature = None,
    json: options.Json = False,
) -> None:
    """Find the first layer where another implementation differs; the exit status is then 1.

    Each layer is compared twice: accumulated, with both sides running from the input, and
    isolated, fed the other side's tensors.
    """
    protect(html, [model, *inputs, Path(against)])
    normalization = options.parse_normalization(normalize, mean, std)
    loaded = options.open_model(model, device, target, threads, arithmetic, signature)
    sample = make_sample(loaded, [read_bytes(path) for path in inputs], normalization)
    other, theirs = other_side(loaded, sample.arrays, against)
    comparison = compare_layers(loaded, sample.arrays, theirs, tolerance)
    sides = f"zeropoint ({arithmetic} arithmetic, {target or device}) against {other}"
    how = f" ({sample.preprocessing})" if sample.preprocessing else ""
    heading = f"{sides}, on {', '.join(path.name for path in inputs)}{how}"
    if unmatched := comparison.unmatched:
        warn(f"the model has no name for {len(unmatched)} tensor(s), such as {unmatched[0]!r}")
    if html is not None:
        with writing(html):
            html.write_text(page(comparison, model.name, heading), "utf-8", "backslashreplace")
    if json:
        first = comparison.first
        report = {
            "against": other,
            "preprocessing": sample.preprocessing,
            "first_difference": None if first is None else comparison.layers[first].name,
            "layers": list(map(_record, comparison.layers)),
            "unmatched": unmatched,
        }
        print(to_json(report))
    else:
        say(heading)
        _show(comparison)
    if comparison.first is not None:
        raise typer.Exit(FINDINGS)


def _record(layer: Layer) -> dict[str, Any]:
    return {
        "name": layer.name,
        "operator": layer.operator,
        "shape": layer.spec.shape,
        "dtype": layer.spec.dtype,
        "accumulated": asdict(layer.accumulated),
        "isolated": asdict(layer.isolated),
    }


def _show(comparison: Comparison) -> None:
    headings = [">#", "operator", "tensor", "type"]
    for kind in ("accumulated", "isolated"):
        headings += [f">{kind}\n{FIGURES[0]}", *(f">{figure}" for figure in FIGURES[1:])]
    rows = [
        (
            f"{'*' if layer.differs(comparison.tolerance) else ''}{i}",
            layer.operator,
            shortened(layer.label, 32),
            Spec(layer.spec.shape, layer.spec.dtype),
            *figures(layer.accumulated),
            *figures(layer.isolated),
        )
        for i, layer in enumerate(comparison.layers)
    ]
    say()
    table(headings, rows)
    say()
    say(comparison.verdict)
