import json
from dataclasses import dataclass
from pathlib import Path

import pytest
from PIL import Image

from tests import small_models
from zeropoint.cli import main


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def records(self):
        return [json.loads(line) for line in self.out.splitlines()]


@pytest.fixture
def zeropoint(tmp_path, monkeypatch, capsys):
    """Runs a command in a folder that holds colours.tflite, colours.txt and green.png."""
    monkeypatch.chdir(tmp_path)
    Path("colours.tflite").write_bytes(small_models.colours())
    Path("colours.txt").write_text("red\ngreen\nblue\n")
    Image.new("RGB", (40, 30), (10, 200, 30)).save("green.png")

    def zeropoint(line, *paths):
        with pytest.raises(SystemExit) as stop:
            main([*line.split(), *map(str, paths)])
        return Outcome(stop.value.code, *capsys.readouterr())

    return zeropoint
