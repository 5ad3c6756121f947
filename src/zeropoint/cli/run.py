"""`zeropoint run`."""

import contextlib
import functools
import sys
from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from zeropoint import cluster
from zeropoint.api.model import Model
from zeropoint.errors import Error, InvalidValueError
from zeropoint.target import system
from zeropoint.tools.labels import Labels
from zeropoint.tools.prediction import Prediction, Predictor, in_order
from zeropoint.tools.results import Reader, Record
from zeropoint.tools.samples import find_files, read_bytes
from zeropoint.tools.timing import duration

from . import options
from .destination import Destination
from .output import FINDINGS, bar, say, table, to_json, warn

Files = Sequence[bytes] | Error


def run(
    model: options.ModelPath,
    inputs: Annotated[
        list[Path],
        typer.Argument(
            metavar="INPUT...",
            help="Pictures, .npy or .npz files, or folders of them. A model with several inputs "
            "takes one file for each, or .npz files that hold them all.",
        ),
    ],
    labels: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Class names, one a line or as JSON.")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="FILE",
            help="Write .jsonl (results), .npz or .npy (the outputs themselves), or .png or .jpg "
            "(the result drawn over the picture).",
        ),
    ] = None,
    draw: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Draw every result, into this folder.")
    ] = None,
    top: Annotated[int, typer.Option(min=1, help="How many classes to show.")] = 5,
    threshold: Annotated[float, typer.Option(help="The lowest score of a detection.")] = 0.5,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run on the workers of a Dask cluster.")
    ] = None,
    normalize: options.Preset = None,
    mean: options.Mean = None,
    std: options.Std = None,
    device: options.Device = "cpu",
    target: options.Target = None,
    threads: options.Threads = None,
    arithmetic: options.Arithmetic = "default",
    signature: options.Signature = None,
    json: Annotated[
        bool, typer.Option("--json", help="Print a line of JSON for each input, as folders do.")
    ] = False,
) -> None:
    """Run a model, and show the top classes, the detections or a summary of each output.

    Among several inputs, one that fails is reported and the rest still run; the exit status is
    then 1.
    """
    normalization = options.parse_normalization(normalize, mean, std)
    reader = Reader(None if labels is None else Labels.read(labels), top, threshold)
    loaded = options.open_model(model, device, target, threads, arithmetic, signature)
    samples = _find_samples(inputs, len(loaded.inputs), draw)
    as_lines = json or any(path.is_dir() for path in inputs)
    alone = len(samples) == 1 and not any(path.is_dir() for path in inputs)
    destination = Destination(output, draw, samples, keep=[model, labels])
    predictor = Predictor(normalization, reader, destination.takes_arrays, destination.draws)
    predictions = _predict(loaded, predictor, map(_read, samples), scheduler)

    failures = 0
    # Results that scroll by show progress well enough.
    prints = json or not (as_lines and destination.takes_records)
    hidden = alone or not sys.stderr.isatty() or (prints and sys.stdout.isatty())
    with destination, contextlib.closing(predictions), _progress_bar(hidden) as progress:
        for paths, prediction in zip(progress.track(samples), predictions, strict=True):
            record = {"input": " ".join(map(str, paths))} | prediction.record
            if "error" in record:
                if alone:
                    raise InvalidValueError(f"{record['input']}: {record['error']}")
                warn(f"error: {record['input']}: {record['error']}")
                failures += 1
            destination.add(paths, record, prediction)
            if prints and as_lines:
                print(to_json(record, indent=None), flush=True)
            elif prints and "error" not in record:
                _show(record)
    if failures:
        warn(f"{failures} of {len(samples)} inputs failed")
        raise typer.Exit(FINDINGS)


def _find_samples(inputs: list[Path], arity: int, drawings: Path | None) -> list[list[Path]]:
    """The files of each run."""
    if len(inputs) == arity > 1 and not any(p.is_dir() or p.suffix == ".npz" for p in inputs):
        return [inputs]
    files, skipped = find_files(inputs, leave_out=drawings)
    if skipped:
        warn(f"skipped {len(skipped)} file(s) of other kinds, such as {skipped[0]}")
    if not files:
        raise InvalidValueError(f"no pictures, .npy or .npz files in {inputs[0]}")
    return [[file] for file in files]


def _read(paths: list[Path]) -> Files:
    try:
        return [read_bytes(path) for path in paths]
    except Error as error:
        return error


def _predict(
    model: Model, predictor: Predictor, samples: Iterable[Files], scheduler: str | None
) -> Generator[Prediction, None, None]:
    if scheduler is not None:
        model.versions.check()
        with cluster.connect(scheduler) as client:
            yield from cluster.map_model(client, model, samples, predictor)
        return
    model.versions.warm_up()
    # Decoding a picture takes longer than most models do, and Pillow releases the GIL for it.
    workers = model.versions.recipe.options.threads or system.usable_cores()
    with ThreadPoolExecutor(workers) as pool:
        yield from in_order(functools.partial(pool.submit, predictor, model), samples, 2 * workers)


def _progress_bar(hidden: bool) -> Progress:
    return Progress(
        *Progress.get_default_columns()[1:],
        MofNCompleteColumn(),
        console=Console(stderr=True),
        redirect_stdout=False,
        disable=hidden,
    )


def _show(record: Record) -> None:
    how = f" ({record['preprocessing']})" if record["preprocessing"] else ""
    say(f"{record['input']}{how}: {duration(record['seconds'])}")
    if "classes" in record:
        rows = [(_name(c), c["class"], f"{c['score'] or 0:.3f}") for c in record["classes"]]
        table(["label", ">class", ">score"], rows)
    elif "regions" in record:
        rows = [(_name(r), f"{r['share']:.1%}", bar(r["share"])) for r in record["regions"]]
        table(["label", ">area", ""], rows)
    elif record.get("detections"):
        boxes = [
            (_name(found), *(f"{n or 0:.2f}" for n in (found["score"], *found["box"].values())))
            for found in record["detections"]
        ]
        table(["label", ">score", ">top", ">left", ">bottom", ">right"], boxes)
    elif "detections" in record:
        say("Nothing detected.")
    else:
        table(["output", "type", "real values"], map(_summary, record["outputs"]))


def _name(found: Record) -> str:
    return str(found["label"] or f"class {found['class']}")


def _summary(output: Record) -> tuple[str, str, str]:
    def show(value: float | None) -> str:
        return "not finite" if value is None else f"{value:.6g}"

    if "values" in output:
        values = ", ".join(map(show, output["values"]))
    else:
        values = f"{show(output['min'])} to {show(output['max'])}, mean {show(output['mean'])}"
    return output["name"], f"{output['dtype']}[{','.join(map(str, output['shape']))}]", values
