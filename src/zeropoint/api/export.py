"""Write a model as an object file and a C header."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from zeropoint.codegen.llvm.linking import complete_triple
from zeropoint.compiler.cpu import compile_for_cpu
from zeropoint.compiler.standalone import Standalone
from zeropoint.errors import InvalidValueError, UnsupportedError
from zeropoint.loaders import ModelFile, ModelLike
from zeropoint.quant import Shape, Spec
from zeropoint.target import Target, host_cpu, portable_target, resolve_target
from zeropoint.target.host import architecture

from .devices import Options
from .header import header
from .versions import Recipe, Versions


@dataclass(frozen=True)
class Export:
    """What was written."""

    object_file: Path
    header_file: Path
    #: The C function that runs the model.
    function: str
    target: str
    triple: str
    object_bytes: int
    workspace_bytes: int
    state_bytes: int


def export(
    model: ModelLike,
    output: str | os.PathLike[str],
    *,
    target: str | None = None,
    triple: str | None = None,
    shapes: Sequence[Sequence[int]] = (),
    arithmetic: str = "default",
    signature: str | None = None,
) -> Export:
    """Compile a model into the object file `output`, and write a C header beside it.

    `target` may be one that this machine cannot run; the default is the one that `load` takes.
    `triple` names the system, by default Linux. `shapes` fixes the inputs' free dimensions.
    """
    path = Path(output)
    if path.suffix not in (".o", ".obj"):
        raise InvalidValueError(f"the output must end in .o or .obj, got {str(path)!r}")
    chosen, triple = _destination(target, triple)
    versions = Versions(Recipe(ModelFile.open(model), Options("reference"), arithmetic, signature))
    network = versions.network(_input_shapes(versions, shapes))
    graph, inputs, outputs = network.graph, versions.inputs, versions.outputs
    code = Standalone(compile_for_cpu(graph, chosen, 1), _identifier(path.stem), network.states)
    ports = (
        [(info, tensor.shape) for info, tensor in zip(infos, tensors, strict=False)]
        for infos, tensors in ((inputs, graph.inputs), (outputs, graph.outputs))
    )
    declarations, object_code = header(code, triple, *ports), code.object_code(triple)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(object_code)
        path.with_suffix(".h").write_text(declarations, "ascii")
    except OSError as error:
        raise InvalidValueError(
            f"cannot write {error.filename or path}: {error.strerror}"
        ) from None
    return Export(
        path,
        path.with_suffix(".h"),
        f"{code.name}_run",
        chosen.name,
        triple,
        len(object_code),
        code.workspace_bytes,
        code.state_bytes,
    )


def _input_shapes(versions: Versions, shapes: Sequence[Sequence[int]]) -> Sequence[Shape]:
    """An open batch is 1, but no other size is guessed."""
    inputs = versions.inputs
    if versions.fixed_inputs:
        raise UnsupportedError("cannot export a model whose graph depends on an input's values")
    if not shapes and not any(None in info.shape[1:] for info in inputs):
        return versions.default_shapes
    if len(shapes) != len(inputs):
        declared = ", ".join(f"{info.name!r}: {info}" for info in inputs)
        raise InvalidValueError(f"export needs one shape for each input ({declared})")
    return [Spec(shape, bool).shape for shape in shapes]


def _destination(name: str | None, triple: str | None) -> tuple[Target, str]:
    """The target and triple to generate code for, either one following from the other."""
    triple = complete_triple(triple) if triple else None
    arch = architecture(triple) if triple else None
    if name is None and arch not in (None, host_cpu().arch):
        raise InvalidValueError(f"name a target for {triple}: this machine is {host_cpu().arch}")
    target = portable_target(name, arch) if name else resolve_target()
    triple = triple or f"{target.arch}-unknown-linux-gnu"
    if target.tiles and "linux" not in triple:
        raise InvalidValueError(f"target 'amx' needs Linux; use 'avx512-vnni' for {triple}")
    return target, triple


def _identifier(stem: str) -> str:
    """A C identifier close to a file's stem."""
    name = re.sub(r"\W", "_", stem, flags=re.ASCII)
    return name if name[0].isalpha() else f"model_{name}"
