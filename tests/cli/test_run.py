import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests import small_models
from tests.support import data_file


@pytest.fixture
def photos(zeropoint):
    """A folder with a broken picture among good ones, and what else collects in folders."""
    Path("photos/more").mkdir(parents=True)
    Image.new("RGB", (9, 9), "red").save("photos/a.JPG")
    Path("photos/b.png").write_bytes(Path("green.png").read_bytes()[:50])
    Image.new("RGB", (9, 9), "blue").save("photos/more/a.png")
    Path("photos/._a.JPG").write_bytes(b"resource fork")
    Path("photos/notes.txt").write_text("hello")


def test_a_parrot_is_a_macaw(zeropoint):
    model, photo = data_file("models", "mobilenet_v2_1.0_224_int8.tflite"), data_file("images")
    done = zeropoint("run", model, photo / "parrot.jpg", "--labels", photo / "imagenet_labels.txt")
    heading, _, best, *others = done.out.splitlines()
    assert (done.status, best.split()[:2], len(others)) == (0, ["macaw", "89"], 4)
    assert "resized to 224×224, pixels as they are" in heading


def test_an_onnx_classifier_needs_its_normalization(zeropoint):
    files = data_file("models", "shufflenet_v2_qoperator.onnx"), data_file("images", "parrot.jpg")
    assert "--normalize" in zeropoint("run", *files).err
    assert zeropoint("run --json --normalize imagenet", *files).json["classes"][0]["class"] == 88


def test_json(zeropoint):
    record = zeropoint("run colours.tflite green.png --labels colours.txt --top 2 --json").json
    assert record["classes"] == [
        {"class": 1, "label": "green", "score": 200},
        {"class": 2, "label": "blue", "score": 30},
    ]
    assert record["outputs"][0]["values"] == [10, 200, 30]


@pytest.mark.parametrize(("text", "label"), [("rot\ngrün\nblau\n", "grün"), ("a remark\n", None)])
def test_labels_in_the_model_s_metadata(zeropoint, text, label):
    with zipfile.ZipFile("colours.tflite", "a") as archive:
        archive.writestr("labels.txt", text)
    command = "run colours.tflite green.png --json"
    assert zeropoint(command).json["classes"][0]["label"] == label
    assert zeropoint(f"{command} --labels colours.txt").json["classes"][0]["label"] == "green"


def test_mean_and_std(zeropoint):
    record = zeropoint("run colours.tflite green.png --mean 0,100,10 --std 2 --json").json
    assert record["outputs"][0]["values"] == [5, 50, 10]
    assert "(pixel - 0,100,10) / 2" in record["preprocessing"]


def test_a_bad_file_in_a_folder_loses_no_other_result(zeropoint, photos):
    done = zeropoint("run colours.tflite photos --labels colours.txt")
    red, broken, blue = done.records
    assert [r["classes"][0]["label"] for r in (red, blue)] == ["red", "blue"]
    assert Path(broken["input"]) == Path("photos/b.png") and "cannot decode" in broken["error"]
    assert done.status == 1
    assert "skipped 1 file" in done.err and "1 of 3 inputs failed" in done.err


@pytest.mark.parametrize(
    ("options", "message"),
    [("--labels two.txt", "has 2 labels"), ("--mean 1,2", "with 3 channel(s)")],
)
def test_options_that_fit_no_picture_stop_a_folder_at_once(zeropoint, photos, options, message):
    Path("two.txt").write_text("yes\nno\n")
    done = zeropoint(f"run colours.tflite photos {options}")
    assert (done.status, done.out, done.err.count(message)) == (2, "", 1)


def test_links_to_folders_are_followed_but_not_in_circles(zeropoint, photos):
    Path("album").mkdir()
    Path("album/linked").symlink_to("../photos/more")
    Path("photos/more/back").symlink_to("../../album")
    (record,) = zeropoint("run colours.tflite album").records
    assert Path(record["input"]) == Path("album/linked/a.png")


