"""The files to start from, and how a seed turns one into a case."""

import functools
import random
import struct
import warnings

import numpy as np
import onnx
from google.protobuf.message import Message
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests

from tests.loaders.test_tflite_operators import TYPES
from tests.support import DATA
from tests.tflite_cases import make
from zeropoint.loaders.onnx.operators import LOWERINGS

#: Larger files take longer without holding other operators.
MAX_FILE_BYTES = 700_000

INTEGERS = (0, 1, 2, 3, 4, 5, 7, 9, 16, 17, 63, 127, 128, 255, 256, 1000, 2**16, 2**24, 2**31 - 1)
NEGATIVES = (-1, -2, -3, -128, -129, -(2**31))
FLOATS = (0.0, -0.0, -1.0, 0.3, 1.0, 2.5, 1e-45, 1e-30, 1e-9, 1e9, 3e38, np.inf, -np.inf, np.nan)


@functools.cache
def model_files():
    paths = sorted(path for path in (DATA / "models").iterdir() if path.suffix != ".json")
    return {p.name: p.read_bytes() for p in paths if p.stat().st_size <= MAX_FILE_BYTES}


@functools.cache
def operator_files():
    """One-operator models: ours for TFLite, and the ONNX package's with one input left."""
    with warnings.catch_warnings(action="ignore"):
        cases = load_model_tests(kind="node")
    files, rng = {}, np.random.default_rng(0)
    for name, (letters, _) in TYPES.items():
        for letter in letters * 2:
            files[f"{name} {len(files)}.tflite"] = make(name, letter, rng).finish()
    for case in cases:
        graph, (inputs, _) = case.model.graph, case.data_sets[0]
        plain = all(isinstance(value, np.ndarray | np.generic) for value in inputs)
        if plain and len(graph.node) == 1 and graph.node[0].op_type in LOWERINGS:
            for info, value in zip(graph.input[1:], inputs[1:], strict=True):
                graph.initializer.append(numpy_helper.from_array(value, info.name))
            files[f"{case.name}.onnx"] = case.model.SerializeToString()
    return files


def make_case(seed, operators=False):
    """The name of the original and the mutated bytes."""
    rng = random.Random(seed)
    files = operator_files() if operators else model_files()
    # Small files come up more often, since they are quicker.
    weights = None if operators else [(len(data) + 30_000) ** -1.6 for data in files.values()]
    (name,) = rng.choices(list(files), weights)
    count = rng.choice((1, 1, 1, 2, 3, 8))
    if name.endswith(".onnx") and rng.random() < 0.85:
        return name, _mutate_fields(rng, files[name], count)
    return name, _mutate_bytes(rng, files[name], count)


def _integer(rng, old):
    return rng.choice([rng.choice(INTEGERS + NEGATIVES), old + rng.choice((-2, -1, 1, 2)), 2 * old])


@functools.cache
def _structure(data):
    """The offsets of the words beside a small one: sizes, indices and options, but few weights."""
    words = np.frombuffer(data, "<i4", len(data) // 4)
    small = (words >= -1) & (words < 2**12) & (words != np.roll(words, 4))
    return (np.flatnonzero(small | np.roll(small, 1)) * 4).tolist() or [0]


def _mutate_bytes(rng, original, count):
    data = bytearray(original)
    for _ in range(count):
        at, kind = rng.choice(_structure(original)), rng.random()
        if kind < 0.55:
            value = _integer(rng, *struct.unpack_from("<i", data, at))
            struct.pack_into("<I", data, at, value % 2**32)
        elif kind < 0.75:
            data[at + rng.randrange(4)] = rng.choice((0, 1, 2, 3, 7, 9, rng.randrange(256)))
        elif kind < 0.85:
            struct.pack_into("<f", data, at, rng.choice(FLOATS))
        else:
            data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
    return bytes(data[: rng.randrange(len(data))] if rng.random() < 0.03 else data)


def _fields(message):
    """Every field that is set, at any depth."""
    for field, value in message.ListFields():
        yield message, field.name
        if field.message_type is not None:
            for child in [value] if isinstance(value, Message) else value:
                yield from _fields(child)


def _mutate_fields(rng, data, count):
    """Damage that protobuf accepts, so that it reaches the loader."""
    model = onnx.load_from_string(data)
    tensors = [name for node in model.graph.node for name in (*node.input, *node.output)]

    def changed(name, old):
        if isinstance(old, int):
            return _integer(rng, old) if rng.random() < 0.95 else rng.choice((2**63 - 1, -(2**63)))
        if isinstance(old, float):
            return rng.choice(FLOATS)
        if isinstance(old, bytes):
            number = rng.choice(
                [struct.pack("<q", _integer(rng, 1)), struct.pack("<f", rng.choice(FLOATS))]
            )
            at = rng.randrange(len(old) + 1) // len(number) * len(number)
            return (old[:at] + number + old[at + len(number) :])[: len(old)]
        return rng.choice(list(LOWERINGS) if name == "op_type" else [*tensors, ""])

    fields = list(_fields(model))
    # A changed name is nearly always refused at once.
    weights = [0.1 if name in ("name", "input", "output") else 1 for _, name in fields]
    for message, name in rng.choices(fields, weights, k=count):
        value = getattr(message, name)
        try:
            if isinstance(value, int | float | str | bytes):
                setattr(message, name, changed(name, value))
            elif isinstance(value, Message) or not value:
                message.ClearField(name)
            elif isinstance(value[0], Message) or rng.random() < 0.2:
                item = value.pop(rng.randrange(len(value)))
                value.extend([item] * rng.randrange(3))
            else:
                at = rng.randrange(len(value))
                value[at] = changed(name, value[at])
        except ValueError:
            continue  # The field cannot hold that number.
    return model.SerializeToString()
