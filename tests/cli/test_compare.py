from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest

import zeropoint as zp
from tests import small_models
from tests.support import data_file, random_array

MARKUP = "</title></svg><script>alert(1)</script><img src=x onerror=\"alert('&')\">"
LAYERS = ["first", MARKUP, "third", "y"]


@pytest.fixture
def dump(zeropoint, rng):
    """The tensors of net.tflite on x.npy."""
    Path("net.tflite").write_bytes(small_models.convolutions(LAYERS[:-1]))
    np.save("x.npy", x := random_array(rng, zp.Spec((1, 8, 8, 8), np.int8)))
    tensors = zp.load("net.tflite", device="reference").trace(x)
    return {name: tensors[name].codes for name in LAYERS}


def off_by_one(array, index):
    array.flat[index] += 1 if array.flat[index] < 0 else -1


@pytest.mark.parametrize("against", ["reference", "target=generic", "arithmetic=default"])
def test_the_same_bytes_everywhere(zeropoint, dump, against):
    done = zeropoint(f"compare net.tflite x.npy --against {against}")
    assert (done.status, done.out.splitlines()[-1]) == (0, "All 5 tensors are equal.")


@pytest.mark.parametrize("faulty", LAYERS)
def test_a_planted_fault_is_found(zeropoint, dump, faulty):
    off_by_one(dump[faulty], 77)
    np.savez("dump.npz", **dump)
    done = zeropoint("compare net.tflite x.npy --against dump.npz --json")
    assert (done.status, done.json["first_difference"]) == (1, faulty)
    found = done.json["layers"][LAYERS.index(faulty)]["isolated"]
    assert (found["largest"], found["differing"]) == (1, 1 / 512)
    assert found["example"][0] == [0, 1, 1, 5] and found["example"][2] == dump[faulty].flat[77]
    assert zeropoint("compare net.tflite x.npy --against dump.npz --tolerance 1").status == 0


def test_isolation_clears_the_layers_that_only_inherit_a_fault(zeropoint, dump):
    dump["first"][0, 4, 4] ^= 64
    tail = zp.load(small_models.convolutions(LAYERS[:-1], skip=1)).trace(dump["first"])
    np.savez("dump.npz", **dump | {name: tail[name].codes for name in LAYERS[1:]})
    layers = zeropoint("compare net.tflite x.npy --against dump.npz --json").json["layers"]
    assert [layer["accumulated"]["largest"] > 0 for layer in layers] == [True] * 4
    assert [layer["isolated"]["largest"] for layer in layers] == [64, 0, 0, 0]


def test_saturation_counts_the_ends_of_the_range(zeropoint, dump):
    np.savez("dump.npz", **dump)
    first = zeropoint("compare net.tflite x.npy --against dump.npz --json").json["layers"][0]
    assert first["accumulated"]["saturated"] == np.isin(dump["first"], (-128, 127)).mean() > 0


def test_a_dump_may_be_partial_flat_widened_and_numbered(zeropoint, dump):
    np.savez("dump.npz", **{"3": dump["first"].ravel().astype(int), "10": dump["y"][0], "z": [1]})
    done = zeropoint("compare net.tflite x.npy --against dump.npz --json")
    assert [layer["name"] for layer in done.json["layers"]] == ["first", "y"]
    assert (done.status, done.json["unmatched"]) == (0, ["z"])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"other": np.zeros(3)}, "no layer to compare"),
        ({"y": np.zeros((8, 64), np.int8)}, "'y' has shape (1, 8, 8, 8), not (8, 64)"),
        ({"y": np.zeros(512, np.uint8)}, "'y' holds int8, not uint8"),
    ],
)
def test_a_dump_that_does_not_fit_is_no_verdict(zeropoint, dump, arrays, message):
    np.savez("dump.npz", **arrays)
    done = zeropoint("compare net.tflite x.npy --against dump.npz")
    assert done.status == 2 and message in done.err


def test_against_litert(zeropoint):
    files = data_file("models", "mlperf_resnet8_int8.tflite"), data_file("images", "cat.bmp")
    assert zeropoint("compare --against litert --arithmetic litert", *files).status == 0
    done = zeropoint("compare --against litert", *files)
    assert done.status == 1 and "The first layer that differs is" in done.out
    assert zeropoint("compare --against litert --tolerance 1", *files).status == 0


def test_against_onnx_runtime_and_through_its_layout(zeropoint, rng):
    path = data_file("models", "micro_kws_qdq.onnx")
    model = zp.load(path)
    x = rng.uniform(-5, 5, model.versions.default_shapes[0]).astype(np.float32)
    np.save("x.npy", x)
    assert zeropoint("compare --against onnxruntime --tolerance 1", path, "x.npy").status == 0
    images = {
        name: tensor.codes
        for name, tensor in model.trace(x).items()
        if isinstance(tensor, zp.QArray) and len(tensor.shape) == 4 and tensor.shape[0] == 1
    }
    faulty, following = [name for name, codes in images.items() if codes.shape[1] > 1][:2]
    images[faulty][0, :, 3, 2] ^= 64
    np.savez("dump.npz", **images)
    report = zeropoint("compare --against dump.npz --json", path, "x.npy").json
    assert report["first_difference"] == faulty
    (layer,) = (layer for layer in report["layers"] if layer["name"] == following)
    assert layer["accumulated"]["differing"] == 0 < layer["isolated"]["differing"] < 0.5


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.texts, self.links = set(), [], []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("href", "src")]

    def handle_data(self, text):
        self.texts.append(text)


def test_the_page_is_self_contained_and_names_stay_text(zeropoint, dump):
    off_by_one(dump[MARKUP], 0)
    np.savez("dump.npz", **dump)
    zeropoint("compare net.tflite x.npy --against dump.npz --html page.html")
    page = Page(Path("page.html").read_text("utf-8"))
    assert MARKUP in page.texts
    assert "svg" in page.tags and not page.tags & {"script", "img", "link"}
    assert set(page.links) == {f"#layer-{i}" for i in range(4)}
