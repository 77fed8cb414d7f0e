"""Tiled kernels: on emulated threads, and on a GPU."""

import random
from dataclasses import replace

import numpy as np
import pytest
from support import TOLERANCE, assert_close, kernels, normal, one_line, with_given_weights
from support.case_drawing import cases
from support.host_kernels import needs_compiler, run_generated
from support.random_cases import PRODUCTS

import cgraph
from cgraph.compiler.ir.trees import leaves
from cgraph.compiler.ir.types import DType
from cgraph.compiler.kernels.target import H100, Device
from cgraph.compiler.kernels.tiled.step import Tiled
from cgraph.compiler.kernels.tiled.tilings import ranked_tilings

PRECISIONS = ["f16", None, "bf16"]
NHWC = "permute(x, [0, 3, 1, 2])"
NETWORKS = {
    "one channel": ([2, 1, 30, 41], "conv2d(x, 32, [9, 11], stride=2, padding=[4, 5]) |> clamp(0, 20)"),
    "few taps": ([3, 1, 9, 50], "conv2d(x, 16, [2, 3], stride=[1, 2], padding=[[1, 0], [0, 0]]) |> elu"),
    "three channels": ([2, 3, 17, 19], 'conv2d(x, 20, 3, dilation=2, padding=2, padding_mode="reflect") |> silu'),
    "channels first": ([2, 80, 70], 'conv1d(x, 128, 5, padding="same", stride=3) |> softplus'),
    "channels last": ([2, 11, 23, 32], f'conv2d({NHWC}, 64, [5, 3], [2, 1], 1, padding_mode="circular") |> tanh'),
    "a residual": ([2, 7, 9, 24], f"conv2d({NHWC}, 24, 3, padding=1) + {NHWC} |> relu"),
    "a skip": ([2, 9, 7, 16], f"cat([{NHWC}, exp({NHWC})], 1) |> conv_transpose2d(48, [2, 3], [1, 2], 1, [0, 1])"),
    "mixed layouts": ([2, 8, 8, 8], f"cat([{NHWC}, x, slice(x, 1, 0, 0)], 1) |> conv2d(1, 2) |> softplus"),
    "odd parts": ([2, 3, 40], "cat([x, flip(x, 2), slice(x, 1, 1)], 1) |> conv1d(7, 4)"),
    "phases without taps": ([2, 5, 6, 8], f"conv_transpose2d({NHWC}, 6, [1, 2], stride=3, dilation=[1, 2])"),
    "volumes": ([2, 2, 5, 6, 7], "conv3d(x, 18, [2, 3, 2], padding=1) > 100"),
    "pooled": ([2, 1, 13, 31], "conv2d(x, 64, 3, padding=1) |> relu |> max_pool2d(2)"),
    "averaged": ([2, 9, 20, 8], f"conv2d({NHWC}, 7, 2, [1, 2]) |> tanh |> avg_pool2d([1, 3]) |> exp"),
    "pooled residual": (
        [3, 12, 29],
        "max_pool1d(conv1d(x, 12, 3, padding=1) * x, 4) - slice(x, 2, 0, size(x, 2) // 4)",
    ),
    "groups": ([2, 9, 7, 32], f"conv2d({NHWC}, 80, 3, [1, 2], 1, groups=2) |> elu |> max_pool2d([2, 1])"),
    "odd groups": ([2, 11, 30], "cat([x, exp(x), x], 1) |> conv_transpose1d(15, 5, 2, 1, groups=3) |> tanh"),
    "a filterbank": ([2, 10, 9], "conv_transpose1d(x, 1, 400, 160, padding=[[93, 7]], output_padding=5) |> tanh"),
    "few filters": ([2, 5, 6, 8], f"conv_transpose2d({NHWC}, 2, [4, 6], [2, 4], [1, 3]) |> sigmoid"),
    "gated": ([2, 24, 37], "glu(conv1d(x, 48, 3, padding=1) * 2, 1) + x"),
    "an odd gate": ([2, 5, 6, 8], f"conv_transpose2d({NHWC}, 38, 3, 2, bias=false) |> glu(1)"),
    "gated rows": ([3, 20, 9], "linear(x, 6) |> glu"),
    "rows": ([13, 5, 40], "permute(x, [1, 0, 2]) |> linear(37) |> cast(f32)"),
}


def only_tiled(program):
    """The program with every kernel that can be tiled left no other alternative."""

    def keep(kernel):
        tiled = [each for each in kernel.alternatives if isinstance(each.steps[-1], Tiled)]
        return replace(kernel, alternatives=tuple(tiled) or kernel.alternatives)

    return replace(program, kernels=tuple(map(keep, program.kernels)))


