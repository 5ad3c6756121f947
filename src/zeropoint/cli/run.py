"""`zeropoint run`."""

import contextlib
import time
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated

import typer

from zeropoint import cluster
from zeropoint.api.model import Model
from zeropoint.api.versions import Versions
from zeropoint.errors import Error, InvalidValueError
from zeropoint.target import system
from zeropoint.tools.labels import Labels
from zeropoint.tools.pictures import is_picture_suffix
from zeropoint.tools.prediction import Prediction, Predictor, in_order
from zeropoint.tools.results import Reader, Record
from zeropoint.tools.samples import find_files, read_bytes
from zeropoint.tools.timing import duration

from . import options
from .destination import Destination
from .output import FINDINGS, bar, progress, say, table, to_json, warn

Samples = Sequence[Sequence[Path]]
Predictions = Generator[Prediction, None, None]


def run(
    model: options.ModelPath,
    inputs: Annotated[
        list[Path],
        typer.Argument(
            metavar="INPUT",
            help="Pictures, .npy or .npz files, or folders of them. A model with several inputs "
            "takes one file for each, or .npz files that hold them all.",
        ),
    ],
    labels: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Class names, one a line or as JSON. By default, those in the model's metadata.",
        ),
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
    size: options.Size = None,
    draft: options.Draft = False,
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

    For example: `zeropoint run model.tflite photo.jpg --labels labels.txt`

    Among several inputs, one that fails is reported and the rest still run; the exit status is
    then 1.
    """
    normalization = options.parse_normalization(normalize, mean, std)
    names = None if labels is None else Labels.read(labels)
    loaded = options.open_model(model, device, target, threads, arithmetic, signature)
    samples = _find_samples(inputs, len(loaded.inputs), draw)
    has_folder = any(path.is_dir() for path in inputs)
    alone, as_lines = len(samples) == 1 and not has_folder, json or has_folder
    are_pictures = all(is_picture_suffix(paths[0].suffix) for paths in samples)
    if names is None and are_pictures and model.is_file():
        names = Labels.of_model(model)
    destination = Destination(output, draw, samples, keep=[model, labels])
    prints = json or alone or not destination.takes_records
    predictor = Predictor(
        Reader(names, top, threshold),
        normalization,
        options.parse_size(size),
        draft,
        keep_outputs=destination.takes_arrays,
        drawings=destination.drawings,
        rehearse=alone and device != "reference",
    )
    if scheduler is None:
        predictions = _predict_here(loaded, predictor, samples)
    else:
        predictions = _predict_on_cluster(loaded, predictor, samples, scheduler)

    failures, start = 0, time.perf_counter()
    with destination, contextlib.closing(predictions), progress(len(samples)) as advance:
        for done, (paths, prediction) in enumerate(zip(samples, predictions, strict=True)):
            record = {"input": " ".join(map(str, paths))} | prediction.record
            if prediction.misfit and are_pictures:
                raise InvalidValueError(record["error"])
            if "error" in record:
                if alone:
                    raise InvalidValueError(f"{record['input']}: {record['error']}")
                warn(f"error: {record['input']}: {record['error']}")
                failures += 1
            elif done == failures:
                _mention_unused(predictor, record)
            destination.add(paths, record, prediction)
            if prints and as_lines:
                print(to_json(record, indent=None))
            elif prints and "error" not in record:
                _show(record)
            advance()
    if has_folder or failures:
        spent = duration(time.perf_counter() - start)
        warn(f"{failures} of {len(samples)} inputs failed" if failures else f"done in {spent}")
    if failures:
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


def _read(paths: Sequence[Path]) -> list[bytes] | Error:
    try:
        return [read_bytes(path) for path in paths]
    except Error as error:
        return error


def _predict_here(model: Model, predictor: Predictor, samples: Samples) -> Predictions:
    """Each thread takes whole inputs, since decoding a picture costs more than most models do."""
    recipe = model.versions.recipe
    threads = recipe.options.threads or system.usable_cores()
    workers = min(threads, len(samples))
    if workers > 1:
        model = Model(Versions(recipe.changed(threads=threads // workers)))
    model.versions.warm_up()
    with ThreadPoolExecutor(workers) as pool:
        yield from in_order(
            lambda paths: pool.submit(lambda: predictor(model, _read(paths))),
            samples,
            lambda: 4 * workers,
        )


def _predict_on_cluster(
    model: Model, predictor: Predictor, samples: Samples, scheduler: str
) -> Predictions:
    """The files are read here and sent, so the workers need no shared disk."""
    model.versions.check()
    with cluster.connect(scheduler) as client:
        if not client.nthreads():
            warn(f"waiting for a worker to join {scheduler}")
        yield from cluster.map_model(client, model, map(_read, samples), predictor)


def _mention_unused(predictor: Predictor, record: Record) -> None:
    labels = predictor.reader.labels
    if labels and not labels.embedded and not record.keys() & {"classes", "detections", "regions"}:
        warn("--labels is not used: the outputs are not one input's classes, boxes or regions")
    if (predictor.normalization or predictor.size) and not record["preprocessing"]:
        warn(f"{record['input']} goes in as it is: only pictures are resized and normalized")


def _show(record: Record) -> None:
    how = f" ({record['preprocessing']})" if record["preprocessing"] else ""
    say(f"{record['input']}{how}: {duration(record['seconds'])}")
    if "classes" in record:
        rows = [(c["label"] or "", c["class"], f"{c['score'] or 0:.3f}") for c in record["classes"]]
        first = 0 if any(label for label, _, _ in rows) else 1
        table(["label", ">class", ">score"][first:], [row[first:] for row in rows])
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
