import os
import zlib

import numpy as np
import pytest

from zeropoint.target import host_targets

os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"


def pytest_generate_tests(metafunc):
    """A test that takes `target` runs once for each target, or for `ZEROPOINT_TARGET` alone."""
    if "target" in metafunc.fixturenames:
        only = os.environ.get("ZEROPOINT_TARGET")
        targets = {name: t for name, t in host_targets().items() if only in (None, name)}
        metafunc.parametrize("target", targets.values(), ids=list(targets))


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    os.environ.setdefault("ZEROPOINT_CACHE", str(tmp_path_factory.mktemp("kernels")))


@pytest.fixture
def rng(request):
    """A generator seeded by the test's name."""
    return np.random.default_rng(zlib.crc32(request.node.name.encode()))
