"""A padded row's gradient is that of its run alone, whatever the padding holds. A branch's runs only where it does."""

import contextlib
from dataclasses import replace

import numpy as np
import pytest
from support import TOLERANCE, normal, several
from support.gradients import assert_same_gradients, assert_slope_agrees, cotangents_for, from_dump, gradients_of
from support.host_kernels import needs_compiler, with_generated_gradients
from support.random_networks import lively, network

import cgraph

pytestmark = pytest.mark.filterwarnings("ignore::cgraph.grammar.diagnostics.ProgramWarning")


def foul(array, lengths, axis=2):
    """The array with the worst that padding can hold."""
    steps = np.arange(array.shape[axis]).reshape(-1, *[1] * (array.ndim - axis - 1))
    padding = np.random.default_rng(0).choice([np.nan, np.inf, -6e4, 0], array.shape)
    return np.where(steps < np.reshape(lengths, (-1, *[1] * (array.ndim - 1))), array, padding)


def mixed_batch(net, seed):
    """Inputs and cotangents with foul padding, and the sum of the gradients of the rows alone."""
    rng, (whole, body) = (
        np.random.default_rng(seed),
        (n.compile(precision="f64") for n in (net, replace(net, ending=None))),
    )
    for steps in rng.integers(20, 36) * 3 ** np.arange(4):
        x = rng.standard_normal((4, net.channels, steps)).astype(np.float32).astype(float)
        with contextlib.suppress(cgraph.InputError):
            cotangents = cotangents_for(whole(x))
            break
    lengths, real = rng.permutation([steps, 0, rng.integers(1, 8), rng.integers(steps)]), np.zeros(4, int)
    expected = {name: np.zeros_like(each) for name, each in gradients_of(whole, [x]).items()}
    for row, length in enumerate(lengths):
        with contextlib.suppress(cgraph.InputError):  # a row that is too short is empty, and has no gradient
            alone = x[row, None, :, :length]
            real[row] = body(alone).shape[2]
            own = [cotangents[0][row, None, :, : real[row]], *(each[row, None] for each in cotangents[1:])]
            found = gradients_of(whole, [alone], own) if real[row] else {"x": 0 * alone}
            expected["x"][row, :, :length] = found.pop("x")[0]
            expected |= {name: expected[name] + each for name, each in found.items()}
    for summary in cotangents[1:]:  # an empty row's is zero, or its layer's initial state
        summary[real == 0] = 0
    return [foul(x, lengths), lengths], [foul(cotangents[0], real), *cotangents[1:]], expected


def check(seed, precision, prepare=lambda model: model, **options):
    net = network(seed)
    inputs, cotangents, expected = mixed_batch(net, seed)
    model = prepare(net.compile(marked=True, precision=precision, **options))
    found = gradients_of(model, inputs, cotangents)
    assert_same_gradients(found, expected, 20 * TOLERANCE[precision], f"{inputs[1]}\n{model.source}")
    assert not np.where(np.arange(found["x"].shape[2]) < inputs[1][:, None, None], 0, found["x"]).any()


@pytest.mark.parametrize("seed", range(40))
def test_random_networks(seed, device):
    check(seed, "f64", device=device)


@needs_compiler
@pytest.mark.parametrize("seed", range(100, 104))
def test_random_networks_on_the_host(seed, tmp_path):
    check(seed, "f32", lambda model: with_generated_gradients(model, tmp_path, best=seed % 2))


MARK = "with_lengths(n, 1)"
CELL = 'cell c(x) -> (h) { state h: [3]  h = tanh(linear(h, 3, name="wh") + log(abs(linear(x, 3, bias=false)))) }\n'
ROWS_FIRST = {
    "layers before the mark": f"x |> linear(4) |> layer_norm(eps=0.0) |> softmax(2) |> linear(3) |> exp |> {MARK}",
    "a causal convolution before the mark": (
        f'x |> permute([0, 2, 1]) |> conv1d(3, 3, padding="causal") |> gelu |> permute([0, 2, 1]) |> {MARK}'
    ),
    "a weight over the padding": f"w / (x |> {MARK} |> pow(2))",
    "a layer that is given lengths": "x |> linear(4) |> gru(3, batch_first=true, bidirectional=true, lengths=n)",
    "a cell that has no value on zeros": f"x |> {MARK} |> c(batch_first=true)",
    "attention": f"attend(x |> {MARK})",
    "packing": f"x |> {MARK} |> pack |> linear(3) |> sin |> unpack(n) |> permute([1, 0, 2])",
    "running products": f"cumprod(x |> {MARK}, 1) + logcumsumexp(x |> {MARK} |> mul(w), 1)",
}
BLOCKS = """
block attend(x) -> (y) { y = softmax(matmul(linear(x, 4), permute(linear(x, 4), [0, 2, 1])), 2) |> matmul(x) }
"""


