"""Copies and pointwise operations join the kernels around them, and like branches join each other."""

import random

import numpy as np
import pytest
from support import TOLERANCE, assert_close, kernels, normal, one_line, operations, several
from support.host_kernels import needs_compiler, run_generated
from support.random_chains import chain

import cgraph
from cgraph.runtime.constants import fold_weights
from cgraph.runtime.cpu import NumpyBackend

X = "x: f32[N, 16, 24]"
BANDS = """
block encode(x, band: int) -> (y) { y = x |> slice(1, 4 * band, 4 * band + 4) |> group_norm(1) |> conv1d(8, 3) |> tanh }
block decode(x, band: int) -> (y) {
  h = x |> select(1, band) |> permute([0, 2, 1]) |> layer_norm |> linear(16) |> relu |> linear(8)
  y = glu(h) - mean(h, 2, keepdim=true)
}
graph g(x: f32[N, 16, 24]) -> (y) {
  bands = stack([encode(x, k) for k in 0..4], 1)
  y = cat([decode(bands, k) for k in 0..4], 2)
}
"""

# An expression, and the kernels that it takes.
CASES = {
    "x |> pad([1, 1]) |> unfold(2, 3, 1) |> rearrange('n c t k -> n (c k) t') |> conv1d(8, 1)": [
        "pad+reshape",
        "conv1d",
        "output",
    ],
    "x |> pad([2, 1], mode='reflect') |> conv1d(8, 3)": ["pad+conv1d", "output"],
    "x |> pad([2, 0]) |> conv1d(16, 3, groups=16) |> sum(2)": ["conv1d", "sum"],
    "cat([x, slice(x, 2, 8)], 2) |> conv1d(8, 3) |> sum(2)": ["cat+conv1d", "sum"],
    "cat([x, flip(x, 1)], 2) |> linear(8)": ["cat+linear"],
    "stack([sin(x), cos(x)], 2) |> reshape([-1, 32, 24]) |> add(1)": ["sin+cos+cat+reshape+add"],
    "x |> glu(1) |> permute([0, 2, 1]) |> mean(1)": ["sigmoid+mul+mean"],
    "x |> linear(8) |> permute([0, 2, 1]) |> sigmoid |> sum(1)": ["linear+sigmoid", "sum"],
    "stack([linear(x, 8), linear(x, 8)], 3) |> select(3, 1)": ["linear"],
    "x |> pad([0, 0, 1, 1]) |> take_along_dim(full([1, 1, 1], 3), 1) |> sum(2)": ["pad+sum"],
    "x * x + linear(tanh(x * x), 24)": ["mul+tanh", "linear+add"],
    # A difference is computed again, but a product might then be rounded in two ways.
    "(x - 1) / sum(x - 1, 2, keepdim=true)": ["sub+sum", "sub+div"],
    "(x * 3) / sum(x * 3, 2, keepdim=true)": ["mul", "sum", "div"],
    # An exponential is not computed again for each element that it is broadcast to.
    "x * exp(slice(x, 2, 0, 1))": ["exp", "mul"],
}


def compiled(case, **options):
    options = {"device": "cpu", "seed": 0, "precision": "f32"} | options
    return cgraph.compile_source(case, **options) if case == BANDS else one_line(X, case.replace("'", '"'), **options)


def as_written(model, x):
    """The results of the program before the passes."""
    graph = model._stages.padded
    return NumpyBackend(graph, fold_weights(graph, model.weights)).run(*model._arguments([x], {}))


@pytest.mark.parametrize("case", CASES)
def test_the_kernels_of(case):
    assert kernels(compiled(case)) == CASES[case]


@needs_compiler
@pytest.mark.parametrize("case", [case for case in CASES if "+conv" in str(CASES[case]) or "+lin" in str(CASES[case])])
def test_a_tiled_kernel_reads_padding_and_pieces_in_place(case, tmp_path):
    model, x = compiled(case), normal(2, 16, 24)
    assert_close(run_generated(model, [x], tmp_path, best=True)[0], as_written(model, x)[0], TOLERANCE["f32"])


@pytest.mark.parametrize("case", [*CASES, pytest.param(BANDS, id="bands")])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_results_of(case, device):
    model, x = compiled(case, device=device), normal(3, 16, 24) / 8 + 2
    assert_close(model(x), as_written(model, x)[0], 10 * TOLERANCE["f32"])


@needs_compiler
@pytest.mark.parametrize(
    "step", ["permute([0, 2, 1]) |> reshape([N, 4, 6])", "flip(1) |> permute([0, 2, 1]) |> flip(0) |> neg"]
)
def test_a_long_chain_of_moves_is_not_inlined_deeper_than_the_stack(step, tmp_path):
    model, x = one_line("x: f32[N, 4, 6]", f"x |> for i in 0..151 {{ {step} }}"), normal(2, 4, 6)
    np.testing.assert_array_equal(run_generated(model, [x], tmp_path)[0], as_written(model, x)[0])


