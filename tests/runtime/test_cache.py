import dataclasses
import errno
import os
import stat
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import zeropoint as zp
from zeropoint.loaders import digest
from zeropoint.runtime import cache
from zeropoint.runtime.code import target_key
from zeropoint.target.targets import TARGETS

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ZEROPOINT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def store(folder, key="key", code=b"stored"):
    """Returns the entry's file."""
    before = set(folder.glob("*"))
    cache.cached(key, lambda: code)
    (path,) = set(folder.iterdir()) - before
    return path


def fetch(key="key"):
    return cache.cached(key, lambda: b"built")


def test_code_is_found_under_its_key_and_generator(folder, monkeypatch):
    store(folder)
    assert (fetch(), fetch("other")) == (b"stored", b"built")
    monkeypatch.setattr(cache, "_KERNEL_GENERATOR", b"another release")
    assert fetch() == b"built"


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:-1] + b"?", lambda b: bytes(len(b))]
)
def test_a_damaged_entry_is_replaced(folder, damage):
    path = store(folder)
    path.write_bytes(damage(path.read_bytes()))
    assert fetch() == b"built"
    assert cache.cached("key", lambda: b"again") == b"built"


def test_damage_anywhere_in_a_large_entry_shows(folder, monkeypatch):
    monkeypatch.setattr(digest, "_PIECE", 16)
    path = store(folder, code=bytes(range(70)))
    intact = path.read_bytes()
    assert fetch() == bytes(range(70))
    for i in range(len(intact)):
        path.write_bytes(intact[:i] + bytes([intact[i] ^ 1]) + intact[i + 1 :])
        assert fetch() == b"built"


def test_an_entry_does_not_serve_another_key(folder):
    store(folder, "other").replace(store(folder))
    assert fetch() == b"built"


@posix_only
def test_it_is_private(folder):
    path = store(folder)
    assert [stat.S_IMODE(p.stat().st_mode) for p in (folder, path)] == [0o700, 0o600]


@posix_only
def test_code_that_others_could_have_written_is_not_used(folder, monkeypatch):
    store(folder).chmod(0o666)
    assert fetch() == b"built"
    path = store(folder, "foreign")
    if os.geteuid() == 0:
        os.chown(path, 12345, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: path.stat().st_uid + 1)
    assert fetch("foreign") == b"built"


@posix_only
@pytest.mark.parametrize("kind", ["mkfifo", "mkdir"])
def test_something_else_in_an_entry_s_place(folder, kind):
    path = store(folder)
    path.unlink()
    getattr(os, kind)(path)
    assert fetch() == b"built"
    assert list(folder.iterdir()) == [path]


def test_a_folder_that_cannot_be_made(folder):
    folder.write_text("a file")
    assert fetch() == b"built"


def test_a_full_disk_leaves_nothing_behind(folder, monkeypatch):
    def full(handle, mode):
        os.close(handle)
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fdopen", full)
    assert fetch() == b"built"
    assert list(folder.iterdir()) == []


def test_it_stays_bounded_and_removes_only_its_own_unused_entries(folder, monkeypatch):
    monkeypatch.setenv("ZEROPOINT_CACHE_MB", "1")
    favourite = store(folder)
    (folder / "notes.txt").write_text("not an entry")
    os.utime(folder / "notes.txt", (0, 0))
    os.utime(favourite, (0, 0))
    for i in range(1, 200):
        assert fetch() == b"stored"
        os.utime(store(folder, f"key {i}", bytes(20_000)), (i, i))
        assert sum(path.stat().st_size for path in folder.iterdir()) <= 2**20
    assert (folder / "notes.txt").exists()


def test_it_takes_nothing_too_large_for_it(folder, monkeypatch):
    store(folder)
    monkeypatch.setenv("ZEROPOINT_CACHE_MB", "1")
    assert cache.cached("large", lambda: bytes(2**20)) == bytes(2**20)
    monkeypatch.setenv("ZEROPOINT_CACHE_MB", "0")
    assert fetch() == fetch("other") == b"built"
    assert len(list(folder.iterdir())) == 1
    monkeypatch.setenv("ZEROPOINT_CACHE_MB", "2G")
    with pytest.raises(ValueError, match="ZEROPOINT_CACHE_MB must be a whole number, got '2G'"):
        fetch()


def test_every_source_file_is_part_of_the_key(tmp_path):
    """Only the packages that merely call the compiler leave kernels as they are."""
    root = Path(zp.__file__).parent
    parts = {path.relative_to(root).parts[0] for path in root.rglob("*.py")}
    files = [tmp_path / part / ("" if part.endswith(".py") else "deep/a.py") for part in parts]
    for path in files:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("before")
    without_bearing = set()
    for part, path in zip(parts, files, strict=True):
        kernels, models = cache._generator_digests(tmp_path)
        path.write_text("after")
        assert cache._generator_digests(tmp_path)[1] != models
        if cache._generator_digests(tmp_path)[0] == kernels:
            without_bearing.add(part)
    assert without_bearing == {"api", "cli", "compat", "loaders", "tools"}


def test_a_free_threaded_python_shares_nothing_with_its_twin(monkeypatch, tmp_path):
    (tmp_path / "a.py").touch()
    keys = set()
    for suffix in (".cpython-314-x86_64-linux-gnu.so", ".cpython-314t-x86_64-linux-gnu.so"):
        monkeypatch.setattr("importlib.machinery.EXTENSION_SUFFIXES", [suffix])
        keys.update(cache._generator_digests(tmp_path))
    assert len(keys) == 4


def test_without_source_files_nothing_is_shared(tmp_path):
    assert cache._generator_digests(tmp_path) != cache._generator_digests(tmp_path)


def test_every_field_of_a_target_is_part_of_the_key():
    assert len({target_key(target) for target in TARGETS}) == len(TARGETS)
    for field in dataclasses.fields(target := TARGETS[0]):
        assert target_key(dataclasses.replace(target, **{field.name: "?"})) != target_key(target)


def test_racing_writers_only_ever_yield_whole_code(folder):
    def race(i):
        return cache.cached(f"key {i // 8}", lambda: bytes([i // 8]) * 100_000)

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(race, range(160))) == [bytes([i // 8]) * 100_000 for i in range(160)]
    assert len(list(folder.iterdir())) == 20
