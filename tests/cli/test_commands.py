"""inspect, bench, devices and export."""

from pathlib import Path

import pytest

from tests import small_models
from tests.support import data_file
from zeropoint.target import resolve_target


@pytest.mark.parametrize("command", ["run", "inspect", "bench", "compare", "export", "devices"])
def test_help(zeropoint, command):
    done = zeropoint(f"{command} --help")
    assert done.status == 0 and "json" in done.out


def test_inspect(zeropoint):
    Path("net.tflite").write_bytes(small_models.convolutions())
    report = zeropoint("inspect net.tflite --shape 2,5,5,8 --json").json
    quantization = {"scale": 0.5, "zero_point": 3, "axis": None}
    assert report["inputs"] == [
        {"name": "x", "shape": [None, 8, 8, 8], "dtype": "int8", "quantization": quantization}
    ]
    last = report["steps"][-1]
    assert (last["shape"], report["unsupported"]) == ([2, 5, 5, 8], [])
    text = zeropoint("inspect net.tflite").out
    assert "int8[?,8,8,8]" in text and "Quantization(0.5, 3)" in text and "conv2d" in text


def test_inspect_lists_every_unsupported_node(zeropoint):
    Path("net.tflite").write_bytes(small_models.unsupported())
    done = zeropoint("inspect net.tflite")
    assert done.status == 1 and "Frobnicate" in done.out and "Transmogrify" in done.out
    assert len(zeropoint("inspect net.tflite --json").json["unsupported"]) == 2


def test_bench(zeropoint):
    Path("net.tflite").write_bytes(small_models.convolutions())
    report = zeropoint("bench net.tflite --seconds 0.01 --batch 2 --against litert --json").json
    assert (list(report["runtimes"]), report["notes"]) == (["zeropoint", "LiteRT"], {})
    assert report["shapes"] == [[2, 8, 8, 8]]
    for figures in report["runtimes"].values():
        assert list(figures["seconds"].values()) == sorted(figures["seconds"].values())
    assert sum("conv2d" in step["nodes"] for step in report["steps"]) > 0
    text = zeropoint("bench net.tflite --seconds 0.01").out
    assert "█" in text and "p99" in text
    assert "unknown runtime 'tvm'" in zeropoint("bench net.tflite --against tvm").err


def test_bench_checks_a_stateful_model_from_its_first_state(zeropoint):
    model = data_file("models", "dtln_lstm_int8.tflite")
    report = zeropoint("bench --seconds 0.01 --no-profile --against litert --json", model).json
    assert (list(report["runtimes"]), report["notes"]) == (["zeropoint", "LiteRT"], {})


def test_devices(zeropoint):
    assert zeropoint("devices --json").json["target"] == resolve_target().name
    assert f"{resolve_target().name} (in use)" in zeropoint("devices").out


def test_export(zeropoint):
    report = zeropoint("export colours.tflite --target neon --output net.o --json").json
    assert report["function"] in Path("net.h").read_text()
    assert Path("net.o").stat().st_size == report["object_bytes"]
    assert "net_run" in zeropoint("export colours.tflite -o net.o").out