@pytest.mark.parametrize("name", ROWS_FIRST)
def test_padding_reaches_no_gradient(name, device):
    source = f"{CELL}{BLOCKS}graph g(x: f32[N, T, 4], n: i32[N]) -> (y) {{ weight w: f32[4]  y = {ROWS_FIRST[name]} }}"
    model, x, lengths = (
        lively(source, precision="f64", device=device),
        normal(3, 6, 4).astype(float),
        np.array([6, 2, 4]),
    )
    (g,) = cotangents_for(model(x, lengths))
    rows = [gradients_of(model, [x[k, None, :n], [n]], [g[k, None, :n]]) for k, n in enumerate(lengths)]
    expected = {name: sum(row[name] for row in rows) for name in model.weights}
    expected["x"] = np.concatenate([np.pad(row["x"], [(0, 0), (0, 6 - n), (0, 0)]) for row, n in zip(rows, lengths)])
    inputs, cotangents = [foul(x, lengths, 1), lengths], [foul(g, lengths, 1)]
    assert_same_gradients(found := gradients_of(model, inputs, cotangents), expected, 1e-10)
    assert_same_gradients(dict(zip(found, from_dump(model, inputs, cotangents))), expected, 1e-10)
    assert_slope_agrees(model, [x, lengths])


BRANCHES = """graph g(x: f32[N, 2, T], wide: bool[]) -> (y, z) {
  shared = x |> conv1d(2, 1) |> tanh
  long = shared |> conv1d(2, 5, name="long") |> sin |> permute([2, 0, 1]) |> gru(2) |> permute([1, 2, 0])
  short = cond(T - 2, conv1d(shared, 2, 3), log(shared * shared))
  y = cond(wide, long, short)
  z = sum(y * y, 2) + sum(cond(T - 5, long, x), 2)
}"""


@pytest.mark.parametrize(("steps", "wide"), [(1, False), (4, False), (5, True), (8, False), (8, True)])
def test_a_branch_has_a_gradient_only_where_it_is_taken(steps, wide, device):
    model = lively(BRANCHES, precision="f64", device=device)
    inputs = [normal(3, 2, steps).astype(float), np.array(wide)]
    found = assert_slope_agrees(model, inputs)
    assert found["long.weight"].any() == (steps > 4)
    dumped = from_dump(model, inputs, cotangents_for(model(*inputs)))
    assert_same_gradients(dict(zip(found, several(dumped))), found, 1e-10)


@needs_compiler
@pytest.mark.parametrize(("steps", "wide"), [(1, False), (8, True)])
def test_branches_on_the_host(steps, wide, tmp_path):
    inputs, model = (
        [normal(3, 2, steps), np.array(wide)],
        with_generated_gradients(lively(BRANCHES, precision="f32"), tmp_path),
    )
    assert_same_gradients(gradients_of(model, inputs), gradients_of(lively(BRANCHES, precision="f64"), inputs), 1e-4)


def test_padding_of_a_fixed_size_may_be_the_matrix_of_a_product(device):
    source = """graph g(q: f64[2, 3], x: f64[1, 4, 3], n: i32[1]) -> (y) {
      y = matmul(q, x |> with_lengths(n, 1, 0) |> select(0, 0) |> permute([1, 0])) }"""
    model, q, x = lively(source, device=device), normal(2, 3), normal(1, 4, 3)
    assert_same_gradients(gradients_of(model, [q, foul(x, [2], 1), [2]]), gradients_of(model, [q, x, [2]]), 1e-12)


def test_a_branch_that_a_row_does_not_take_gives_it_no_nan(device):
    source = "graph g(x: f64[3], p: bool[]) -> (y) { y = cond(p, x |> sqrt |> linear(3), x * 2) }"
    model, x, flags = lively(source, device=device), np.array([[1.0, 2, 3], [-1, -2, 0]]), np.array([True, False])
    (g,) = cotangents_for(x)
    first, second = (gradients_of(model, [x[k], flags[k]], [g[k]]) for k in range(2))
    expected = first | {"x": np.stack([first["x"], second["x"]])}
    assert_same_gradients(gradients_of(model.batched(), [x, flags], [g]), expected, 1e-12)
