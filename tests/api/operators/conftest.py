import pytest

from zeropoint.runtime.code import Code


@pytest.fixture
def compiled(monkeypatch):
    """The kernels for which machine code is asked, whether or not a cache has it."""
    keys, load = set(), Code.of

    def recording(routines, *arguments):
        keys.update(key for key in routines if key.startswith("zeropoint.kernels"))
        return load(routines, *arguments)

    monkeypatch.setattr(Code, "of", recording)
    return keys
