"""The caches and what they survive. None of this needs a GPU."""

import platform
import resource
import signal
import stat
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import one_line

import cgraph
from cgraph.runtime.caches import cache as cache_module
from cgraph.runtime.caches import disk
from cgraph.runtime.caches.cache import Cache, Stale, fingerprint
from cgraph.runtime.caches.disk import DiskCache, cache_folder
from cgraph.runtime.caches.memory import Lru
from cgraph.runtime.caches.tuning import Candidate, TuningResults
from cgraph.runtime.cuda.device.refusals import refusal

pytestmark = pytest.mark.filterwarnings("error")


def fetch(folder, key="key", environment="card", load=bytes.decode):
    """The item, from disk or built anew, as a new process would get it."""
    cache_module._MEMORY["plans"].clear()
    return Cache(folder, environment, 0).get("plans", key, lambda: ("built", b"stored"), load)


def entries(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_memory_drops_the_least_recently_used():
    lru, built = Lru(2), []
    for key in "abacab":
        assert lru.get(key, lambda key=key: built.append(key) or key) == key
    assert built == list("abcb")


FRAGMENTING = """
import sys
from pathlib import Path
from cgraph.runtime.caches.cache import Cache
cache, pins = Cache(Path(sys.argv[1]), "card", 0), []

def large():
    pins.append(bytearray(70_000))  # outlives its neighbour, so that no heap can simply shrink
    return [bytearray(b"x") * 50_000 for _ in range(4)]

for make in (large, list):
    for number in range(1024):
        cache.in_memory("plans", f"{make} {number}", make)
    print(int(Path("/proc/self/statm").read_text().split()[1]))
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc needs asking")
def test_the_memory_of_dropped_entries_goes_back_to_the_system(tmp_path):
    full, emptied = map(int, subprocess.check_output([sys.executable, "-c", FRAGMENTING, tmp_path]).split())
    assert (full - emptied) * resource.getpagesize() > 0.7 * 1024 * 4 * 50_000


def test_threads_build_an_item_once_and_do_not_wait_for_other_items():
    lru, built, other_done = Lru(4), [], threading.Event()

    def slow():
        built.append(other_done.wait(30))
        return "slow"

    with ThreadPoolExecutor(5) as pool:
        waiting = [pool.submit(lru.get, "slow", slow) for _ in range(4)]
        pool.submit(lru.get, "other", other_done.set)
    assert [each.result() for each in waiting] == ["slow"] * 4 and built == [True]


def test_a_failed_build_is_tried_again():
    lru = Lru(2)
    with pytest.raises(ZeroDivisionError):
        lru.get("key", lambda: 1 // 0)
    assert lru.get("key", lambda: 1) == 1


def test_memory_then_disk_then_build(tmp_path):
    assert fetch(tmp_path) == "built"
    assert Cache(tmp_path, "card", 0).get("plans", "key", pytest.fail, pytest.fail) == "built"
    assert fetch(tmp_path) == "stored"
    assert fetch(tmp_path, key="other") == fetch(tmp_path, environment="another card") == "built"


def test_the_cache_can_be_required(tmp_path, monkeypatch):
    fetch(tmp_path)
    monkeypatch.setenv("CGRAPH_REQUIRE_CACHE", "1")
    assert fetch(tmp_path) == "stored"
    with pytest.raises(cgraph.DeviceError, match="lacks one of the plans"):
        fetch(tmp_path, key="other")


def test_keys_tell_apart_whatever_changes_a_plan():
    def key(inputs="x: f16[2, 8, 9]", call="conv1d(x, 8, 3)", **options):
        return fingerprint(one_line(inputs, call, **options)._program.kernels[0].alternatives[0])

    assert key() == key(call='\n\nconv1d(x, 8, 3, name="other")', seed=1)
    variants = [key(), key("x: bf16[2, 8, 9]"), key("x: f32[2, 8, 9]"), key(precision="f32"), key("x: f16[3, 8, 9]")]
    options = ["stride=2", "dilation=2", "groups=2", "padding=[[1, 0]]", "padding=[[0, 1]]", 'algorithm="fft"']
    variants += [key(call=f"conv1d(x, 8, 3, {option})") for option in options]
    variants += [key(call=call) for call in ("relu(conv1d(x, 8, 3))", "tanh(conv1d(x, 8, 3))", "x * 2", "x * 3")]
    assert len(set(variants)) == len(variants)


@pytest.mark.parametrize("call", ["relu(conv1d(x, 8, 3))", "linear(x, 8)", "lstm(x, 8)", "x * 2"])
def test_no_step_has_the_key_of_one_in_another_type(call):
    def keys(dtype):
        kernels = one_line(f"x: {dtype}[2, 8, 16]", call)._program.kernels
        return {fingerprint(step) for kernel in kernels for each in kernel.alternatives for step in each.steps}

    assert keys("f16") and keys("f16").isdisjoint(keys("bf16"))


@pytest.mark.parametrize(
    "damage", [lambda d: d[:-1], lambda d: d[:9], lambda d: b"", lambda d: d[:-1] + b"?", bytes.upper]
)
def test_a_damaged_entry_is_rebuilt(damage, tmp_path):
    fetch(tmp_path)
    (path,) = entries(tmp_path)
    path.write_bytes(damage(path.read_bytes()))
    assert [fetch(tmp_path), fetch(tmp_path)] == ["built", "stored"]


def test_an_entry_under_another_name_is_not_believed(tmp_path):
    fetch(tmp_path, "a"), fetch(tmp_path, "b")
    first, second = entries(tmp_path)
    first.replace(second)
    assert [fetch(tmp_path, "a"), fetch(tmp_path, "b")] == ["built", "built"]


def test_a_stale_entry_is_rebuilt(tmp_path):
    def refuse(stored):
        raise Stale

    fetch(tmp_path)
    assert fetch(tmp_path, load=refuse) == "built"


def test_the_folder_is_private_and_what_others_could_write_is_ignored(tmp_path):
    folder = tmp_path / "new" / "cache"
    fetch(folder)
    assert {stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.rglob("*"))} == {0o700, 0o600}
    entries(folder)[0].chmod(0o666)
    assert fetch(folder) == "built"
    (folder / "plans").chmod(0o777)
    with pytest.warns(RuntimeWarning, match="other users"):
        fetch(folder, "other")


def test_the_disk_is_bounded_and_keeps_what_is_used(tmp_path, monkeypatch):
    monkeypatch.setitem(disk.LIMITS, "plans", 1 << 20)
    cache = DiskCache(tmp_path)
    cache.write("tuning", "winner", b"rare")
    for key in range(40):
        cache.write("plans", str(key), bytes(100_000))
        time.sleep(0.011)  # file times move in ticks
        assert cache.read("plans", "0") and cache.usage("plans")[1] <= 1 << 20
    assert [key for key in range(40) if cache.read("plans", str(key))] == [0, *range(32, 40)]
    assert cache.read("tuning", "winner") == b"rare"


def test_clearing_leaves_other_files(tmp_path):
    fetch(tmp_path)
    for path in (tmp_path / "notes.txt", tmp_path / "plans" / "notes.txt"):
        path.write_text("mine")
    DiskCache(tmp_path).clear()
    assert [path.read_text() for path in entries(tmp_path)] == ["mine", "mine"]


def test_the_option_comes_before_the_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CGRAPH_CACHE_DIR", str(tmp_path / "variable"))
    assert (cache_folder(tmp_path / "option").name, cache_folder().name) == ("option", "variable")
    monkeypatch.delenv("CGRAPH_CACHE_DIR")
    assert cache_folder() == tmp_path / "cgraph"


def fetches_with_warnings(folder):
    with warnings.catch_warnings(record=True, action="always") as caught:
        return [fetch(folder, key) for key in ("key", "a", "b")], [str(each.message) for each in caught]


def test_a_read_only_folder_still_serves(tmp_path, monkeypatch):
    fetch(tmp_path)

    def refuse(*_):  # permissions do not stop root
        raise OSError(30, "Read-only file system")

    monkeypatch.setattr(disk.tempfile, "mkstemp", refuse)
    monkeypatch.setattr(disk.os, "utime", refuse)
    results, (warning,) = fetches_with_warnings(tmp_path)
    assert results == ["stored", "built", "built"] and "Read-only" in warning


def test_a_file_in_the_place_of_the_folder(tmp_path):
    (tmp_path / "file").write_text("mine")
    results, (warning,) = fetches_with_warnings(tmp_path / "file")
    assert results == ["built"] * 3 and str(tmp_path / "file") in warning


def test_a_full_disk_leaves_nothing_behind(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20, limits[1]))
    try:
        results, messages = fetches_with_warnings(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert results == ["built"] * 3 and len(messages) == 1 and not entries(tmp_path)


def python(script, folder):
    head = "import os, signal, sys, pathlib; from cgraph.runtime.caches import disk\n"
    head += "cache = disk.DiskCache(pathlib.Path(sys.argv[1]))\n"
    return subprocess.Popen([sys.executable, "-W", "error", "-c", head + script, folder])


def test_a_writer_killed_half_way(tmp_path):
    cache = DiskCache(tmp_path)
    cache.write("plans", "key", b"old")
    script = """
import resource
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
cache.write("plans", "key", bytes(10000))"""
    assert python(script, tmp_path).wait() == -signal.SIGXFSZ
    assert cache.read("plans", "key") == b"old" and len(entries(tmp_path)) == 2
    cache.clear()
    assert not entries(tmp_path)


def test_eight_processes_writing_reading_and_evicting(tmp_path):
    script = """
disk.LIMITS["plans"] = 1 << 19
hits = 0
for turn in range(300):
    key = str(turn % 20)
    cache.write("plans", key, key.encode() * 9000)
    found = cache.read("plans", key)
    assert found in (None, key.encode() * 9000)
    hits += found is not None
    if turn % 97 == 0:
        cache.clear()
assert hits > 100"""
    assert [process.wait() for process in [python(script, tmp_path / "new") for _ in range(8)]] == [0] * 8


def test_winners_guide_nearby_shapes_and_outlive_the_process(tmp_path):
    small, large = Candidate("fused", (0, 4, 2, 1)), Candidate("generated")
    one, another = (TuningResults(Cache(tmp_path, "card", 0), "kernel") for _ in range(2))
    one.record((8, 100), small)
    another.record((8, 180), large)
    winners = TuningResults(Cache(tmp_path, "card", 0), "kernel")
    assert [winners.nearest(sizes) for sizes in [(8, 100), (9, 120), (8, 150), (16, 100), (8, 0)]] == [
        *[(small, True), (small, False), (large, False), None, None]
    ]
    assert TuningResults(Cache(tmp_path, "another card", 0), "kernel").nearest((8, 100)) is None


def test_newer_winners_stand_when_they_cannot_be_saved(tmp_path, monkeypatch):
    winners = TuningResults(Cache(tmp_path, "card", 0), "kernel")
    winners.record((1,), Candidate("old"))
    monkeypatch.setattr(DiskCache, "write", lambda *_: None)
    winners.record((1,), Candidate("new"))
    winners.record((100,), Candidate("other"))
    assert winners.nearest((1,)) == (Candidate("new"), True)


@pytest.mark.parametrize(
    ("reason", "lasting"),
    [
        ("CUDNN_STATUS_NOT_SUPPORTED; Reason: (CUDNN_STATUS_NOT_INITIALIZED == status)", True),
        ("CUDNN_STATUS_INTERNAL_ERROR_COMPILATION_FAILED", True),
        ("CUDNN_STATUS_INTERNAL_ERROR", False),
        ("cudnnRNNForward gives CUDNN_STATUS_EXECUTION_FAILED_CUBLAS", False),
    ],
)
def test_only_a_true_refusal_is_kept(reason, lasting):
    assert refusal(reason).lasting == lasting


@pytest.mark.parametrize(
    "status", ["NOT_SUPPORTED_RUNTIME_PREREQUISITE_MISSING", "ALLOC_FAILED", "SUBLIBRARY_LOADING_FAILED"]
)
def test_a_missing_library_or_memory_is_no_refusal(status):
    with pytest.raises(cgraph.DeviceError, match=status):
        refusal(f"CUDNN_STATUS_{status}")
