"""Plans are built once, tuning is safe, and memory stays bounded."""

import gc
import multiprocessing
import random
import re
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from soak import memory_in_use, soak
from support import EXAMPLES, TOLERANCE, assert_close, command, normal, one_line

import cgraph
from cgraph.runtime.caches.cache import BUILDS

pytestmark = pytest.mark.gpu

INPUT = "x: f16[N, 16, T]"
NETWORK = 'x |> conv1d(32, 3, padding=1) |> softplus |> rearrange("n c t -> t n c") |> gru(32) |> linear(8)'


def pair(inputs=INPUT, call=NETWORK, **options):
    model = one_line(inputs, call, device="cuda", **options)
    return model, one_line(inputs, call, weights=model.weights, precision="f32")


def halves(*shape, seed=0):
    return normal(*shape, seed=seed).astype(np.float16)


def test_a_second_round_of_shapes_builds_nothing(tmp_path):
    draw, options = random.Random(0), {"precision": "f16", "device": "cuda", "cache_dir": tmp_path}
    options["deterministic"] = True  # so that no shape takes a stand-in
    images = [halves(draw.randint(1, 8), 1, 32, draw.randint(90, 480)) for _ in range(16)]
    model, before = cgraph.compile(EXAMPLES / "ocr.cgraph", seed=0, **options), BUILDS.copy()
    first, built = [model(image) for image in images], BUILDS.copy()
    assert built["plans"] - before["plans"] > 16
    for again in (model, cgraph.compile(EXAMPLES / "ocr.cgraph", seed=0, **options)):
        assert all(np.array_equal(again(image), result) for image, result in zip(images, first))
    assert built == BUILDS


@pytest.mark.parametrize("precision", ["f16", None])
@pytest.mark.parametrize(
    "call",
    ["x |> conv1d(32, 5, stride=2, padding=2) |> softplus", "x |> permute([2, 0, 1]) |> linear(24) |> gelu |> add(1)"],
)
@pytest.mark.usefixtures("without_tiled")
def test_kernels_shared_between_shapes_are_right_at_each(call, precision):
    model, reference = pair("x: f32[N, 16, T]", call, precision=precision)
    for batch, length in [(4, 64), (1, 1), (3, 37), (64, 512), (1, 2), (2, 1001), (129, 7), (4, 64)]:
        x = halves(batch, 16, length)
        assert_close(model(x), reference(x), TOLERANCE[precision], f"{batch}, {length}")


@pytest.mark.usefixtures("without_tiled")
def test_a_new_length_goes_through_the_kernel_cache_on_disk(tmp_path):
    from cgraph.runtime.caches import cache

    call = "x |> conv1d(32, 3) |> softplus"
    pair(call=call, cache_dir=tmp_path)[0](halves(2, 16, 50))
    (saved,) = (path for path in tmp_path.glob("kernels/*") if b"\x7fELF" not in path.read_bytes()[:40])
    before = saved.stat()
    cache._MEMORY["kernels"].clear()
    model, reference = pair(call=call, cache_dir=tmp_path)
    assert_close(model(halves(2, 16, 51)), reference(halves(2, 16, 51)), TOLERANCE["f16"])
    assert "fused" in model.explain(N=2, T=51) and before.st_size > 10_000
    assert saved.stat().st_ino == before.st_ino, "it was written again, so something was compiled"


def growth_over_thousands_of_lengths():
    """The bytes that the host, the card and cgraph's own blocks gain once every cache is full."""
    from cgraph.runtime.cuda.device.memory import Memory

    call = 'x |> conv1d(8, 3, padding="causal", algorithm="gemm") |> relu |> conv1d(8, 1)'
    model, reference = pair("x: f16[1, 8, T]", call)
    x, lengths = halves(1, 8, 5000), random.Random(0).sample(range(1, 5001), 5000)
    expected = reference(x)

    def run(length):
        for _ in range(1 + (length % 4 == 0)):  # some are captured
            assert np.abs(model(x[:, :, :length]) - expected[:, :, :length]).max() < 0.01

    gc.collect()
    at_start = Memory.peak = Memory.held
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run, lengths[:1500]))  # fills every cache
        settled = memory_in_use()
        list(pool.map(run, lengths[1500:]))
    return *np.subtract(memory_in_use(), settled), Memory.peak - at_start