def test_a_terminal_gets_a_progress_bar(zeropoint, photos, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    done = zeropoint("run colours.tflite photos")
    assert "3/3" in done.err and len(done.records) == 3


def test_options_without_effect_are_mentioned(zeropoint):
    np.save("pair.npy", np.zeros((2, 8, 8, 3), np.uint8))
    done = zeropoint("run colours.tflite pair.npy --labels colours.txt --normalize unit")
    assert done.status == 0 and "--labels is not used" in done.err and "as it is" in done.err


def test_size(zeropoint):
    record = zeropoint("run colours.tflite green.png --size 12x6 --draft --json").json
    assert "resized to 12×6" in record["preprocessing"]
    assert record["outputs"][0]["values"] == [10, 200, 30]


def test_a_folder_s_results_go_to_files(zeropoint, photos):
    assert zeropoint("run colours.tflite photos -o out/all.jsonl --draw photos/drawn").out == ""
    assert len(list(map(json.loads, Path("out/all.jsonl").read_text().splitlines()))) == 3
    assert Path("photos/drawn/more/a.png.png").exists()
    assert len(zeropoint("run colours.tflite photos -o all.npz --draw photos/drawn").records) == 3
    with np.load("all.npz") as arrays:
        assert list(arrays) == ["a.JPG/means", "more/a.png/means"]
        assert arrays["more/a.png/means"].tolist() == [[0, 0, 255]]


@pytest.mark.parametrize("files", ["a.npy b.npy", "named.npz", "numbered.npz"])
def test_several_inputs_and_outputs(zeropoint, files):
    Path("adder.tflite").write_bytes(small_models.adder())
    a, b = np.int8([1, 2]), np.int8([3, 5])
    np.save("a.npy", a)
    np.save("b.npy", b)
    np.savez("named.npz", b=b, a=a)
    np.savez("numbered.npz", a, b)
    done = zeropoint(f"run adder.tflite {files} --output out.npz")
    assert done.out.splitlines()[-1].split() == ["difference", "int8[2]", "-2,", "-3"]
    with np.load("out.npz") as arrays:
        assert {n: x.tolist() for n, x in arrays.items()} == {"sum": [4, 7], "difference": [-2, -3]}


def test_detections_are_listed_and_drawn(zeropoint):
    model, images = data_file("models", "ssd_mobilenet_v1_300_uint8.tflite"), data_file("images")
    labels = "--labels", images / "coco_labels.txt"
    best = zeropoint("run --json -o out.png", model, images / "cat.bmp", *labels).json["detections"]
    assert best[0]["label"] == "cat"
    before, after = (np.asarray(Image.open(path)) for path in (images / "cat.bmp", "out.png"))
    assert 0.002 < np.mean(before != after) < 0.2


def test_regions_are_listed_and_drawn(zeropoint):
    model, images = data_file("models", "deeplabv3_mnv2_dm05_513_uint8.tflite"), data_file("images")
    labels = "--labels", images / "pascal_voc_segmentation_labels.txt"
    regions = zeropoint("run --json -o out.png", model, images / "cat.bmp", *labels).json["regions"]
    shares = {region["label"]: region["share"] for region in regions}
    before, after = (np.asarray(Image.open(path)) for path in (images / "cat.bmp", "out.png"))
    assert shares["cat"] > 0.2
    assert np.mean((before == after).all(axis=2)) == pytest.approx(shares["background"], abs=0.02)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("green.png green.png", "neither a .tflite nor an .onnx file"),
        ("cut.tflite green.png", "cut off"),
        ("unsupported.tflite green.png", "Transmogrify"),
        ("colours.tflite missing.png", "cannot read missing.png"),
        ("colours.tflite floats.npy", "zp.quantize"),
        ("colours.tflite flat.npy", "has shape (1, 8, 8, 3) in the model, got (5,)"),
        ("colours.tflite objects.npy", "cannot read the arrays"),
        ("colours.tflite green.png --labels cut.tflite", "cut.tflite"),
        ("colours.tflite green.png --mean x", "--mean takes one number"),
        ("colours.tflite green.png --size big", "--size takes a width and a height"),
        ("colours.tflite green.png --threads 0", "threads must be"),
        ("colours.tflite green.png -o green.png", "green.png is an input"),
        ("colours.tflite green.png -o colours.txt/out.npy", "cannot write"),
        ("colours.tflite green.png flat.npy -o out.npy", "holds one result"),
        ("colours.tflite missing.png -o kept.jsonl", "cannot read"),
    ],
)
def test_trouble_is_one_message_and_harms_no_file(zeropoint, line, message):
    Path("cut.tflite").write_bytes(small_models.colours()[:200])
    Path("unsupported.tflite").write_bytes(small_models.unsupported())
    Path("kept.jsonl").write_text("{}")
    np.save("floats.npy", np.zeros((1, 8, 8, 3)))
    np.save("flat.npy", np.zeros(5, np.uint8))
    np.save("objects.npy", np.array([{}]))
    files = {path: path.read_bytes() for path in Path().iterdir()}
    done = zeropoint(f"run {line}")
    assert (done.status, done.out, done.err.count("error:")) == (2, "", 1)
    assert message in done.err
    assert {path: path.read_bytes() for path in Path().iterdir()} == files


def test_labels_cannot_control_the_terminal(zeropoint):
    Path("colours.txt").write_text("red\n[bold]\x1b[2Jgreen\nblue\n")
    assert (
        r"[bold]\x1b[2Jgreen" in zeropoint("run colours.tflite green.png --labels colours.txt").out
    )
