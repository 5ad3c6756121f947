import re
import runpy
from pathlib import Path


def test_the_network_block_follows_its_float_model(capsys):
    runpy.run_path(str(Path(__file__).parents[3] / "examples" / "block.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert "separate calls: True" in printed
    assert float(re.search(r"float32: (\S+) steps", printed)[1]) < 1