def test_thousands_of_lengths_over_four_threads_stay_within_one_bound():
    # In a new process, since how many pages a heap touches depends on what earlier tests have left in it.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        host, card, own = process.submit(growth_over_thousands_of_lengths).result()
    assert host < 100 << 20 and card < 32 << 20 and own < 16 << 20


def test_eight_threads_at_mixed_shapes_get_only_right_results():
    *_, (calls, wrong, _, _) = soak(4000, 8)
    assert (calls, wrong) == (4000, 0)


SECOND_PROCESS = """
import sys, numpy, cgraph
from cgraph.runtime.caches.cache import BUILDS
source = '''graph g(x: f16[N, 16, T]) -> (y) {
  y = x |> conv1d(16, 3) |> conv1d(16, 3, algorithm="gemm") |> tanh |> conv1d(16, 3, groups=16, algorithm="gemm")
    |> softplus |> conv1d(16, 3, groups=16) |> relu |> permute([2, 0, 1]) |> lstm(16)
}'''
x = numpy.random.default_rng(0).standard_normal((2, 16, 40))
model = cgraph.compile_source(source, seed=0, device="cuda", cache_dir=sys.argv[1])
assert abs(model(x) - cgraph.compile_source(source, seed=0, device="cpu")(x)).max() < 0.005
print(BUILDS.total(), model(x).tobytes().hex())
assert "runs as    cuDNN conv_fprop, fused" in model.explain(N=2, T=40)
"""


def in_a_new_process(folder):
    done = subprocess.run(
        [sys.executable, "-W", "always:cannot", "-c", SECOND_PROCESS, folder], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    builds, bits = done.stdout.split()
    return int(builds), bits, done.stderr.count("cannot write")


def test_a_second_process_builds_nothing_and_mends_what_is_damaged(tmp_path):
    with ThreadPoolExecutor(3) as pool:
        (builds, bits, warned), *others = sorted(pool.map(in_a_new_process, [tmp_path] * 3), reverse=True)
    assert builds > 0 and not warned and all(other[1:] == (bits, 0) for other in others)
    assert in_a_new_process(tmp_path) == (0, bits, 0)
    for path in filter(Path.is_file, tmp_path.rglob("*")):
        path.write_bytes(path.read_bytes()[:-3])
    assert in_a_new_process(tmp_path)[0] >= builds


def test_a_folder_that_cannot_be_written_costs_one_warning(tmp_path):
    (tmp_path / "file").touch()
    assert in_a_new_process(tmp_path / "file" / "cache")[2] == 1


@pytest.mark.usefixtures("without_tiled")
def test_a_whole_entry_that_cudnn_rejects_is_rebuilt(tmp_path, monkeypatch):
    from cgraph.runtime.caches import cache

    x, call = halves(2, 16, 9), "relu(conv1d(x, 8, 3))"
    expected, read = pair(call=call, cache_dir=tmp_path)[0](x), cache.Cache.read
    for kind in ("plans", "kernels"):
        cache._MEMORY[kind].clear()
    monkeypatch.setattr(
        cache.Cache, "read", lambda *key: (data := read(*key)) and data[:-500] + bytes(9) if key[1] == "plans" else None
    )
    before = BUILDS["plans"]
    assert np.array_equal(pair(call=call, cache_dir=tmp_path)[0](x), expected) and BUILDS["plans"] > before


def test_running_out_of_memory_gives_the_sizes_and_the_model_lives_on():
    import cupy

    model = one_line("x: f32[N]", "matmul(unsqueeze(x, 1), unsqueeze(x, 0)) |> softmax(1) |> sum(1)", device="cuda")
    for array in (np, cupy):
        assert np.allclose(model(array.ones(3)), 1) and np.allclose(model(array.ones(3)), 1)
        with pytest.raises(
            cgraph.DeviceError, match=r"N = 1000000: cannot allocate 8,00\S+ bytes with \S+ of \S+ free"
        ):
            model(array.ones(1_000_000))
    assert np.allclose(model(np.ones(3)), 1) and np.allclose(model(np.ones(5)), 1)


def test_a_deleted_model_gives_its_memory_back():
    from cgraph.runtime.cuda.device.memory import Memory

    gc.collect()
    before, (model, _) = Memory.held, pair()
    model(halves(2, 16, 9))
    assert Memory.held > before
    del model
    gc.collect()
    assert Memory.held == before


def test_threads_on_their_own_streams_with_persistent_kernels():
    import cupy

    model, reference = pair("x: f16[T, 4, 512]", "lstm(x, 512)", rnn="cudnn")
    assert "persist_static" in model.explain(T=50)

    def work(seed):
        x = halves(50, 4, 512, seed=seed)
        with cupy.cuda.Stream(non_blocking=True):
            misaligned = cupy.asarray(np.concatenate([x.ravel()[:1], x.ravel()]))[1:].reshape(x.shape)
            results = [result.get() for result in [model(misaligned) for _ in range(20)]]
        return (
            all(np.array_equal(results[0], result) for result in results)
            and abs(results[0] - reference(x)).max() < 0.01
        )

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(8)))


