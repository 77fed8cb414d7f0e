"""A model shares its GPU with other libraries' graphs, streams and allocators, and survives Ctrl-C."""

import gc
import signal
import sys
import time
from collections import defaultdict

import numpy as np
import pytest
from support import TOLERANCE, assert_close, normal, one_line, run_script

import cgraph

gpu = pytest.mark.gpu
SEQUENCE = "x: f32[T, N, 16]"
NETWORKS = {
    "cuDNN graph": ('x |> permute([1, 2, 0]) |> conv1d(32, 3, algorithm="gemm") |> relu |> softmax(1)', "auto"),
    "resident": ("x |> gru(64) |> linear(5)", "auto"),
    "whole card": ("x |> lstm(1024)", "resident"),
    "cuDNN RNN": ("x |> lstm(48, 2, bidirectional=true)", "cudnn"),
    "view": ("flip(x, 0)", "auto"),
}


def pair(call, rnn="auto", inputs=SEQUENCE):
    return one_line(inputs, call, device="cuda", rnn=rnn, seed=0), one_line(inputs, call, seed=0)


class TorchCapture:
    def __init__(self):
        self.torch = pytest.importorskip("torch")

    def array(self, host):
        return self.torch.tensor(host, device="cuda")

    def capture(self, work):
        graph = self.torch.cuda.CUDAGraph()
        with self.torch.cuda.graph(graph):
            result = work()
        return graph.replay, result

    def read(self, array):
        return array.cpu().numpy()


class CupyCapture:
    def __init__(self):
        self.cupy = pytest.importorskip("cupy")

    def array(self, host):
        return self.cupy.asarray(host)

    def capture(self, work):
        with self.cupy.cuda.Stream() as stream:
            stream.begin_capture()
            result = work()
            return stream.end_capture().launch, result

    def read(self, array):
        return array.get()


@pytest.fixture(params=[TorchCapture, CupyCapture])
def library(request):
    return request.param()


@gpu
@pytest.mark.parametrize("name", NETWORKS)
def test_a_warm_call_becomes_part_of_the_callers_graph(name, library):
    (model, reference), x = pair(*NETWORKS[name]), library.array(normal(9, 2, 16))
    model(x)
    replay, y = library.capture(lambda: model(x) * 2)
    for seed in range(1, 4):
        x[...] = library.array(normal(9, 2, 16, seed=seed))
        replay()
        larger = normal(20 * seed, 3, 16)  # which moves the model's own arena
        assert_close(model(larger), reference(larger), TOLERANCE[None])
        assert_close(library.read(y), 2 * reference(normal(9, 2, 16, seed=seed)), TOLERANCE[None])


@gpu
def test_a_graph_keeps_what_it_uses_until_it_is_gone(library):
    from cgraph.runtime.cuda.device.capture import release_unused
    from cgraph.runtime.cuda.device.memory import Memory

    def held():
        gc.collect()
        time.sleep(0.2)  # the driver reports a graph's end from another thread
        release_unused()
        gc.collect()
        return Memory.held

    before, models, x = held(), [*pair(*NETWORKS["resident"])], library.array(normal(9, 2, 16))
    models[0](x)
    replay, y = library.capture(lambda: models[0](x))
    del models[0]
    assert held() > before
    replay()
    assert_close(library.read(y), models[0](normal(9, 2, 16)), TOLERANCE[None])
    del replay
    assert held() == before


@gpu
def test_capturing_again_and_again_takes_no_more_memory():
    library, model = CupyCapture(), pair("flip(x, 0)")[0]
    x, used = library.array(normal(900, 20, 16)), []
    model(x)
    for _ in range(6):
        library.capture(lambda: model(x))
        time.sleep(0.1)
        used.append(library.cupy.get_default_memory_pool().used_bytes())
    assert used[-1] == used[1]


