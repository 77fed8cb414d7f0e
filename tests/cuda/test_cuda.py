"""The CUDA back end: replay, fallbacks, and arrays that stay on the GPU."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import EXAMPLES, TOLERANCE, assert_close, normal, one_line

import cgraph

pytestmark = pytest.mark.gpu

INPUT = "x: f32[N, 8, T]"
NETWORK = 'x |> conv1d(16, 3, padding=1) |> relu |> rearrange("n c t -> t n c") |> lstm(16) |> log_softmax(dim=-1)'


@pytest.fixture
def models():
    return one_line(INPUT, NETWORK, device="cuda", precision="f32"), one_line(INPUT, NETWORK, precision="f64")


@pytest.fixture
def cupy():
    import cupy

    return cupy


def test_a_repeated_shape_is_one_graph_replay(models, monkeypatch):
    model, reference = models
    inputs = [normal(2, 8, 9, seed=seed) for seed in range(4)]
    results = [model(x) for x in inputs[:2]]
    monkeypatch.setattr(
        model._backend._shapes.executable({"N": 2, "T": 9}),
        "launch",
        lambda *_: pytest.fail("the kernels were launched one by one"),
    )
    results += [model(x) for x in inputs[2:]]
    for x, result in zip(inputs, results):
        assert_close(result, reference(x), 1e-5)


def test_only_tensors_that_the_card_can_read_as_they_are_take_the_shortcut(monkeypatch):
    model, x = one_line("x: f32[N, N], b: f32[N]", "x + b", device="cuda"), torch.randn(8, 8, device="cuda")
    with monkeypatch.context() as patch:
        patch.setattr(model._backend, "run", lambda *_: pytest.fail("it took the long way"))
        for row in [*x, *x]:
            assert torch.equal(model(x, row), x + row)
        with pytest.raises(cgraph.InputError, match="the input `b` must be"):
            model(x, x[0, :7])
    for other in (x.T, x.double(), x.cpu(), x._neg_view()):
        assert torch.equal(model(other, x[0]), other.float().cuda() + x[0])
    for wrong in ((x,), (x, x[0], x), (x.to_sparse(), x[0]), (x, x[0] > 0)):
        with pytest.raises(cgraph.InputError):
            model(*wrong)


def test_shapes_can_grow_and_return(models):
    model, reference = models
    for seed, (batch, length) in enumerate([(1, 5), (1, 5), (1, 5), (9, 300), (1, 5), (9, 300), (1, 5), (3, 1)]):
        x = normal(batch, 8, length, seed=seed)
        assert_close(model(x), reference(x), 1e-5)


def test_threads_can_share_a_model(models):
    model, reference = models
    inputs = [normal(1 + seed % 3, 8, 9, seed=seed) for seed in range(40)]
    with ThreadPoolExecutor(4) as pool:
        for x, result in zip(inputs, pool.map(model, inputs)):
            assert_close(result, reference(x), 1e-5)


def test_cupy_in_gives_cupy_out(models, cupy):
    model, reference = models
    x = normal(4, 8, 20).astype(np.float64)
    results = [model(cupy.asarray(x * k)[::2, :, 1::2]) for k in (1, 2, 3)]
    for k, result in enumerate(results, start=1):
        assert isinstance(result, cupy.ndarray)
        assert_close(result.get(), reference(x[::2, :, 1::2] * k), 1e-5)


def test_cupy_input_is_read_after_the_work_on_its_stream(models, cupy):
    model, reference = models
    x = normal(2, 8, 9)
    source = "long long start = clock64(); while (clock64() - start < 50000000); y = x"
    slow_copy = cupy.ElementwiseKernel("T x", "T y", source, "slow_copy")
    for k in (1, 2, 3):
        with cupy.cuda.Stream(non_blocking=True):
            late = slow_copy(cupy.asarray(x * k), cupy.zeros(x.shape, x.dtype))
            assert_close(model(late).get(), reference(x * k), 1e-5)


@pytest.mark.parametrize("precision", ["f16", "bf16"])
def test_cupy_halves(precision, cupy):
    result = one_line("x: f32[N]", "x * 2", device="cuda", precision=precision)(cupy.arange(4, dtype=cupy.float32))
    assert result.get().astype(float).tolist() == [0, 2, 4, 6]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="this PyTorch has no CUDA")
def test_torch_input_is_read_after_the_work_on_its_stream(models):
    model, reference = models
    x = normal(2, 8, 9)
    source, side = torch.from_numpy(x).cuda(), torch.cuda.Stream()
    torch.cuda.synchronize()
    for k in (1, 2, 3):
        with torch.cuda.stream(side):
            late = torch.zeros_like(source)
            torch.cuda._sleep(50_000_000)
            result = model(late.add_(source * k))
            assert result.is_cuda
            assert_close(result.cpu(), reference(x * k), 1e-5)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="this PyTorch has no CUDA")
def test_inputs_of_three_libraries_on_two_streams(cupy):
    model = one_line("a: f32[4], b: f32[4], c: f32[4]", "a + b + c", device="cuda")
    for k in (1, 2, 3):
        with cupy.cuda.Stream(non_blocking=True), torch.cuda.stream(torch.cuda.Stream()):
            late = torch.zeros(4, device="cuda")
            torch.cuda._sleep(50_000_000)
            assert model(cupy.ones(4), late.add_(k), np.ones(4)).get().tolist() == [k + 2] * 4


def test_jax_in_gives_jax_out(models, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax, (model, reference), x = pytest.importorskip("jax"), models, normal(2, 8, 9)
    result = model(jax.numpy.asarray(x))
    assert isinstance(result, jax.Array)
    assert_close(result, reference(x), 1e-5)


def test_recurrent_weights_may_be_inputs():
    inputs, call = "x: f32[5, 2, 3], a: f32[16, 3], b: f32[16, 4]", "lstm(x, 4, weight=[a, b])"
    model, reference = (one_line(inputs, call, device=device, precision="f32") for device in ("cuda", "cpu"))
    for seed in range(3):
        arrays = normal(5, 2, 3), normal(16, 3, seed=seed), normal(16, 4, seed=seed)
        assert_close(model(*arrays), reference(*arrays), 1e-5)


@pytest.mark.parametrize("cell", ["lstm", "gru", "rnn"])
@pytest.mark.parametrize("precision", ["f16", "f32", None])
@pytest.mark.parametrize(("hidden", "batch"), [(37, 1), (128, 3), (128, 70), (200, 17), (384, 16), (1024, 2)])
def test_each_rnn_algorithm_is_right(cell, precision, hidden, batch):
    source = f"""graph g(x: f32[12, {batch}, 40], h: f32[2, {batch}, {hidden}]) -> (y, last) {{
        y, last{", _" * (cell == "lstm")} = {cell}(x, {hidden}, bidirectional=true, h=h)
    }}"""
    model = cgraph.compile_source(source, seed=0, device="cuda", precision=precision, rnn="cudnn")
    reference = cgraph.compile_source(source, weights=model.weights, device="cpu", precision="f64")
    inputs = normal(12, batch, 40), normal(2, batch, hidden)
    for _ in range(3):
        for result, expected in zip(model(*inputs), reference(*inputs)):
            assert_close(result, expected, TOLERANCE[precision], model.explain())


@pytest.mark.parametrize("algorithm", ["gemm", "winograd", "fft"])
def test_an_algorithm_preference_is_met(algorithm):
    call = f'x |> conv2d(32, 3, padding=1, algorithm="{algorithm}") |> relu'
    model, x = one_line("x: f32[4, 32, 16, 16]", call, device="cuda", precision="f32"), normal(4, 32, 16, 16)
    assert f'algorithm="{algorithm}" is met' in model.explain()
    assert_close(model(x), one_line("x: f64[4, 32, 16, 16]", call)(x), 1e-4)


def test_explain_says_when_a_preference_cannot_be_met():
    model = one_line("x: f16[1, 8, 40, 40]", 'conv2d(x, 8, 7, stride=3, algorithm="winograd")', device="cuda")
    assert 'algorithm="winograd" could not be met' in model.explain()


def test_explain_says_when_cudnn_has_no_plan():
    report = one_line("a: f32[3, K], b: f32[K, 2]", "matmul(a, b)", device="cuda").explain(K=0)
    assert "generated linear_kernel" in report and "no plan" in report


def test_a_card_that_is_not_there():
    with pytest.raises(cgraph.DeviceError, match="no cuda:99"):
        one_line("x: f32[1]", "x", device="cuda:99")


def test_it_runs_without_pytorch():
    script = f"""
