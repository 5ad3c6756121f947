import subprocess
import sys
from types import SimpleNamespace

import pytest

import zeropoint as zp
from zeropoint.target import Cpu, host_cpu, host_targets, portable_target, resolve_target, system
from zeropoint.target.targets import TARGETS


def cpu_like(target, model="generic", without=()):
    form = next(t for t in TARGETS if t.name == target)
    return Cpu(form.arch, model, form.features - set(without))


@pytest.mark.parametrize(
    ("cpu", "names"),
    [
        (cpu_like("amx"), ["amx", "avx512-vnni", "avx2", "generic"]),
        (cpu_like("amx", without=["avx512vbmi"]), ["avx512-vnni", "avx2", "generic"]),
        (cpu_like("amx", without=["avx512vnni"]), ["avx2", "generic"]),
        (cpu_like("avx-vnni"), ["avx-vnni", "avx2", "generic"]),
        (cpu_like("avx2", without=["fma"]), ["generic"]),
        (cpu_like("sve2"), ["sve2", "neon-i8mm", "neon-dotprod", "neon", "generic"]),
        (cpu_like("sve2", without=["sve2"]), ["neon-i8mm", "neon-dotprod", "neon", "generic"]),
        (cpu_like("neon"), ["neon", "generic"]),
    ],
)
def test_a_cpu_gets_the_targets_that_it_runs(cpu, names):
    assert list(cpu.targets()) == names
    assert all(target.features <= cpu.features for target in cpu.targets().values())


def test_a_model_may_have_a_form_of_its_own():
    assert cpu_like("sve2", "cortex-a510").targets()["sve2"].tune == "cortex-a510"
    assert cpu_like("sve2", "neoverse-n2").targets()["sve2"] == portable_target("sve2")


def test_a_portable_target_asks_least_of_the_cpu():
    assert "avx512vbmi" not in portable_target("avx512-vnni").features
    assert portable_target("generic").arch == host_cpu().arch
    assert portable_target("generic", "aarch64").arch == "aarch64"


def test_targets_that_cannot_run_here_are_refused():
    foreign = next(target.name for target in TARGETS if target.name not in host_targets())
    with pytest.raises(zp.Error, match=f"cannot run target '{foreign}'; it runs .*generic"):
        resolve_target(foreign)
    with pytest.raises(zp.Error, match=r"unknown target 'sse9'; the targets are .*neon"):
        resolve_target("sse9")


@pytest.mark.skipif("amx" not in host_targets(), reason="needs AMX")
def test_without_permission_for_tiles_the_next_target_serves():
    program = (
        "from zeropoint.target import resolve_target, system;"
        "import os; os.environ.pop('ZEROPOINT_TARGET', None);"
        "system.request_tiles = lambda: False; print(resolve_target().name)"
    )
    assert subprocess.check_output([sys.executable, "-c", program]).strip() == b"avx512-vnni"


def test_arm_features_on_macos(monkeypatch):
    values = {b"hw.optional.arm.FEAT_DotProd": b"\1\0\0\0", b"hw.optional.arm.FEAT_I8MM": bytes(4)}
    monkeypatch.setattr(system, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(system, "_sysctl", values.get)
    assert system.arm_features() == {"neon", "dotprod"}


def test_arm_features_on_windows(monkeypatch):
    kernel32 = SimpleNamespace(IsProcessorFeaturePresent=lambda number: number in (43, 66))
    monkeypatch.setattr(system, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(system.ctypes, "windll", SimpleNamespace(kernel32=kernel32), raising=False)
    assert system.arm_features() == {"neon", "dotprod", "i8mm"}


V1 = "cpu/{}cpu.cfs_quota_us", "cpu/{}cpu.cfs_period_us"


@pytest.mark.parametrize(
    ("membership", "files", "quota"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 1.5),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/pod/box", {"pod/cpu.max": "200000 100000", "pod/box/cpu.max": "max 100000"}, 2),
        ("0::/pod/box", {"pod/cpu.max": "400000 100000", "pod/box/cpu.max": "5000 10000"}, 0.5),
        ("4:cpu,cpuacct:/docker/1f", {V1[0].format(""): "300000", V1[1].format(""): "100000"}, 3),
        ("4:cpu:/a\n3:cpuset:/b", {V1[0].format("a/"): "-1", V1[1].format("a/"): "100000"}, None),
        ("0::/", {}, None),
    ],
)
def test_container_limits(tmp_path, membership, files, quota):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert system.cpu_quota(tmp_path) == quota


@pytest.mark.skipif(sys.platform != "linux", reason="affinity and control groups are Linux's")
@pytest.mark.parametrize(("quota", "cores"), [(None, 4), (0.1, 1), (2.5, 3), (64, 4)])
def test_usable_cores_are_the_lesser_of_affinity_and_quota(monkeypatch, quota, cores):
    monkeypatch.setattr(system.os, "sched_getaffinity", lambda process: {0, 2, 4, 6})
    monkeypatch.setattr(system, "cpu_quota", lambda: quota)
    assert system.usable_cores() == cores