def test_tuning_is_remembered_and_guides_nearby_shapes(tmp_path, capsys):
    from cgraph.runtime.caches import cache

    model, reference = pair(cache_dir=tmp_path)
    assert "tuning" not in model.explain(N=4, T=200)
    report = model.tune(N=4, T=200)
    assert "tuning" in capsys.readouterr().err and "wrong" not in report
    assert [int(count) > 3 for count in re.findall(r"the best of (\d+)", report)] == [True] * 4
    cache._MEMORY["tuning"].clear()
    for each in (model, pair(cache_dir=tmp_path)[0]):
        for length, origin in [(200, "tuning"), (230, "tuning at a nearby shape"), (20, "heuristics")]:
            assert each.explain(N=4, T=length).count(f"chosen by  {origin}\n") == 3
            assert_close(each(halves(4, 16, length)), reference(halves(4, 16, length)), TOLERANCE["f16"])


@pytest.mark.usefixtures("without_tiled")
def test_tuning_drops_a_candidate_that_is_wrong(tmp_path, monkeypatch):
    from cgraph.compiler.ops.pointwise import FORMULAS

    # A planted fault: the fused form, which is the untuned choice, skips the activation.
    monkeypatch.setitem(vars(FORMULAS["tanh"]), "cudnn", lambda input: input)
    model, reference = pair(call="x |> conv1d(32, 3) |> tanh", cache_dir=tmp_path)
    x = halves(4, 16, 99)
    assert abs(model(x) - reference(x)).max() > 0.1
    assert "dropped for a wrong result: cuDNN conv_fprop, fused" in model.tune(N=4, T=99)
    assert_close(model(x), reference(x), TOLERANCE["f16"])


def test_tuning_keeps_to_the_algorithm_and_the_workspace_limit(tmp_path):
    model, _ = pair("x: f32[4, 32, 16, 16]", 'conv2d(x, 32, 3, algorithm="fft")', precision="f32", cache_dir=tmp_path)
    assert "by fft" in model.tune() and '"fft" is met' in model.explain()
    model, reference = pair(call='conv1d(x, 32, 9, algorithm="fft")', workspace_limit=0, cache_dir=tmp_path)
    model.tune(N=4, T=99)
    assert re.findall(r"workspace  (\S+)", model.explain(N=4, T=99)) == ["0", "0"]
    assert_close(model(halves(4, 16, 99)), reference(halves(4, 16, 99)), TOLERANCE["f16"])