import sys, numpy, cgraph
model = cgraph.compile({str(EXAMPLES / "keyword.cgraph")!r}, seed=0, precision="f16")
assert model.device.startswith("cuda") and numpy.isfinite(model(numpy.ones((1, 80, 9)))).all()
assert "no plan" not in model.explain(N=1, T=9), model.explain(N=1, T=9)
"""
    subprocess.run([sys.executable, "-c", f"import sys; sys.modules['torch'] = None\n{script}"], check=True)


@pytest.mark.parametrize("outputs", ["y = x * 2  z = y + 1", "y = x  z = x * 3", "y = x * 2  z = slice(y, 0, 1)"])
def test_arrays_at_recurring_addresses_are_used_in_place(outputs, cupy, monkeypatch):
    source = f"graph g(x: f32[4, N]) -> (y, z) {{ {outputs} }}"
    model, reference = (cgraph.compile_source(source, device=device) for device in ("cuda", "cpu"))
    x, kept = cupy.empty((4, 1 << 6), np.float32), []
    for call in range(8):
        if call == 5 and outputs.endswith("+ 1"):
            monkeypatch.setattr("cgraph.runtime.cuda.context.copy_async", lambda *_: pytest.fail("it made a copy"))
        x.set(normal(*x.shape, seed=call))
        assert all(map(np.array_equal, [result.get() for result in model(x)], reference(x.get())))
    monkeypatch.undo()
    for k in range(3):
        x.fill(k)
        kept.append((model(x), reference(x.get())))
    assert all(np.array_equal(result.get(), wanted) for pair in kept for result, wanted in zip(*pair))


def test_only_the_arrays_that_move_are_copied(cupy, monkeypatch):
    model = one_line("x: f32[N], b: f32[N]", "x + b", device="cuda")
    rows, b, copies = cupy.asarray(normal(60, 64)), cupy.asarray(normal(64, seed=1)), []
    from cgraph.runtime.cuda import context

    copy = context.copy_async
    monkeypatch.setattr(context, "copy_async", lambda *arguments: copies.append(copy(*arguments)))
    for row in [*rows, *rows[:9], *rows[:9], *rows]:  # the repeats use up the spare captures
        copies.clear()
        assert np.array_equal(model(row, b).get(), row.get() + b.get())
    assert len(copies) == 1