@pytest.fixture(params=[pytest.param("host", marks=needs_compiler), pytest.param("cuda", marks=pytest.mark.gpu)])
def run(request, tmp_path, monkeypatch):
    """Gives the results of a model that `make` compiles for a device, under a tiling that is drawn by `seed`."""

    def run(make, inputs, seed):
        def pick(tilings):
            return random.Random(seed).choice(tilings)

        model = make("cpu" if request.param == "host" else "cuda")
        program = only_tiled(model._program)
        if request.param == "host":
            return run_generated(model, inputs, tmp_path, program, pick)[0]
        monkeypatch.setattr(
            "cgraph.runtime.cuda.plans.tiled.untuned_setting",
            lambda step, grid, device, _: pick(ranked_tilings(step.stencil, grid, device)).setting,
        )
        model._backend._planner.program = program
        return [model(*inputs) for _ in range(3)][-1]

    run.repeats = 1 if request.param == "host" else 3
    return run


def network(name, **options):
    shape, expression = NETWORKS[name]
    free = ["N", *shape[1:]] if "mixed" in name or "rows" in name else ["N", shape[1], "L", *shape[3:]]
    return one_line(f"x: f32[{', '.join(map(str, free))}]", expression, **options)


@pytest.mark.parametrize(("number", "name"), list(enumerate(NETWORKS)), ids=list(NETWORKS))
def test_networks(number, name, run):
    x = normal(*NETWORKS[name][0])
    for seed in range(number, number + run.repeats):
        precision = PRECISIONS[seed % 3]
        assert any(leaves(network(name, precision=precision)._program, Tiled))
        result = run(lambda device, p=precision: network(name, precision=p, device=device), [x], seed)
        assert_close(result, network(name, precision="f64")(x), TOLERANCE[precision], f"{precision}, seed {seed}")


@pytest.mark.parametrize(("number", "name"), list(enumerate(NETWORKS)), ids=list(NETWORKS))
def test_weights_that_are_inputs_give_the_same_bits(number, name, run):
    x, precision = normal(*NETWORKS[name][0]), PRECISIONS[number % 3]
    given, weights = with_given_weights(model := network(name, precision=precision))
    assert [step.packs for step in leaves(given._program, Tiled)] == [True for _ in leaves(model._program, Tiled)]
    result = run(lambda device: with_given_weights(model, device=device)[0], [x, *weights], number)
    expected = run(lambda device: network(name, precision=precision, device=device), [x], number)
    np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("operation", [name for name in PRODUCTS if name != "matmul"])
def test_random_attributes(operation, run):
    drawn = (
        case for case in cases(operation, 40, "tiled") if any(leaves(case.prepare(None, "cpu")[0]._program, Tiled))
    )
    for seed, case in zip(range(2 * run.repeats), drawn):
        precision = PRECISIONS[seed % 3]
        _, inputs, (expected,) = case.prepare(precision, "cpu")
        result = run(lambda device, case=case, p=precision: case.prepare(p, device)[0], inputs, seed)
        assert_close(result, expected, TOLERANCE[precision], f"{precision}: {case.source}")


def test_every_tiling_of_a_deep_product_gives_the_same_bits(run):
    x = normal(16, 1100)
    first, *others = (run(lambda d: one_line("x: f32[16, 1100]", "linear(x, 64)", device=d), [x], k) for k in range(3))
    assert all(np.array_equal(first, each) for each in others)
    stencil = next(leaves(one_line("x: f32[N, 1100]", "linear(x, 256)")._program, Tiled)).stencil
    assert {tiling.ahead for tiling in ranked_tilings(stencil, (64,), H100)} <= {1, 2, 4, 8}


