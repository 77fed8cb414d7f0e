"""An index outside its axis is an error, which costs a GPU a wait only where it cannot be ruled out."""

import numpy as np
import pytest
from support import assert_close, normal, one_line

import cgraph
from cgraph.compiler.ir.ranges import value_range
from cgraph.runtime.constants import fold_weights, interpreted


@pytest.mark.parametrize(
    ("call", "good", "bad", "allowed"),
    [
        ("embedding(i, 5, 4) |> linear(7) |> argmax(-1)", [0, 4], [5, -1, 1 << 40], "0 to 4"),
        ("index_select(arange(3), 0, i)", [-3, 2], [3, -4], "-3 to 2"),
        ("take_along_dim(i, i, 0, negative=false) > 0", [1, 0], [2, -1], "0 to 1"),
    ],
)
def test_an_index_outside_its_axis_is_an_error(call, good, bad, allowed, device):
    model, expected = one_line("i: i64[N]", call, device=device), one_line("i: i64[N]", call)(good)
    for index in bad * 2:  # the later ones replay a graph
        with pytest.raises(cgraph.InputError, match=f"on line 1, an index must be from {allowed}, found {index}"):
            model([0, index])
        assert np.array_equal(model(good), expected)


def test_an_empty_axis_and_constant_indices(device):
    with pytest.raises(cgraph.InputError, match="from an empty axis"):
        one_line("x: f32[N], i: i32[1]", "index_select(x, 0, i)", device=device)(np.zeros(0), [0])
    model = one_line("x: f32[N]", "index_select(x, 0, arange(2) * 3)", device=device)
    assert model(np.arange(4.0)).tolist() == [0, 3]
    with pytest.raises(cgraph.InputError, match="from -3 to 2, found 3"):
        model(np.arange(3.0))


def test_without_the_check_it_gives_nan(device):
    model = one_line("x: f32[2], i: i64[N]", "index_select(x, 0, i, check=false)", device=device)
    np.testing.assert_array_equal(model([7, 8], [-1, 2, -3]), [8, np.nan, np.nan])
    assert "check=false" in model.dump()


def test_padding_may_hold_any_index(device):
    model = one_line("i: i64[N, T], n: i32[N]", "with_lengths(i, n, 1) |> embedding(5, 2, init=ones)", device=device)
    assert model([[1, 2], [3, -100]], [2, 1])[:, :, 0].tolist() == [[1, 1], [1, 0]]
    with pytest.raises(cgraph.InputError, match="found -100"):
        model([[1, 2], [3, -100]], [2, 2])


def test_a_push_with_a_bad_index_changes_nothing(device):
    model = one_line("i: i64[T, 1]", "embedding(i, 5, 4) |> gru(3)", device=device)
    stream = model.stream("T")
    first = stream.push(np.array([[1]]))
    with pytest.raises(cgraph.InputError, match="found 9"):
        stream.push(np.array([[9]]))
    assert_close(np.concatenate([first, stream.push(np.array([[2]]))]), model([[1], [2]]), 4e-3)


ANY = (-(2**63), 2**63 - 1)


@pytest.mark.parametrize(
    ("indices", "expected"),
    [
        ("i", ANY),
        ("argmax(x, 1)", (0, 6)),
        ("counted(x) % 3", (0, 2)),
        ("flip(argmax(x, 1), 0) * 2 - 1", (-1, 11)),
        ("clamp(i, 0, 4) // 2", (0, 2)),
        ("maximum(minimum(i, 9), -2)", (-2, 9)),
        ("i % 5", (0, 4)),
        ("i % -5", ANY),
        ("where(i > 0, arange(N), 7)", (0, 7)),
        ("cat([cast(i > 0, i64), 0 - arange(N)], 0)", (-2, 1)),
        ("cast(arange(N) * 1.6, i64)", (0, 3)),
        ("cast(sigmoid(x), i64)", ANY),
        ("minimum(maximum(i, 0) + 1, 5)", (ANY[0], 5)),  # the sum may wrap round
        ("cast(cast(clamp(i, 0, 2 ** 32), i32), i64)", (-(2**31), 2**31 - 1)),
    ],
)
def test_the_range_of_indices(indices, expected):
    source = f"""cell c(x) -> (h, n) {{ state h: []  state n: i64[]  h = h + x  n = n + cast(h > 0, i64) }}
    block counted(x) -> (n) {{ _, n, _, _ = c(x) }}
    graph g(x: f32[N, T], i: i64[N]) -> (y) {{ y = {indices} }}"""
    model = cgraph.compile_source(source, device="cpu")
    graph, dims = model._optimized, {"N": 3, "T": 7}

    def compute(values):
        return interpreted(graph.needed_for(values), fold_weights(graph, {}), set(values), dims)

    assert value_range(graph, graph.outputs["y"], dims, compute) == pytest.approx(expected)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("indices", "waits"),
    [("i", True), ("i % 5", False), ("argmax(x, 1)", False), ("arange(N) + 2", False), ("i % 6", True)],
)
def test_only_indices_that_are_not_proved_cost_a_wait(indices, waits):
    model = one_line("x: f32[N, 5], i: i64[N]", f"embedding({indices}, 5, 4)", device="cuda")
    assert ("a wait" in model.explain(N=3)) == waits
    assert model(normal(3, 5), [0, 1, 4]).shape == (3, 4)


@pytest.mark.parametrize(
    ("call", "bad"),
    [
        ("embedding(select(i, 0, 2) - 1, 5, 4)", [1, 2, 9, 4]),
        ("embedding(select(i, 0, -1), 5, 4)", [1, 2, 3, 9]),
        ("embedding(select(i, 0, 2) - 1, 5, 4) * unsqueeze(i, 1)", [1, 2, 9, 4]),
    ],
)
def test_a_stream_checks_an_index_only_once_it_is_known(call, bad, device):
    model = one_line("i: i64[T]", call, device=device)

    def streamed(ids):
        stream = model.stream("T")
        pieces = [*(stream.push(np.array([each])) for each in ids), stream.flush()]
        return np.concatenate([piece for piece in pieces if piece is not None])

    assert_close(streamed([-100, 77, 3, 4]), model([-100, 77, 3, 4]), 1e-6)
    with pytest.raises(cgraph.InputError, match="must be from 0 to 4"):
        streamed(bad)
