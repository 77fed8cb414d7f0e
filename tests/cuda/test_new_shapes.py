"""A call at a new shape takes kernels that are ready, and a shape that comes again gets its best plans."""

import random
import threading

import numpy as np
import pytest
from support import TOLERANCE, assert_close, normal, one_line, run_script

import cgraph
from cgraph.compiler.ir.sizes import CachingDims, evaluate, maximum, symbol
from cgraph.compiler.ir.trees import with_dims
from cgraph.runtime.caches import cache
from cgraph.runtime.caches.cache import BUILDS
from cgraph.runtime.cuda.device.background import Deferred, wait_for_background

INPUT = "x: f16[N, 128, T]"
BY_CUDNN = "x |> conv1d(256, 3) |> relu"
NETWORK = f"{BY_CUDNN} |> permute([2, 0, 1]) |> lstm(128, 2) |> linear(64) |> log_softmax(2)"


def checked_call(call, **options):
    """A model on the card, and a function that calls it at a size and checks the result."""
    model = one_line(INPUT, call, device="cuda", **options)
    reference = one_line(INPUT, call, weights=model.weights, precision="f32")

    def run(batch, length):
        x = normal(batch, 128, length).astype(np.float16)
        assert_close(result := model(x), reference(x), TOLERANCE["f16"], f"{batch}, {length}")
        return result

    return model, run


@pytest.fixture
def planned_by_cudnn(monkeypatch):
    """Grows by one for each plan of cuDNN's that is asked for."""
    from cgraph.runtime.cuda.plans.graphs import GraphBuilder

    asked, usual = [], GraphBuilder.cached
    monkeypatch.setattr(GraphBuilder, "cached", lambda *given: asked.append(1) or usual(*given))
    return asked


def test_work_is_done_once_by_whoever_is_first():
    threads = []
    early, late = (Deferred(lambda: threads.append(threading.current_thread()) or 7) for _ in range(2))
    assert late.result() == 7 and not early.is_ready
    early.start(), late.start(), wait_for_background()
    assert early.is_ready and (early.result(), late.result()) == (7, 7)
    assert [each is threading.current_thread() for each in threads] == [True, False]


def test_work_that_fails_in_the_background_fails_for_its_caller():
    (work := Deferred(lambda: 1 // 0)).start(), wait_for_background()
    assert work.is_ready
    with pytest.raises(ZeroDivisionError):
        work.result()


def test_work_that_gets_no_thread_is_left_to_its_caller(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    (work := Deferred(lambda: 7)).start()
    assert work.is_ready and work.result() == 7


def test_a_process_ends_once_the_work_that_has_begun_is_done():
    done = run_script("""
import os, time
from cgraph.runtime.cuda.device.background import Deferred
for _ in range(40):
    Deferred(lambda: (os.write(1, b"("), time.sleep(0.3), os.write(1, b")"))).start()
""")
    assert done.returncode == 0 and 0 < done.stdout.count("(") == done.stdout.count(")") < 40


def test_a_step_is_bound_as_any_tree_is():
    dims = {"N": 3, "T": 41}
    kernels = one_line(INPUT, NETWORK)._program.kernels
    assert [each.at(CachingDims(dims)) for each in kernels] == [with_dims(each, dims) for each in kernels]
    size = maximum(symbol("T") // 2 - symbol("N"), 5) * symbol("N")
    assert [evaluate(size, CachingDims(each)) for each in (dims, {"N": 9, "T": 2})] == [51, 45]


@pytest.mark.gpu
def test_traffic_waits_for_neither_nvrtc_nor_cudnn(tmp_path, monkeypatch, planned_by_cudnn):
    from cgraph.runtime.cuda.device import nvrtc

    _, run = checked_call(NETWORK, cache_dir=tmp_path)
    run(1, 20), run(2, 30), wait_for_background()
    compilers, usual, draw = [], nvrtc.compile_cubin, random.Random(0)
    monkeypatch.setattr(nvrtc, "compile_cubin", lambda *given: compilers.append(threading.get_ident()) or usual(*given))
    run(3, 25), planned_by_cudnn.clear()
    for length in draw.sample(range(3, 60), 24):
        run(draw.choice([1, 2, 5, 17, 70, 300]), length)
    wait_for_background()
    assert compilers and threading.get_ident() not in compilers and not planned_by_cudnn


@pytest.mark.gpu
@pytest.mark.parametrize("again", ["in a row", "often", "explained"])
def test_a_shape_that_comes_again_gets_its_best_plans(again, tmp_path, monkeypatch, planned_by_cudnn):
    monkeypatch.setattr("cgraph.runtime.cuda.shapes._PROVISIONAL_CALLS", 4)
    model, run = checked_call(BY_CUDNN, cache_dir=tmp_path)
    run(32, 500), run(32, 510), wait_for_background(), planned_by_cudnn.clear()
    for _ in range(3):
        run(32, 500), run(32, 520)
    assert not planned_by_cudnn
    if again == "explained":
        assert "runs as    cuDNN" in model.explain(N=32, T=520)
    else:
        run(32, 500 if again == "often" else 520), run(32, 520)
    assert len(planned_by_cudnn) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("option", [{"deterministic": True}, {"kernels": "cudnn"}, {"workspace_limit": 1 << 30}])
def test_some_options_allow_no_stand_in(option, tmp_path, planned_by_cudnn):
    _, run = checked_call(BY_CUDNN, cache_dir=tmp_path, **option)
    run(32, 500), run(32, 510), wait_for_background()
    assert np.array_equal(run(32, 520), run(32, 520)) and len(planned_by_cudnn) >= 3


@pytest.mark.gpu
def test_a_provisional_shape_can_be_captured_by_its_caller(tmp_path):
    import cupy

    model, run = checked_call(BY_CUDNN, cache_dir=tmp_path)
    run(32, 500), run(32, 510), wait_for_background()
    expected, x = run(32, 520), cupy.asarray(normal(32, 128, 520).astype(np.float16))
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        result = model(x)
        stream.end_capture().launch(stream)
        assert np.array_equal(result.get(), expected)


@pytest.mark.gpu
def test_the_same_calls_need_only_the_cache_in_a_later_process(tmp_path, monkeypatch):
    sizes = [(1, 20), (70, 30), (300, 9), (2, 50), (2, 50), (17, 17)]
    for required in "01":
        monkeypatch.setenv("CGRAPH_REQUIRE_CACHE", required)
        for kind in cache._MEMORY.values():
            kind.clear()
        before, (_, run) = BUILDS.copy(), checked_call(NETWORK, cache_dir=tmp_path)
        for size in sizes:
            run(*size)
    assert before == BUILDS
    with pytest.raises(cgraph.DeviceError, match="CGRAPH_REQUIRE_CACHE"):
        run(200, 400), run(200, 400)