@gpu
def test_what_cannot_be_captured_is_an_error_that_spoils_nothing(library):
    (model, reference), host = pair("gru(x, 8)"), normal(9, 2, 16)
    x, other, stream = library.array(host), library.array(host[:5]), model.stream("T")
    integers = library.array(host.astype(np.int32))
    model(x), stream.push(x)
    refusals = [
        (lambda: model(other), "call the model once at this shape first"),
        (lambda: model(host), "must be a GPU array"),
        (lambda: model(integers), "being captured"),
        (lambda: stream.push(x), "cannot be pushed"),
        (lambda: model.tune(T=9, N=2), "cannot be tuned"),
        (lambda: pair("gru(x, 8)"), "cannot be compiled"),
    ]

    def work():
        for refused, message in refusals:
            with pytest.raises(cgraph.Error, match=message):
                refused()
        return model(x)

    replay, y = library.capture(work)
    replay()
    assert_close(library.read(y), reference(host), TOLERANCE[None])
    assert_close(library.read(model(other)), reference(host[:5]), TOLERANCE[None])


@gpu
@pytest.mark.parametrize("name", ["cuDNN graph", "cuDNN RNN"])
def test_a_shape_that_was_planned_but_never_run_can_be_captured(name, library, monkeypatch):
    (model, reference), x = pair(*NETWORKS[name]), library.array(normal(9, 2, 16))
    model.explain(T=9, N=2)
    monkeypatch.setattr("cgraph.runtime.cuda.device.handles._idle", defaultdict(list))  # so it makes a handle too
    replay, y = library.capture(lambda: model(x))
    replay()
    assert_close(library.read(y), reference(normal(9, 2, 16)), TOLERANCE[None])


PADDED = "x: f32[N, T, 16], n: i32[N]", "with_lengths(x, n, 1) |> gru(8, batch_first=true, reverse=true)"
INDEXED = "x: f32[N, T, 16], n: i32[N]", "index_select(x, 1, n)"


@gpu
@pytest.mark.parametrize("network", [PADDED, INDEXED], ids=["lengths", "indices"])
def test_lengths_and_indices_can_change_between_replays(network, library):
    (model, reference), host = pair(network[1], inputs=network[0]), normal(2, 9, 16)
    x, n = library.array(host), library.array(np.int32([8, 8]))
    model(x, n)
    replay, y = library.capture(lambda: model(x, n))
    for numbers in ([3, 8], [7, 0]):
        n[...] = library.array(np.int32(numbers))
        replay()
        assert_close(library.read(y), reference(host, numbers), TOLERANCE[None])


A_BAD_REPLAY = """
import numpy, test_sharing as t
library, (inputs, call) = t.CupyCapture(), t.{}
model, x, n = t.pair(call, inputs=inputs)[0], library.array(t.normal(2, 9, 16)), library.array(numpy.int32([8, 8]))
model(x, n)
replay, y = library.capture(lambda: model(x, n))
n[1] = 10
replay()
library.read(y)
"""


@gpu
@pytest.mark.parametrize("network", ["PADDED", "INDEXED"])
def test_a_bad_length_or_index_fails_the_replay(network):
    done = run_script(A_BAD_REPLAY.format(network))
    assert "cudaErrorAssert" in done.stderr and "cgraph: a length or an index" in done.stderr, done.stderr[-3000:]


def test_the_checks_of_lengths_as_a_graph():
    inputs = "x: f32[N, T], n: i32[N], m: i32[N]"
    model = one_line(inputs, "with_lengths(x, n, 1) + with_lengths(x, m // 2, 1)")
    model._checks_on_card.run([normal(2, 5), np.int32([5, 0]), np.int32([11, 0])], {"N": 2, "T": 5})
    for n, m in [(6, 12), (-1, -2), (3, 8)]:
        arrays = [normal(2, 5), np.int32([5, n]), np.int32([10, m])]
        for run in (model, lambda *arrays: model._checks_on_card.run(arrays, {"N": 2, "T": 5})):
            with pytest.raises(cgraph.InputError):
                run(*arrays)


def green_stream(multiprocessors):
    """A stream that has only so many of the card's multiprocessors."""
    import cupy
    from cuda.bindings import driver

    def call(function, *arguments):
        status, *results = function(*arguments)
        assert status == driver.CUresult.CUDA_SUCCESS
        return results[0]

    cupy.zeros(1)
    card = call(driver.cuDeviceGet, 0)
    whole = call(driver.cuDeviceGetDevResource, card, driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM)
    part = call(driver.cuDevSmResourceSplitByCount, 1, whole, 0, multiprocessors)[0]
    flags = driver.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
    context = call(driver.cuGreenCtxCreate, call(driver.cuDevResourceGenerateDesc, [part], 1), card, flags)
    stream = call(driver.cuGreenCtxStreamCreate, context, driver.CUstream_flags.CU_STREAM_NON_BLOCKING, 0)
    return cupy.cuda.ExternalStream(int(stream))