@pytest.mark.parametrize("name", ["few taps", "a skip", "odd parts", "pooled"])
def test_nan_and_infinity_reach_only_their_windows(name, run):
    x = normal(*NETWORKS[name][0])
    x.flat[[0, x.size // 3]], x.flat[-1] = np.nan, np.inf
    result = run(lambda device: network(name, device=device), [x], 0)
    assert np.array_equal(np.isfinite(result), np.isfinite(network(name, precision="f64")(x)))


@pytest.mark.parametrize(
    "layers", ["conv2d(8, 3, padding=1)", "conv2d(8, 3) |> max_pool2d(2)", "conv_transpose2d(16, [1, 3], [1, 2])"]
)
def test_tiles_of_padding_are_skipped(layers, run):
    def make(device="cpu", **options):
        expression = f"with_lengths(x, lengths, 3) |> {layers} |> tanh"
        return one_line("x: f32[N, 2, 4, T], lengths: i32[N]", expression, device=device, **options)

    inputs = [normal(4, 2, 4, 150), np.array([150, 4, 67, 0], np.int32)]
    assert next(leaves(make()._program, Tiled)).stencil.masked_axes == (0, 2)
    for seed in range(run.repeats):
        assert_close(run(make, inputs, seed), make(precision="f64")(*inputs), TOLERANCE[None])


@pytest.mark.parametrize(
    ("pool", "fused"),
    [
        ("max_pool1d(c, 3)", True),
        ("avg_pool1d(c, 2)", True),
        ("max_pool1d(c, 3, 2)", False),
        ("max_pool2d(c, 2)", False),
    ]
    + [(call, False) for call in ("max_pool1d(c, 2, padding=1)", "avg_pool1d(c, 2, ceil_mode=true)")]
    + [("cat([max_pool1d(c, 2), c], 2)", False), ("max_pool1d(c, 2, dilation=2)", False)],
)
def test_only_windows_that_tile_the_result_are_pooled_in_place(pool, fused):
    model = cgraph.compile_source(f"graph g(x: f16[2, 1, T]) -> (y) {{ c = conv1d(x, 8, 3) y = {pool} }}", device="cpu")
    assert (kernels(model)[0] != "conv1d") == fused


@pytest.mark.parametrize(
    ("gate", "fused"),
    [
        ("glu(c, 1)", True),
        ("tanh(slice(c, 1, 4)) * slice(c, 1, 0, 4)", True),
        ("glu(c, 2)", False),
        ("slice(c, 1, 0, 4) * slice(c, 1, 3, 7)", False),
        ("cat([glu(c, 1), c], 1)", False),
    ],
)
def test_only_the_halves_of_the_filters_are_gated_in_place(gate, fused):
    model = cgraph.compile_source(
        f"graph g(x: f16[2, 1, 12]) -> (y) {{ c = conv1d(x, 8, 3) y = {gate} }}", device="cpu"
    )
    assert (kernels(model)[0] != "conv1d") == fused


@needs_compiler
def test_a_gate_that_masks_by_its_own_half_does_not_read_that_from_memory(tmp_path):
    body = "c = conv1d(x, 2, 3) > 0 y = where(slice(c, 1, 0, 1), cast(slice(c, 1, 1), f32), 5)"
    model = cgraph.compile_source(f"graph g(x: f32[2, 16, 12]) -> (y) {{ {body} }}", device="cpu", seed=0)
    (kernel,) = model._program.kernels
    (step,), x = leaves(kernel.alternatives[0], Tiled), normal(2, 16, 12)
    assert DType.BOOL not in [buffer.dtype for buffer in step.kernel.buffers]
    np.testing.assert_array_equal(run_generated(model, [x], tmp_path, best=True)[0], model(x))


def test_a_gate_may_keep_sums_that_have_no_epilogue(run):
    def make(device="cpu", **options):
        body = "c = conv1d(x, 8, 3, bias=false) y = cat([conv1d(glu(c, 1), 8, 1), c], 2)"
        return cgraph.compile_source(f"graph g(x: f32[2, 4, T]) -> (y) {{ {body} }}", device=device, seed=0, **options)

    x = normal(2, 4, 12)
    assert len(make()._program.kernels[0].outputs) == 2
    assert_close(run(make, [x], 0), make(precision="f64")(x), TOLERANCE[None])


def test_a_cat_is_read_in_its_parts():
    assert kernels(network("a skip")) == ["exp", "cat+conv_transpose2d", "output"]
    shared = one_line("x: f32[2, 4, 9]", "conv1d(cat([x, x], 1), 8, 1) + cat([x, x], 1)")
    assert kernels(shared) == ["cat", "conv1d+add", "output"]


@pytest.mark.parametrize("device", [H100, Device(80, 108, 166912), Device(89, 24, 101376)])
def test_tilings_keep_to_the_device(device):
    model = one_line("x: f32[N, 512, H, W]", "conv2d(x, 40, 5, padding=2)")
    stencil = next(leaves(model._program, Tiled)).stencil
    for grid in [(1, 1, 1), (7, 3, 1000), (5000, 2, 2)]:
        tilings = ranked_tilings(stencil, grid, device)
        assert tilings and all(t.shared_bytes <= device.shared_bytes for t in tilings)
        assert all(t.blocks_per_multiprocessor(device) and np.prod(t.tile) <= 8 * t.octets * t.along for t in tilings)


def test_a_huge_stride_has_no_phases_listed():
    assert not any(leaves(one_line("x: f16[1, 8, 1]", "conv_transpose1d(x, 8, 3, stride=10 ** 9)")._program, Tiled))
