"""Scans, sorts and scatters: long rows, teams of threads, NaN, repeated indices and bad ones."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import assert_close, normal, one_line, several
from support.host_kernels import needs_compiler, run_generated

import cgraph


def program(inputs, results, call, **options):
    return cgraph.compile_source(f"graph g({inputs}) -> ({results}) {{ {results} = {call} }}", **options)


def with_ties_and_nan(rows, length):
    x = np.round(normal(rows, length) * 4)
    x[0, 1::7], x[0, 2::11], x[0, 3::13] = np.nan, -np.inf, np.inf
    return x


def first(k, descending):
    return lambda x: [each[:, :k] for each in x.sort(dim=1, descending=descending, stable=True)]


def histogram(x):
    places = (torch.arange(x.shape[1]) * 7 % 5).expand_as(x)
    return [x.double().scatter_add(1, places, x.double())]


ALONG_ROWS = {
    "cumsum(x, 1)": lambda x: [x.double().cumsum(1)],
    "cummax(x, 1)": lambda x: x.cummax(1),
    "sort(x)": first(None, False),
    "sort(x, 1, true)": first(None, True),
    "topk(x, 5)": first(5, True),
    "topk(x, 5, largest=false)": first(5, False),
    "topk(x, size(x, 1) // 3)": lambda x: first(x.shape[1] // 3, True)(x),
    'put_along_dim(x, unsqueeze(arange(size(x, 1)) * 7 % 5, 0), x, 1, reduce="sum")': histogram,
}


def check_rows(call, length, run, device):
    x = with_ties_and_nan(2, length)
    expected = ALONG_ROWS[call](torch.from_numpy(x))
    model = program("x: f32[N, T]", ", ".join("yz"[: len(expected)]), call, device=device)
    for result, wanted in zip(several(run(model, x)), expected, strict=True):
        np.testing.assert_array_equal(result, wanted.numpy())  # the elements are whole, so sums are exact


@pytest.mark.parametrize("length", [6, 100, 1500, 40_000, 600_000])
@pytest.mark.parametrize("call", ALONG_ROWS)
def test_rows_of_any_length(call, length, device):
    check_rows(call, length, lambda model, x: model(x), device)


@needs_compiler
@pytest.mark.parametrize("block", [32, 128])
@pytest.mark.parametrize("call", ALONG_ROWS)
def test_a_team_of_threads_shares_a_row_on_the_host(call, block, tmp_path):
    check_rows(call, 1100, lambda model, x: run_generated(model, [x], tmp_path, block=block), "cpu")


@pytest.mark.parametrize("dim", [0, 1])
def test_many_short_rows(dim, device):
    x = normal(12, 20_000).swapaxes(0, dim).copy()
    assert_close(one_line("x: f32[A, B]", f"cumsum(x, {dim})", device=device)(x), x.cumsum(dim), 1e-6)
    assert np.array_equal(one_line("x: f32[A, B]", f"argsort(x, {dim})", device=device)(x), x.argsort(dim, "stable"))


@pytest.mark.parametrize("precision", ["f32", "f16"])
def test_a_long_running_mean_does_not_drift(precision, device):
    x = np.full(1 << 21, 1.1, np.float16)
    model = one_line("x: f32[T]", "cumsum(x, 0) / (arange(size(x, 0)) + 1)", device=device, precision=precision)
    assert_close(model(x.astype(np.float32)), x, 3e-7)


def test_the_last_value_for_an_index_stays(device):
    model = one_line("x: f32[4], i: i64[K], v: f32[K]", "index_copy(x, 0, i, v)", device=device)
    assert model(np.zeros(4), [1, -1, 1, 3, 1], [1, 2, 3, 4, 5]).tolist() == [0, 5, 0, 4]
    assert model(np.ones(4), np.zeros(0, int), np.zeros(0)).tolist() == [1] * 4


@pytest.mark.parametrize(
    ("call", "bad", "message"),
    [
        ("index_add(x, 1, i, 1)", 4, "from -4 to 3, found 4"),
        ("index_add(x, 1, i, 1)", -5, "from -4 to 3, found -5"),
        ("index_copy(x, 1, i, 1, negative=false)", -1, "from 0 to 3, found -1"),
        ("index_put(x, [i * 0, i], 1)", 4, "from -4 to 3, found 4"),
        ("scatter(x, 0, unsqueeze(i, 0), 1)", 1 << 40, f"from -2 to 1, found {1 << 40}"),
    ],
)
def test_an_index_out_of_range_is_an_error(call, bad, message, device):
    model = one_line("x: f32[2, 4], i: i64[K]", call, device=device)
    with pytest.raises(cgraph.InputError, match=message):
        model(np.zeros((2, 4)), [0, bad, 1])
    assert model(np.zeros((2, 4)), [0, 1]).any()


def test_topk_cannot_take_more_than_there_is():
    with pytest.raises(cgraph.InputError, match="first 3"):
        one_line("x: f32[T]", "topk(x, 3)")([1, 2])


def test_the_indices_of_a_pool_go_to_the_first_maximum_or_the_last_nan(device):
    x = np.concatenate([with_ties_and_nan(2, 60).reshape(1, 2, 6, 10), np.full((1, 1, 6, 10), -np.inf, "f")], 1)
    model = program("x: f32[N, C, H, W]", "y, z", "max_pool2d(x, 3, 2, 1, return_indices=true)", device=device)
    for result, wanted in zip(model(x), F.max_pool2d(torch.from_numpy(x), 3, 2, 1, return_indices=True)):
        np.testing.assert_array_equal(result, wanted.numpy())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ('einsum("ij,jk", [x])', "2 terms for 1 operands"),
        ('einsum("i j k", [x])', "cannot match"),
        ('einsum("ij->ii", [x])', "once"),
        ('einsum("ij->k", [x])', "in an operand too"),
        ('einsum("i.j", [x])', "cannot read"),
        ('einsum("ij,ij", [x, permute(x, [1, 0])])', "cannot match the sizes"),
        ("scatter(x, 0, x, x)", "integer indices"),
        ("scatter(x, 0, full([1, 5], 0), 1)", "exceeds"),
        ("index_add(cast(x, i64), 0, arange(2), x)", "cannot put"),
        ("bitwise_and(x, 1)", "needs integers"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(cgraph.CompileError, match=message):
        one_line("x: f32[2, 4]", call)
