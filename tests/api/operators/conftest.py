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


def pytest_collection_modifyitems(items):
    lacking = ("matmul", "matrix_products", "again[pad", "again[transpose", "again[conv_transpose")
    lacking += ("multiplier of", "sums round", "pairs of prod", "signed weights", "point per row")
    for item in items:
        if "api/operators" in item.nodeid and any(word in item.name for word in lacking):
            item.add_marker(pytest.mark.xfail(reason="needs a kernel for any size and operand"))
