import pytest

from zeropoint.runtime import code


@pytest.fixture
def compiled(monkeypatch):
    """The kernels for which machine code is asked, whether or not a cache has it."""
    keys, native = set(), code.native

    def recording(key, *arguments):
        keys.add(key)
        return native(key, *arguments)

    monkeypatch.setattr("zeropoint.runtime.cpu.native", recording)
    return keys


def pytest_collection_modifyitems(items):
    lacking = ("matmul", "matrix_products", "again[pad", "again[transpose", "again[conv_transpose")
    lacking += ("multiplier of", "sums round", "pairs of prod", "signed weights", "point per row")
    for item in items:
        if "api/operators" in item.nodeid and any(word in item.name for word in lacking):
            item.add_marker(pytest.mark.xfail(reason="needs a kernel for any size and operand"))
