"""What programs mean."""

import json
import warnings

import numpy as np
import pytest
from lark import Lark
from support import EXAMPLES, normal, one_line

import cgraph
from cgraph.grammar import parser, tables


def compiled(source, **options):
    return cgraph.compile_source(source, seed=0, device="cpu", **options)


def test_the_grammar_has_no_conflicts(caplog):
    caplog.set_level("DEBUG", "lark")
    Lark.open("cgraph.lark", parser.__file__, parser="lalr", start=["start", "expression"], debug=True)
    assert "conflict" not in caplog.text.lower()


def test_the_stored_tables_are_those_of_the_grammar(monkeypatch):
    """If this fails, run `python -m cgraph.grammar.tables`."""
    monkeypatch.setattr("lark.__version__", json.loads(tables._TABLES.read_text())["origin"][1])
    text = (EXAMPLES / "basecall.cgraph").read_text()
    assert tables.stored().parse(text, "start") == tables.built().parse(text, "start")
    monkeypatch.setattr("lark.__version__", "another")
    assert tables.stored() is None


@pytest.mark.parametrize(
    "expression",
    [
        *("1 + 2 * 3 - 4", "7 // -2", "-7 % 3", "7 / 2", "-2 ** 2", "2 ** 3 ** 2", "2 ** -1", "1e-2 + .5 + 2."),
        *("1 < 2 < 3", "3 > 2 > 2", "not 1 == 2", "0 or 5", "2 and 3", "0 and 1 // 0", "1 if 2 > 3 else 4 if 1 else 5"),
        *("[1, 2, 3][-1]", "[[1, 2], [3, 4],][1][0]", "([1] + [2] * 2)[2]", "'a' + 'b' == \"ab\""),
    ],
)
def test_compile_time_values_follow_python(expression):
    assert one_line("x: f64[]", f"x * ({expression})")(1.0) == eval(expression)


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("x * [i * i for i in 1..4][2]", [-9, 18]),
        ("x + 1 |> relu |> mul(2)", [0, 6]),
        ("x |> for i in 1..4 { add(i) |> for j in 0..i { mul(-1) } }", [-5, -2]),
        ("x |> for i in 3..3 { relu }", [-1, 2]),
        ("where(x > 0 and not x > 5, x, -inf)", [-np.inf, 2]),
        ("cast(0 < x < 3, f32) * sqrt(4)", [0, 2]),
        ("x * (2 if size(x, 0) >= 0 and none == none else 3)", [-2, 4]),
        ("pad(x, [N // 2, 0])", [0, -1, 2]),
        ("slice(x, 0, N - 1)", [2]),
        ('rearrange(x, "(a b) -> (b a)", a=N)', [-1, 2]),
        ('x |> rearrange("... -> 1 ...") |> rearrange("a ... -> (... a)")', [-1, 2]),
    ],
)
def test_expressions(expression, expected):
    assert one_line("x: f32[N]", expression)([-1, 2]).tolist() == expected


@pytest.mark.parametrize(
    ("expression", "dtype"),
    [
        *[("h + 0.5", "f16"), ("h + f", "f32"), ("h + s", "f16"), ("h + b", "f32"), ("h * i", "f16"), ("i + 1", "i32")],
        *[("i / 2", "f32"), ("i * 0.5", "f32"), ("i + s", "f64"), ("i > h", "bool"), ("(i > 0) + 1", "i64")],
        *[("sum(i)", "i64"), ("cat([h, f])", "f32"), ("where(i > 0, 1.0, 2)", "f32")],
    ],
)
def test_promotion_follows_pytorch(expression, dtype):
    assert one_line("h: f16[2], b: bf16[2], f: f32[2], i: i32[2], s: f64[]", expression).outputs["y"].dtype == dtype


def test_words_of_the_language_are_usable_as_names():
    source = """
        block block(state, weight: int) -> (graph) { graph = state * weight }
        graph graph(cell: f32[2]) -> (state, sum) {
          weight weight: f32[2], init=constant(3)
          state = block(cell + weight, weight=2) sum = sum(state) init = 1 sum = sum + init
        }"""
    result = compiled(source)(cell=[1, 2])
    assert (result.state.tolist(), result.sum) == ([8, 10], 19)


def test_a_block_shadows_a_built_in_but_not_an_operator():
    source = "block add(x) -> (y) { y = x + 10 } graph g(x: f32[]) -> (y) { y = add(x) + 1 }"
    assert compiled(source)(1) == 12


