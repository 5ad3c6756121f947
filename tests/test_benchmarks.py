"""The model benchmark works from end to end. What it measures is not judged here."""

import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests import small_models

SCRIPT = Path(__file__).parents[1] / "benchmarks" / "models.py"


def test_the_race_gives_a_table_and_a_chart(tmp_path):
    pytest.importorskip("ai_edge_litert")
    (tmp_path / "a<b.tflite").write_bytes(small_models.convolutions())
    (tmp_path / "odd.tflite").write_bytes(small_models.unsupported())
    options = ["--against", "litert", "--seconds", "0.01", "--json", "r.json", "--svg", "r.svg"]
    done = subprocess.run(
        [sys.executable, SCRIPT, ".", *options], cwd=tmp_path, capture_output=True, encoding="utf-8"
    )
    assert (done.returncode, done.stderr) == (1, "")
    assert "| a<b.tflite |" in done.stdout and "Frobnicate" in done.stdout
    raced, refused = json.loads((tmp_path / "r.json").read_text())["rows"]
    assert raced["ratio"] == raced["figures"]["LiteRT"] / raced["figures"]["zeropoint"]
    assert refused["figures"] == {}
    assert "a<b" in ElementTree.parse(tmp_path / "r.svg").getroot().itertext()