def test_a_cache_that_is_assigned_to_in_turns_is_copied_once():
    source = """graph g(cache: f32[N, 12], x: f32[N, 4]) -> (last) {
      first = cat([linear(x, 4), slice(cache, 1, 4)], 1)
      last = cat([slice(first, 1, 0, 4), linear(slice(first, 1, 4, 8), 4), slice(first, 1, 8)], 1)
    }"""
    assert kernels(cgraph.compile_source(source, device="cpu")) == ["linear", "linear", "cat"]


@pytest.mark.parametrize(("start", "stop"), [(0, 3), (3, 4), (4, 9), (5, 7), (2, 4), (9, 9)])
def test_a_slice_finds_its_piece_among_empty_ones(start, stop):
    pieces = ", ".join(f"slice(x, 1, 0, {length}) + {k}" for k, length in enumerate([0, 3, 0, 0, 1, 5, 0], 1))
    model, x = compiled(f"cat([{pieces}], 1) |> slice(1, {start}, {stop})"), normal(2, 16, 24)
    assert ("cat" in operations(model)) == ((start, stop) in [(2, 4), (9, 9)])
    np.testing.assert_array_equal(model(x), as_written(model, x)[0])


def test_like_branches_become_groups():
    layers = [name for name in operations(compiled(BANDS)) if "conv" in name or "norm" in name or name == "linear"]
    assert layers == ["group_norm", "conv1d", "layer_norm", "conv1d", "conv1d"]


def test_branches_that_feed_each_other_stay_apart():
    source = """graph g(x: f32[N, 4]) -> (y) {
      a = x |> linear(4) |> tanh
      b = a |> linear(4) |> tanh
      y = stack([a, b, b |> linear(4) |> tanh], 1)
    }"""
    assert operations(cgraph.compile_source(source, device="cpu")).count("linear") == 3


@pytest.mark.parametrize(
    "options",
    [
        {},
        *(
            pytest.param({"device": "cuda", "precision": "f16", "kernels": each}, marks=pytest.mark.gpu)
            for each in ("auto", "cudnn")
        ),
    ],
)
def test_a_nan_stays_in_its_branch(options):
    x = normal(64, 16, 24)
    x[:, 5] = np.nan
    y = np.asarray(compiled(BANDS, **options)(x))
    assert np.isnan(y).any(axis=(0, 1)).tolist() == [4 <= k < 8 for k in range(16)]


def test_joined_branches_stream():
    bands = "[x |> slice(3, 4 * k, 4 * k + 4) |> linear(8) |> tanh |> linear(2) for k in 0..3]"
    model, x = one_line("x: f32[N, T, 2, 12]", f"cat({bands}, 3)"), normal(2, 7, 2, 12)
    stream = model.stream("T")
    assert "linear" not in operations(model)
    assert_close(np.concatenate([stream.push(x[:, :3]), stream.push(x[:, 3:])], 1), model(x), TOLERANCE["f32"])


@needs_compiler
@pytest.mark.rounds(1)
def test_random_chains_on_the_host(round, tmp_path):
    for number in range(25):
        source, x = chain(random.Random(f"host {round} {number}"))
        model = cgraph.compile_source(source, device="cpu")
        for result, expected in zip(run_generated(model, [x], tmp_path), as_written(model, x), strict=True):
            np.testing.assert_array_equal(result, expected, source)


@pytest.mark.gpu
@pytest.mark.rounds(3)
def test_random_chains_on_the_gpu(round):
    for number in range(12):
        source, x = chain(random.Random(f"gpu {round} {number}"))
        model = cgraph.compile_source(source, device="cuda")
        for result, expected in zip(several(model(x)), as_written(model, x), strict=True):
            np.testing.assert_array_equal(result, expected, source)


@needs_compiler
@pytest.mark.parametrize("sizes", ["N, 3, T", "N, 19, 5", "2, 3, 131", "133, 3, 35", "N, T, 6"])
def test_a_thread_of_a_narrow_copy_takes_several_places(sizes, tmp_path):
    body = "y = pad(x, [1, 1])  z = permute(x, [2, 1, 0]) * 2  w = permute(x, [0, 2, 1])"
    model = cgraph.compile_source(f"graph g(x: f32[{sizes}]) -> (y, z, w) {{ {body} }}", device="cpu")
    assert "if (i" in model.dump("cuda").rpartition("__global__")[2]
    for size in (1, 6, 37):
        x = normal(*(size if each in "NT" else int(each) for each in sizes.split(", ")))
        for result, expected in zip(run_generated(model, [x], tmp_path), model(x), strict=True):
            assert_close(result, expected, 0)
