"""The public models of the test data, and inputs that suit them."""

import json
import os

import numpy as np
from PIL import Image

import zeropoint as zp
from tests.support import DATA, data_file, random_array

#: Set ZEROPOINT_TEST_SWEEP=1 for every combination of model, target and thread count.
SWEEP = bool(os.environ.get("ZEROPOINT_TEST_SWEEP"))

_MANIFEST = DATA / "models" / "manifest.json"
#: Without the test data there is one name, whose tests skip or fail and say why.
MODELS = (
    [entry["file"] for entry in json.loads(_MANIFEST.read_text("utf-8"))]
    if _MANIFEST.exists()
    else ["hello_world_int8.tflite"]
)
TFLITE = [name for name in MODELS if name.endswith(".tflite")]

_IMAGENET = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def load(name, **options):
    return zp.load(data_file("models", name), **options)


def random_inputs(model, rng):
    pairs = zip(model.versions.default_shapes, model.inputs, strict=True)
    return [random_array(rng, zp.Spec(shape, info.dtype)) for shape, info in pairs]


def photo_inputs(model, photo="parrot.jpg"):
    """The photo as the model's input, or None if it takes no colour picture."""
    (shape, *others), dtype = model.versions.default_shapes, model.inputs[0].dtype
    if others or len(shape) != 4 or 3 not in (shape[1], shape[3]):
        return None
    height, width = shape[1:3] if shape[3] == 3 else shape[2:]
    picture = Image.open(data_file("images", photo)).convert("RGB").resize((width, height))
    pixels = np.asarray(picture)[None]
    if dtype.kind != "f":
        return [pixels if dtype == np.uint8 else (pixels ^ 128).view(np.int8)]
    values = pixels / np.float32(255)
    if shape[3] == 3:
        return [values]
    mean, deviation = _IMAGENET
    return [((values - mean) / deviation).transpose(0, 3, 1, 2).copy()]


def samples(model, rng):
    """Lists of inputs: a random one, and then a photo where that suits the model."""
    return [inputs for inputs in (random_inputs(model, rng), photo_inputs(model)) if inputs]
