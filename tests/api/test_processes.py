"""Models among threads, child processes and signals."""

import contextlib
import gc
import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import zeropoint as zp
from tests import small_models
from tests.support import data_file, random_array
from zeropoint.api.versions import Versions
from zeropoint.runtime import cache

#: Large enough to be divided among threads.
SHAPE = (1, 48, 48, 32)
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs fork and signals")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.fixture(scope="module")
def data():
    return small_models.convolutions(side=SHAPE[1], channels=SHAPE[3])


@pytest.fixture
def x(rng):
    return random_array(rng, zp.Spec(SHAPE, np.int8))


def workers():
    return {thread for thread in threading.enumerate() if thread.name.startswith("zeropoint")}


def in_forked_child(holds):
    child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(not holds()))
    child.start()
    child.join(60)
    status = child.exitcode
    child.kill()
    return status == 0


@contextlib.contextmanager
def alongside(step):
    """Another thread repeats `step` meanwhile."""
    stop = threading.Event()

    def repeat():
        while not stop.is_set():
            step()

    other = threading.Thread(target=repeat)
    other.start()
    try:
        yield
    finally:
        stop.set()
        other.join()


@pytest.mark.parametrize("threads", [1, 2, 9])
def test_many_threads_share_one_model(data, rng, threads):
    model, alone = zp.load(data, threads=threads), zp.load(data, threads=1)
    inputs = [random_array(rng, zp.Spec((1 + i % 2, *SHAPE[1:]), np.int8)) for i in range(6)]
    expected = [alone.run(x)[0] for x in inputs]
    with ThreadPoolExecutor(6) as pool:
        for i, (result,) in enumerate(pool.map(model.run, inputs * 40, timeout=120)):
            assert np.array_equal(result, expected[i % 6])


def test_threads_that_meet_a_new_shape_together_compile_it_once(data, x, monkeypatch):
    model, start = zp.load(data, threads=1), threading.Barrier(4)
    compiled, compile_ = [], Versions._compile
    monkeypatch.setattr(Versions, "_compile", lambda *a: compiled.append(a) or compile_(*a))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: (start.wait(), model.run(x[:, :20])), range(4)))
    assert len(compiled) == 1


@posix_only
def test_a_child_forked_during_runs_uses_the_inherited_model(data, x):
    model = zp.load(data, threads=2)
    (expected,) = model.run(x)
    with alongside(lambda: model.run(x)):
        for _ in range(5):
            assert in_forked_child(lambda: np.array_equal(model.run(x)[0], expected))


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


def test_dropping_a_model_frees_it_and_ends_its_threads():
    data, x = small_models.convolutions(side=47, channels=33), np.ones((1, 47, 47, 33), np.int8)
    others = workers()
    gc.disable()
    try:
        model = zp.load(data, threads=7)
        model.run(x)
        started, image = workers() - others, model._latest.executable.image
        parts = [weakref.ref(part) for part in (image.weights.block, *image.code._libraries)]
        del model, image
        assert not any(part() is not None for part in parts)
    finally:
        gc.enable()
    for thread in started:
        thread.join(60)
    assert len(started) == 6 and not any(thread.is_alive() for thread in started)


def test_each_thread_has_a_clone_of_a_stateful_model(rng):
    model = zp.load(data_file("models", "dtln_lstm_int8.tflite"))
    streams = random_array(rng, zp.Spec((4, 200, *model.inputs[0].shape), np.int8))

    def follow(stream):
        own = model.clone()
        return [own.run(x)[0] for x in stream]

    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(follow, streams)), list(map(follow, streams)))


@posix_only
def test_a_child_forked_during_compilation_compiles_too(monkeypatch):
    monkeypatch.setattr(cache, "read", lambda name, allocate: None)
    data, x = small_models.convolutions(), np.ones((1, 9, 8, 8), np.int8)
    (expected,) = zp.load(data, device="reference").run(x)
    model, sides = zp.load(data), itertools.count(10)
    with alongside(lambda: model.prepare((1, 8, next(sides), 8))):
        for _ in range(5):
            assert in_forked_child(lambda: np.array_equal(model.run(x)[0], expected))


@linux_only
def test_the_default_follows_the_affinity(data, x):
    def alone_on_one_core():
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        zp.load(data).run(x)
        return not workers()

    assert in_forked_child(alone_on_one_core)


def test_a_model_runs_when_the_system_refuses_threads(data, x, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    model = zp.load(data, threads=5)
    for _ in range(2):
        np.testing.assert_array_equal(model.run(x), zp.load(data, threads=1).run(x))


@linux_only
def test_idle_workers_sleep(data, x):
    model, others = zp.load(data, threads=6), workers()
    model.run(x)
    reports = [Path(f"/proc/self/task/{thread.native_id}/stat") for thread in workers() - others]

    def asleep():
        return all(report.read_text().rpartition(")")[2].split()[0] == "S" for report in reports)

    assert reports and any(asleep() or time.sleep(0.01) for _ in range(6000))
    np.testing.assert_array_equal(model.run(x), zp.load(data, threads=1).run(x))


@linux_only
def test_memory_stays_flat(tmp_path):
    (path := tmp_path / "net.tflite").write_bytes(small_models.convolutions(channels=64))
    script = """
import os, sys, numpy as np, zeropoint as zp
from zeropoint.tools.memory import resident_bytes
for cycles in (10, 10, 200):
    for _ in range(cycles):
        model = zp.load(sys.argv[1], threads=2)
        for _ in range(100):
            model.run({"x": np.ones((1, 8, 8, 64), np.int8)}, dequantize=True)
    print(resident_bytes(), len(os.listdir("/proc/self/fd")))
"""
    # In a process of its own, where no other test's garbage comes and goes.
    report = subprocess.check_output([sys.executable, "-c", script, path])
    *_, memory, files, memory_later, files_later = map(int, report.split())
    assert memory_later - memory < 2**20 and files_later == files