def test_several_results():
    source = """
        block halves(x: f32[N, C], first: bool = true) -> (a: f32[N, C // 2], b) { a, b = chunk(x, 2, dim=1) }
        graph g(x: f32[B, 4]) -> (left, last) {
          left, _ = x |> relu |> halves
          _, last: f32[1, 1, 3], _ = x |> unsqueeze(1) |> for i in 0..2 { lstm(3) }
        }"""
    left, last = compiled(source)([[1, -2, 3, 4]])
    assert left.tolist() == [[1, 0]] and last.shape == (1, 1, 3)


def test_weight_names():
    source = """
        block inner(x) -> (y) { weight gain: f32[size(x, -1)] y = linear(x * gain, 4, bias=false) }
        block outer(x) -> (y) { y = x |> inner(name="a") |> inner |> linear(4, bias=false) }
        graph g(x: f32[T, 1, 4]) -> (y) {
          y = x |> for i in 0..2 { outer(name="s.{3 * i + 1}") } |> inner |> gru(2, bias=false, reverse=true)
        }"""
    stage = ["a.gain", "a.linear_0.weight", "gain", "linear_0.weight", "linear_1.weight"]
    rest = ["gain", "linear_0.weight", "gru_0.weight_ih_l0", "gru_0.weight_hh_l0"]
    assert list(compiled(source).weights) == [f"s.{k}.{name}" for k in (1, 4) for name in stage] + rest


def test_the_same_name_shares_weights_and_a_loop_warns():
    source = "block b(x) -> (y) { y = linear(x, 2) } graph g(x: f32[2]) -> (y) {\n y = x |> %s }"
    with warnings.catch_warnings(action="error"):
        twice = compiled(source % 'b(name="s") |> b(name="s")')
        compiled(source % 'for i in 0..2 { b(name="s{i}") |> b(name="s{i}") |> b }')
    with pytest.warns(UserWarning, match="shares the weights of `s.linear_0`"):
        looped = compiled(source % 'for i in 0..2 { b(name="s") }')
    assert list(twice.weights) == list(looped.weights) == ["s.linear_0.weight", "s.linear_0.bias"]
    assert np.array_equal(twice([1, 2]), looped([1, 2]))


def test_layers_take_tensors():
    source = """graph g(x: f32[1, 1, 3], k: f32[1, 1, 2]) -> (y) {
        weight b: f32[1] init=constant(10)
        y = conv1d(x, weight=k * 2, bias=b)
    }"""
    model = compiled(source)
    assert list(model.weights) == ["b"]
    assert model([[[1, 2, 3]]], [[[1, -2]]]).tolist() == [[[4, 2]]]


@pytest.mark.parametrize(
    ("init", "mean", "deviation"),
    [
        *[("zeros", 0, 0), ("ones", 1, 0), ("constant(-2)", -2, 0), ("uniform(1, 3)", 2, 3**-0.5)],
        *[("normal(mean=5, std=2)", 5, 2), ("none", 0, (3 * 200) ** -0.5)],
        *[(f"kaiming_{kind}", 0, (2 / 200) ** 0.5) for kind in ("uniform", "normal")],
        *[(f"xavier_{kind}", 0, (2 / (200 + 600)) ** 0.5) for kind in ("uniform", "normal")],
    ],
)
def test_initializers(init, mean, deviation):
    weight = one_line("x: f32[1, 100, 2]", f'conv1d(x, 300, 2, name="c", init={init})').weights["c.weight"]
    assert weight.mean() == pytest.approx(mean, abs=0.02 * deviation)
    assert weight.std() == pytest.approx(deviation, rel=0.02)


def test_the_seed_decides_the_weights():
    first, again, other = (one_line("x: f32[3]", "linear(x, 3)", seed=s).weights["linear_0.weight"] for s in (1, 1, 2))
    assert np.array_equal(first, again) and not np.array_equal(first, other)


def test_precision_converts_everything_but_a_cast():
    source = "graph g(x: f32[2], n: i32[2]) -> (y: f32[2], z: f32[2]) { y = linear(x, 2) + n / 2 z = cast(y, f32) }"
    model = compiled(source, precision="f16")
    assert [str(each) for each in (*model.inputs.values(), *model.outputs.values())] == [
        "f16[2]",
        "i32[2]",
        "f16[2]",
        "f32[2]",
    ]
    assert {array.dtype for array in model.weights.values()} == {np.dtype(np.float16)}


def test_a_graph_is_chosen_by_name():
    source = "graph a(x: f32[]) -> (y) { y = x + 1 } graph b(x: f32[]) -> (y) { y = x + 2 }"
    assert compiled(source, graph="b")(0) == 2
    with pytest.raises(cgraph.CompileError, match="several graphs"):
        compiled(source)


