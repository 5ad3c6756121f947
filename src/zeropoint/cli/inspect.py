"""`zeropoint inspect`."""

from typing import Any

import numpy as np
import typer

from zeropoint.compiler.explanation import Explanation, Step
from zeropoint.errors import InvalidValueError, UnsupportedError
from zeropoint.loaders.source import TensorInfo
from zeropoint.quant import Spec

from . import options
from .output import FINDINGS, say, table, to_json, warn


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
    loaded, steps = None, Explanation()
    unsupported: tuple[str, ...] = ()
    try:
        loaded = options.open_model(model, device, target, None, arithmetic, signature)
        steps = loaded.explain(*options.input_shapes(loaded, shape))
    except UnsupportedError as error:
        unsupported = error.reasons
    except InvalidValueError as error:
        if shape or loaded is None:
            raise
        # The inputs are still worth showing: they say which sizes --shape must give.
        warn(f"no steps to show: {error}")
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
        if steps:
            say()
            cells = [(i, *step_cells(step_record(s)), s.reason) for i, s in enumerate(steps)]
            table([">#", "kernel", "nodes", "result", "reason"], cells)
        if unsupported:
            say()
            say("Not supported:")
            for reason in unsupported:
                say(f"  {reason}")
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


def step_cells(step: dict[str, Any]) -> tuple[object, ...]:
    return step["kernel"], " + ".join(step["nodes"]), Spec(step["shape"], step["dtype"])


def _tensor_record(info: TensorInfo) -> dict[str, Any]:
    quant = info.quant and {
        field: np.asarray(getattr(info.quant, field)).tolist()
        for field in ("scale", "zero_point", "axis")
    }
    return {"name": info.name, "shape": info.shape, "dtype": info.dtype, "quantization": quant}
