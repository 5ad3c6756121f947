"""Models among threads, child processes and signals."""

import gc
import multiprocessing
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest

import zeropoint as zp
from tests import small_models
from tests.support import random_array

#: Large enough to be divided among threads.
SHAPE = (1, 48, 48, 32)
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs fork and signals")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.fixture(scope="module")
def data():
    return small_models.convolutions(side=SHAPE[1], channels=SHAPE[3])


@pytest.fixture
def x(rng):
    return random_array(rng, zp.Spec(SHAPE, np.int8))


def workers():
    return {thread for thread in threading.enumerate() if thread.name.startswith("zeropoint")}


@pytest.mark.parametrize("threads", [1, 2, 9])
def test_many_threads_share_one_model(data, rng, threads):
    model, alone = zp.load(data, threads=threads), zp.load(data, threads=1)
    inputs = [random_array(rng, zp.Spec((1 + i % 2, *SHAPE[1:]), np.int8)) for i in range(6)]
    expected = [alone.run(x)[0] for x in inputs]
    with ThreadPoolExecutor(6) as pool:
        for i, (result,) in enumerate(pool.map(model.run, inputs * 40, timeout=120)):
            assert np.array_equal(result, expected[i % 6])


@posix_only
def test_a_child_forked_during_runs_uses_the_inherited_model(data, x):
    model, stop = zp.load(data, threads=2), threading.Event()
    (expected,) = model.run(x)

    def keep_busy():
        while not stop.is_set():
            model.run(x)

    def check():
        sys.exit(0 if np.array_equal(model.run(x)[0], expected) else 1)

    busy = threading.Thread(target=keep_busy)
    busy.start()
    try:
        for _ in range(5):
            child = multiprocessing.get_context("fork").Process(target=check)
            child.start()
            child.join(60)
            status = child.exitcode
            child.kill()
            assert status == 0
    finally:
        stop.set()
        busy.join()


def test_a_spawned_child_uses_a_pickled_model(data, x):
    model = zp.load(data, threads=2)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        np.testing.assert_array_equal(pool.submit(model.run, x).result(120), model.run(x))


@posix_only
def test_ctrl_c_interrupts_a_loop_and_leaves_the_model_usable(data, tmp_path):
    (tmp_path / "net.tflite").write_bytes(data)
    script = f"""
import signal, sys, numpy as np, zeropoint as zp
signal.signal(signal.SIGINT, signal.default_int_handler)
model, x = zp.load(sys.argv[1], threads=2), np.ones({SHAPE}, np.int8)
(expected,) = model.run(x)
try:
    print("running", flush=True)
    while True:
        model.run(x)
except KeyboardInterrupt:
    print(np.array_equal(model.run(x)[0], expected))
"""
    command = [sys.executable, "-c", script, tmp_path / "net.tflite"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
        try:
            assert child.stdout.readline() == "running\n"
            child.send_signal(signal.SIGINT)
            assert (child.communicate(timeout=60)[0], child.returncode) == ("True\n", 0)
        finally:
            child.kill()


def test_dropping_a_model_frees_it_and_ends_its_threads(data, x):
    others = workers()
    gc.disable()
    try:
        model = zp.load(data, threads=7)
        model.run(x)
        started, executable = workers() - others, weakref.ref(model._latest.executable)
        del model
        assert executable() is None
    finally:
        gc.enable()
    for thread in started:
        thread.join(60)
    assert len(started) == 6 and not any(thread.is_alive() for thread in started)