def test_a_workspace_limit_cuts_a_sequence_into_parts():
    def workspace(model):
        return max(int(size.replace(",", "")) for size in re.findall(r"workspace  (\S+)", model.explain()))

    layer, x = ("x: f16[4000, 64, 32]", "lstm(x, 200, bidirectional=true)"), halves(4000, 64, 32)
    unlimited = one_line(*layer, device="cuda", rnn="cudnn")
    limited = one_line(*layer, device="cuda", workspace_limit=workspace(unlimited) // 5)
    assert "more than the `workspace_limit`" in limited.explain() and workspace(limited) <= workspace(unlimited) // 5
    assert_close(limited(x), unlimited(x), TOLERANCE["f16"])
    with pytest.raises(cgraph.DeviceError, match="over the `workspace_limit`"):
        one_line(*layer, device="cuda", rnn="cudnn", workspace_limit=0)(x)


def test_a_persistent_gru_runs_in_parts_under_two_gibibytes(monkeypatch):
    from cgraph.runtime.cuda.plans.rnn_algorithms import RnnAlgorithm

    monkeypatch.setattr(
        "cgraph.runtime.cuda.plans.rnn.likely_settings", lambda step: [(RnnAlgorithm.PERSIST_STATIC, 0)]
    )
    layer, x = ("x: f16[1024, 512, 8]", "gru(x, 1024) |> slice(0, -1)"), halves(1024, 512, 8)
    cudnn, resident = (one_line(*layer, device="cuda", rnn=path) for path in ("cudnn", "resident"))
    assert re.search(r"persist_static, \d+ steps a call", cudnn.explain())
    assert_close(cudnn(x), resident(x), TOLERANCE["f16"])


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.usefixtures("without_tiled")
def test_the_heuristics_are_asked_once_for_nearby_shapes(deterministic, tmp_path, monkeypatch):
    from cgraph.runtime.cuda.plans.graphs import GraphBuilder

    asked, engines = [], GraphBuilder._engines
    monkeypatch.setattr(GraphBuilder, "_engines", lambda self: asked.append(self.step.output.shape[3]) or engines(self))
    model, reference = pair(call="conv1d(x, 32, 3, padding=1)", deterministic=deterministic, cache_dir=tmp_path)
    for length in (100, 120, 400):
        assert_close(model(halves(2, 16, length)), reference(halves(2, 16, length)), TOLERANCE["f16"])
    assert asked == ([100, 120, 400] if deterministic else [100, 400])


@pytest.mark.parametrize("precision", ["f16", "f32"])
def test_deterministic_runs_give_the_same_bits(precision, tmp_path):
    call = "x |> conv_transpose1d(8, 9, stride=2) |> permute([2, 0, 1]) |> gru(8)"
    model, _ = pair(call=call, precision=precision, deterministic=True, cache_dir=tmp_path)
    model.tune(N=3, T=50)
    assert len({model(halves(3, 16, 50)).tobytes() for _ in range(30)}) == 1


def test_the_commands(tmp_path):
    def run(*words):
        result = command(*words)
        assert result.exit_code == 0, result.output
        return result.stdout

    assert "compiles, runs and is right" in run("doctor")
    (tmp_path / "g.cgraph").write_text("graph g(x: f32[N, 8]) -> (y) { y = linear(x, 8) }")
    assert "the best of" in run("tune", tmp_path / "g.cgraph", "N=4", "--precision=f32", "--cache-dir", tmp_path)
    assert re.search(r"tuning +1 files", run("cache", "--cache-dir", tmp_path))
    assert "of limit" in run("profile", tmp_path / "g.cgraph", "N=4")


@pytest.mark.parametrize(
    ("inputs", "call", "engine"),
    [
        ("x: f16[32, 1, 161, 500]", "conv2d(x, 32, [41, 11], 2)", "tiled kernel"),
        ("x: f16[64, 256, 8, 64]", "conv2d(x, 256, 3, padding=1) |> relu", "cuDNN conv_fprop, fused"),
        ("x: f16[1, 8, 9]", 'conv1d(x, 8, 3, algorithm="gemm")', "cuDNN conv_fprop, fused"),
        ("x: f16[1, 16, 9000]", "conv1d(x, 16, 2, dilation=8000)", "cuDNN conv_fprop, fused"),
        ("x: f16[200, 1, 128]", "gru(x, 128, 2)", "wavefront in a resident kernel"),
        ("x: f16[200, 256, 1024]", "lstm(x, 1024, 2)", "layer by layer"),
    ],
)
def test_the_untuned_choice(inputs, call, engine):
    assert f"runs as    {engine}:" in one_line(inputs, call, device="cuda").explain()


def test_nearby_shapes_share_a_tiled_kernel(tmp_path):
    model, reference = pair(call="conv1d(x, 32, 3) |> silu", cache_dir=tmp_path)
    model(halves(2, 16, 300))
    before = BUILDS["kernels"]
    for batch, length in [(2, 301), (3, 200), (1, 555)]:
        assert_close(model(halves(batch, 16, length)), reference(halves(batch, 16, length)), TOLERANCE["f16"])
    assert BUILDS["kernels"] == before


def test_tuning_a_stack_tunes_its_layers_too(tmp_path):
    model, reference = pair("x: f16[T, N, 16]", "lstm(x, 64, 2)", cache_dir=tmp_path)
    report = model.tune(T=50, N=4)
    assert report.count(", its lstm") == 2 and "wrong" not in report and "could not" not in report, report
    assert_close(model(halves(50, 4, 16)), reference(halves(50, 4, 16)), TOLERANCE["f16"])
