"""The examples of the README and the manual run, and their links lead somewhere.

A page's `python` and `pycon` blocks share one namespace; of its `sh` blocks, the `zeropoint`
commands run. The comment `<!-- not run -->` on the line above a block leaves it out, and
`<!-- needs: NAME -->` does so where that device or module is missing.
"""

import doctest
import importlib.util
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

import zeropoint as zp
from tests.support import data_file
from zeropoint.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(
    r"^(?:<!-- (?P<note>[^\n]*) -->\n)?```(?P<language>\w*)\n(?P<code>.*?)^```", re.M | re.S
)
#: The names by which examples know the test data.
FILES = {
    "model.tflite": "models/mobilenet_v2_1.0_224_int8.tflite",
    "model.onnx": "models/shufflenet_v2_qoperator.onnx",
    "labels.txt": "images/imagenet_labels.txt",
    "photo.jpg": "images/parrot.jpg",
    "photos/parrot.jpg": "images/parrot.jpg",
    "photos/cat.bmp": "images/cat.bmp",
}

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def available(name):
    if name not in ("cuda", "opencl"):
        return importlib.util.find_spec(name) is not None
    try:
        zp.to_device(np.zeros(1, np.int8), name)
    except zp.DeviceError:
        return False
    return True


def is_example(block):
    note = block["note"] or ""
    if note.startswith("needs: "):
        return available(note.removeprefix("needs: "))
    return note != "not run" and block["language"] in ("python", "pycon", "sh")


def run_commands(code):
    for line in code.replace("\\\n", "").splitlines():
        if line.startswith("zeropoint "):
            with pytest.raises(SystemExit) as stop:
                main(shlex.split(line, comments=True)[1:])
            assert stop.value.code in (0, 1), line


def run_session(code, namespace, page, line):
    session = doctest.DocTestParser().get_doctest(code, namespace, page.name, str(page), line)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    assert not runner.run(session, clear_globs=False).failed
    namespace |= session.globs


@pytest.fixture
def folder_of_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("photos").mkdir()
    for name, source in FILES.items():
        shutil.copyfile(data_file(source), name)
    for source in (*data_file("models").iterdir(), *data_file("images").iterdir()):
        if not Path(source.name).exists():
            Path(source.name).symlink_to(source.absolute())
    yield
    zp.set_threads(None)


@every_page
def test_examples(page, folder_of_files):
    text, namespace = page.read_text(encoding="utf-8"), {"__name__": "example"}
    for block in filter(is_example, BLOCK.finditer(text)):
        line = text.count("\n", 0, block.start("code"))
        if block["language"] == "python":
            exec(compile("\n" * line + block["code"], page, "exec"), namespace)
        elif block["language"] == "pycon":
            run_session(block["code"], namespace, page, line)
        else:
            run_commands(block["code"])


def prose(page):
    return BLOCK.sub("", page.read_text(encoding="utf-8"))


def links(page):
    """The file and the anchor of each link that stays within the project."""
    for target in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        if "://" not in target:
            path, _, anchor = target.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


@every_page
def test_links(page):
    for path, anchor in links(page):
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(path), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
