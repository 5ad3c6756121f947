import subprocess
import sys

import pytest

EXTRAS = {"ai_edge_litert", "cuda", "dask", "distributed", "onnxruntime", "openvino", "pyopencl"}


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [("zeropoint", {"PIL", "onnx", "rich", "torch", "typer"}), ("zeropoint.cli", {"onnx"})],
)
def test_importing_loads_no_extra(module, unwanted):
    command = [sys.executable, "-c", f"import sys, {module}; print(*sys.modules)"]
    loaded = set(subprocess.check_output(command, text=True).split())
    assert module in loaded and not loaded & (EXTRAS | unwanted)
