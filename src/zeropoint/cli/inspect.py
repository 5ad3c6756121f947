"""`zeropoint inspect`."""

from typing import Any

import numpy as np
import typer

from zeropoint.compiler.explanation import Step
from zeropoint.errors import InvalidValueError, UnsupportedError
from zeropoint.loaders.source import TensorInfo

from . import options
from .output import FINDINGS, say, table, to_json


def inspect(
    model: options.ModelPath,
    shape: options.Shapes = None,
    device: options.Device = "cpu",
    target: options.Target = None,
    arithmetic: options.Arithmetic = "default",
    signature: options.Signature = None,
    json: options.Json = False,
) -> None:
    """Show a model's inputs and outputs, and each step's kernel with the reason for it.

    If the model cannot run, this lists every unsupported node and exits with status 1.
    """
    loaded, steps, unsupported = None, (), ()
    try:
        loaded = options.open_model(model, device, target, None, arithmetic, signature)
        steps = loaded.explain(*options.parse_shapes(shape))
    except UnsupportedError as error:
        unsupported = error.reasons
    except InvalidValueError as error:
        if shape or loaded is None or not any(None in info.shape for info in loaded.inputs):
            raise
        declared = ", ".join(map(str, loaded.inputs))
        raise InvalidValueError(f"{error}; give the sizes of {declared} with --shape") from error
    inputs, outputs = (loaded.inputs, loaded.outputs) if loaded else ((), ())
    signatures = loaded.signatures if loaded else ()
    if json:
        report = {
            "inputs": list(map(_tensor_record, inputs)),
            "outputs": list(map(_tensor_record, outputs)),
            "signatures": signatures,
            "steps": list(map(step_record, steps)),
            "unsupported": unsupported,
        }
        print(to_json(report))
    else:
        rows = [("input", info) for info in inputs] + [("output", info) for info in outputs]
        edges = [(role, info.name, info, info.quant or "") for role, info in rows]
        table([""] * 4, edges + [("signature", name) for name in signatures], header=False)
        say()
        for line in str(UnsupportedError(*unsupported) if unsupported else steps).split("\n"):
            say(line)
    if unsupported:
        raise typer.Exit(FINDINGS)


def step_record(step: Step) -> dict[str, Any]:
    return {
        "kernel": step.kernel,
        "nodes": step.nodes,
        "reason": step.reason,
        "output": step.output,
        "shape": step.spec.shape,
        "dtype": step.spec.dtype,
    }


def _tensor_record(info: TensorInfo) -> dict[str, Any]:
    quant = info.quant and {
        field: np.asarray(getattr(info.quant, field)).tolist()
        for field in ("scale", "zero_point", "axis")
    }
    return {"name": info.name, "shape": info.shape, "dtype": info.dtype, "quantization": quant}