@gpu
@pytest.mark.parametrize(("hidden", "warm"), [(1024, False), (1024, True), (512, False)])
def test_a_launch_that_the_driver_refuses_takes_the_next_alternative(hidden, warm):
    import cupy

    (model, reference), x = pair(f"lstm(x, {hidden})"), normal(9, 2, 16)
    assert "runs as    resident kernel" in model.explain(T=9, N=2)
    for _ in range(3 * warm):
        model(x)
    with green_stream(8):
        for _ in range(3):
            assert_close(model(cupy.asarray(x)).get(), reference(x), TOLERANCE[None])
    assert_close(model(x), reference(x), TOLERANCE[None])


@gpu
def test_a_forced_kernel_that_one_stream_refuses_still_runs_on_others():
    import cupy

    (model, reference), x = pair(*NETWORKS["whole card"]), normal(9, 2, 16)
    with green_stream(8), pytest.raises(cgraph.DeviceError, match="whole card"):
        model(cupy.asarray(x))
    assert_close(model(x), reference(x), TOLERANCE[None])


@gpu
def test_a_jax_result_is_not_overwritten_while_jax_has_yet_to_read_it():
    jax = pytest.importorskip("jax")
    model = one_line("x: f32[N]", "x + 1", device="cuda")

    @jax.jit
    def after_a_while(y, matrix):
        for _ in range(30):
            matrix = jax.numpy.tanh(matrix @ matrix)
        return y + matrix[0, 0]

    a, b, matrix = jax.numpy.zeros(1 << 16), jax.numpy.ones(1 << 16), jax.numpy.zeros((4096, 4096))
    for _ in range(5):
        z = after_a_while(model(a), matrix)
        model(b)
        assert np.all(np.asarray(z) == 1)


def interrupted(work, moment):
    """Whether Ctrl-C came, at the `moment`th of the places where Python looks for it: around calls."""
    waiting = iter(range(moment))

    def count(frame, event, _):
        if event in ("call", "c_return") and frame.f_code is not interrupted.__code__ and next(waiting, None) is None:
            raise KeyboardInterrupt

    gc.disable()  # a finaliser would swallow it
    try:
        sys.setprofile(count)
        return False, work()
    except KeyboardInterrupt:
        return True, None
    finally:
        sys.setprofile(None)
        gc.enable()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_push_that_is_interrupted_anywhere_can_be_repeated(device):
    model = one_line(
        "x: f32[N, 2, T]", "x |> conv1d(2, 2, padding=1) |> permute([2, 0, 1]) |> rnn(2)", device=device, seed=0
    )
    x, stream, pieces, moment = normal(1, 2, 4000), model.stream("T"), [], 0
    pieces += [stream.push(x[:, :, t, None]) for t in range(4)]
    while True:
        chunk = x[:, :, len(pieces), None]
        stopped, piece = interrupted(lambda chunk=chunk: stream.push(chunk), moment)
        pieces.append(stream.push(chunk) if stopped else piece)
        moment += 1 if device == "cuda" else 3
        if not stopped and moment > 100 and len(pieces) > 30:
            break
    assert_close(np.concatenate([*pieces, stream.flush()]), model(x[:, :, : len(pieces)]), TOLERANCE[None])


@gpu
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("name", ["whole card", "cuDNN RNN"])
def test_a_call_works_after_any_interrupt(name):
    """Real signals, since Python's hooks do not see into CuPy. New lengths keep it planning and capturing too."""
    import cupy

    (model, reference), x, rng = pair(*NETWORKS[name]), normal(60, 2, 16), np.random.default_rng(0)
    given, expected, interrupts = cupy.asarray(x), reference(x[:3]), 0
    model(given)
    usual = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for round in range(600):
            try:
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 1e-3))
                for _ in range(100):
                    model(given[: 3 + round // 12])
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                interrupts += 1
    finally:
        signal.signal(signal.SIGALRM, usual)
    assert interrupts > 300 and gc.isenabled()
    assert_close(model(x[:3]), expected, TOLERANCE[None])