def test_dumps_survive_awkward_names():
    source = r"""graph g(v0: f32[w0], b: f32[w0], zeros: f32[]) -> (b, v0, c) {
        c = b b = v0 v0 = c
        c = zeros |> unsqueeze(0) |> linear(1, name="a\"}} {{ \\ #\n", init=constant(-1))
    }"""
    model = compiled(source)
    again = compiled(model.dump("optimized"))
    assert list(again.weights) == list(model.weights) == [f'a"}} {{ \\ #\n.{part}' for part in ("weight", "bias")]
    assert [result.tolist() for result in again([1], [2], 3)] == [[1], [2], [-4]]


def test_a_dump_takes_dimensions():
    model = one_line("x: f32[N, 2, T]", 'x |> conv1d(2, 3, stride=2, padding="same") |> reshape([N, -1])')
    fixed = compiled(model.dump("parsed", T=7))
    assert str(fixed.outputs["y"]) == "f32[N, 8]"
    assert np.array_equal(fixed(normal(3, 2, 7)), model(normal(3, 2, 7)))


@pytest.mark.parametrize(
    ("body", "shape", "expected"),
    [
        (
            "y = x |> permute([2, 0, 1]) |> gru(3) |> slice(0, -1) |> squeeze |> mul(0)",
            "[N, 3]",
            lambda x: np.zeros((2, 3)),
        ),
        ("y = x - slice(x, 2, 0, 1)", "[N, 4, T]", lambda x: x - x[..., :1]),
        ("y = x |> slice(2, -1) |> squeeze", "[N, 4]", lambda x: x[..., -1]),
        (
            "z: f32[N, 4, 2] = slice(x, 2, 0, 2) y = linear(z, 1, bias=false, init=ones)",
            "[N, 4, 1]",
            lambda x: x[..., :2].sum(2, keepdims=True),
        ),
        ("y: f32[N, 4, T] = x |> pad([-T % 4, 0]) |> slice(2, -T)", "[N, 4, T]", lambda x: x),
        ("y: f32[N, 4, T] = slice(x, 2, -(T % 7))", None, lambda x: x),
    ],
)
def test_slices_of_a_symbolic_axis_have_usable_sizes(body, shape, expected, device):
    model, x = (
        cgraph.compile_source(f"graph g(x: f32[N, 4, T]) -> (y) {{ {body} }}", seed=0, device=device, precision="f32"),
        normal(2, 4, 7),
    )
    assert shape is None or str(model.outputs["y"]) == f"f32{shape}"
    for each in (model, compiled(model.dump("optimized"))):
        np.testing.assert_allclose(each(x), expected(x), atol=1e-6)


def test_sizes_stay_short_through_cropped_residual_blocks():
    source = "block b(x) -> (y) { y = slice(x, 2, 1, -1) + conv1d(x, 4, 3) }"
    source += "graph g(x: f32[N, 4, T]) -> (y) { y = x |> for i in 0..30 { b } }"
    assert str(compiled(source).outputs["y"]) == "f32[N, 4, T - 60]"


@pytest.mark.parametrize(("precision", "tolerance"), [("f16", 1e-3), ("f64", 0)])
def test_integers_and_numbers_become_floats_at_full_width(precision, tolerance):
    model = one_line("x: i32[2]", "cat([x / 8388608, where(x > 70000, 0.1, 0)])", precision=precision)
    for each in (model, compiled(model.dump("parsed"))):
        assert each.outputs["y"].dtype == precision
        np.testing.assert_allclose(each([70000, 8000000]), [70000 / 2**23, 8e6 / 2**23, 0, 0.1], rtol=tolerance)


@pytest.mark.parametrize("call", ["batch_norm(x, 4)", "group_norm(x, 2, 4)", "instance_norm(x, 4)"])
def test_a_norm_takes_its_channel_count_where_pytorch_does(call):
    x = normal(2, 4, 5)
    assert np.array_equal(one_line("x: f32[2, 4, 5]", call)(x), one_line("x: f32[2, 4, 5]", call.replace(", 4", ""))(x))
    by_place, by_name = (one_line("x: f32[2, 4, 5]", call.replace("4", eps)) for eps in ("0.5", "eps=0.5"))
    assert "eps=0.5" in by_place.dump("parsed") == by_name.dump("parsed")
    with pytest.raises(cgraph.CompileError, match="is given 4 channels"):
        one_line("x: f32[2, 6, 5]", call)
