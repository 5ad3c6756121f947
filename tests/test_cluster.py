"""A Dask cluster of two worker processes on 127.0.0.1."""

import json
import os
import signal
import sys

import numpy as np
import pytest
from PIL import Image

import zeropoint as zp
from tests import small_models
from zeropoint.cli import main
from zeropoint.cluster import connect, map_model

distributed = pytest.importorskip("distributed")
pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="kills with a POSIX signal")


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=2,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
            worker_dashboard_address="127.0.0.1:0",
            local_directory=tmp_path_factory.mktemp("dask"),
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


def test_the_command_line_sends_files_to_the_workers(client, tmp_path, capsys):
    (tmp_path / "net.tflite").write_bytes(small_models.colours())
    (photos := tmp_path / "photos").mkdir()
    for i in range(10):
        Image.new("RGB", (9, 9), (i, 0, 0)).save(photos / f"{i}.png")
    (photos / "broken.png").write_text("")
    files = str(tmp_path / "net.tflite"), str(photos)
    with pytest.raises(SystemExit, match="1"):
        main(["run", *files, "--scheduler", client.scheduler.address])
    *good, broken = map(json.loads, capsys.readouterr().out.splitlines())
    assert [record["outputs"][0]["values"][0] for record in good] == list(range(10))
    assert "error" in broken
    plugins = client.run(lambda dask_worker: list(dask_worker.plugins)).values()
    assert not [name for names in plugins for name in names if "zeropoint" in name]


def test_a_bad_address_is_an_error():
    with pytest.raises(zp.DeviceError, match="cannot reach a Dask scheduler"):
        connect("tpc://127.0.0.1:1")


def test_an_error_arrives_after_the_results_before_it(client):
    good = {"a": np.int8([1, 2]), "b": np.int8([3, 4])}
    results = map_model(client, zp.load(small_models.adder()), [good] * 50 + [{}, good])
    assert [next(results)[0].tolist() for _ in range(50)] == [[4, 6]] * 50
    with pytest.raises(zp.Error, match="the model's inputs are"):
        next(results)


def test_a_worker_s_death_loses_no_result(client, tmp_path):
    grave = tmp_path / "grave"

    def run_and_sign(model, sample):
        if sample["a"][0] == 60 and not grave.exists():
            grave.write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGKILL)
        return model.run(sample)[0].tolist(), os.getpid(), id(model.versions)

    workers = set(client.run(os.getpid).values())
    samples = ({"a": np.int8([i, 0]), "b": np.int8([1, i])} for i in range(120))
    results = list(map_model(client, zp.load(small_models.adder()), samples, run_and_sign))
    assert int(grave.read_text()) in workers
    assert [total for total, _, _ in results] == [[i + 1, i] for i in range(120)]
    loads = {(process, model) for _, process, model in results}
    assert len(loads) == len({process for process, _ in loads})
