"""`specialize`, and what all the models that are made from models have in common."""

import itertools
import pickle

import numpy as np
import pytest
from hypothesis import assume
from support import EXAMPLES, assert_close, normal, one_line, operations, search
from support.random_programs import programs

import cgraph

pytestmark = pytest.mark.filterwarnings("ignore::cgraph.grammar.diagnostics.ProgramWarning")
TWO_RATES = """# A voice detector.
block branch(x, kernel: int) -> (y) { y = x |> conv1d(3, kernel, padding="same", name="conv") |> batch_norm |> relu }
graph vad(x: f32[N, 2, T], sr: i64[], gain: f32[3, 1]) -> (y, peak) {
  weight floor: f32[3, 1], init=uniform(0, 1)
  hidden = where(sr // 8000 == 2, branch(x, 5, name="wide"), branch(x, 3, name="narrow"))
  y = maximum(hidden * gain, floor) |> conv1d(2, 3, padding="causal", init=xavier_normal, name="head")
  peak = amax(y, 2)
}"""


def two_rates(**options):
    return cgraph.compile_source(TWO_RATES, **{"device": "cpu", "seed": 0} | options)


def test_a_fixed_input_drops_the_branch_that_it_rules_out(device):
    model, x, gain = two_rates(device=device), normal(2, 2, 9), normal(3, 1)
    fixed = model.specialize(sr=16000)
    assert [*fixed.inputs] == ["x", "gain"] and "where" not in operations(fixed)
    assert fixed.weights.keys() == {name for name in model.weights if not name.startswith("narrow")}
    assert_close(fixed(x, gain).y, model(x, 16000, gain).y, 1e-5)
    assert_close(model.specialize(sr=8000, gain=gain, T=9)(x).y, model(x, 8000, gain).y, 1e-5)


def test_a_branch_that_is_not_taken_need_not_fit():
    either = 'cond(rate == 2, conv1d(x, 2, 5, name="wide"), conv1d(x, 2, 2, name="narrow"))'
    model, x = one_line("x: f32[1, 3, T], rate: i64[]", either), normal(1, 3, 3)
    for fixed in (model.specialize(rate=1, T=3), model.specialize(T=3).specialize(rate=1)):
        assert [*fixed.weights] == ["narrow.weight", "narrow.bias"] and "cond" not in fixed.source
        assert_close(fixed(x), model(x, 1), 0)
    short = model.specialize(T=3)
    assert_close(short(x, 1), model(x, 1), 0)
    for mistake in (lambda: short(x, 2), lambda: short.specialize(rate=2), lambda: model.specialize(rate=2, T=3)):
        with pytest.raises(cgraph.InputError, match="needs at least 5"):
            mistake()


def test_the_source_keeps_the_names_and_says_what_changed():
    assert two_rates().specialize(sr=16000, N=1).source == (
        """# A voice detector.
# Fixed: sr = 16000, N = 1.
graph vad(x: f32[1, 2, T], gain: f32[3, 1]) -> (y, peak) {
  hidden = x |> conv1d(3, 5, padding=2, name="wide.conv") |> batch_norm(name="wide.batch_norm_0") |> relu
  weight floor: f32[3, 1], init=uniform(0, 1)
  y = (hidden * gain) |> maximum(floor) |> conv1d(2, 3, padding=[[2, 0]], name="head", init=xavier_normal())
  peak = amax(y, dim=[2])
}
"""
    )


def test_an_input_fixes_the_dimensions_that_it_has():
    fixed = one_line("x: f32[N, T], w: f32[T]", "x * w / full([], T)").specialize(w=[1, 2, 4, 8])
    assert str(fixed.inputs["x"]) == "f32[N, 4]" and fixed.weights["w"].tolist() == [1, 2, 4, 8]
    assert fixed([[4, 4, 4, 4]]).tolist() == [[1, 2, 4, 8]]


def test_conditions_outlive_the_operations_that_made_them():
    model = one_line("x: f32[T], z: f32[U], on: bool[]", "where(on, x, x + z)")
    for fixed in (model.specialize(on=True), model.specialize(on=True, T=3)):
        with pytest.raises(cgraph.InputError):
            fixed(normal(3), normal(4))


def test_lengths_and_padded_sizes_can_be_fixed():
    model = one_line("x: f32[N, T], n: i32[N]", "x |> with_lengths(n, 1) |> flip(1) |> slice(1, 0, T - 1)")
    x = normal(2, 5)
    assert_close(model.specialize(T=5)(x, [3, 5]), model(x, [3, 5]), 0)
    assert_close(model.specialize(n=[3, 5])(x), model(x, [3, 5]), 0)


@pytest.mark.rounds(1)
def test_random_programs_with_some_inputs_and_dimensions_fixed(round):
    def check(program):
        options = {"weights": program.weights, "precision": program.precision, "device": "cpu"}
        model = cgraph.compile_source(program.source, **options)
        arrays = dict(zip(model.inputs, program.arrays))
        dims = model._bind(tuple(array.shape for array in program.arrays))
        fixed = dict([*arrays.items()][1::2] + [*dims.items()][::2])
        assume(fixed and not ("with_lengths" in program.source and dims))  # equal sizes may show that rows are mixed
        derived = model.specialize(**fixed)
        program.check(derived(*(arrays[name] for name in derived.inputs)), derived.source)

    search(check, 40, f"specialize {round}", programs())


@pytest.mark.parametrize(
    ("fixed", "message"),
    [
        ({}, "needs a value for some input or dimension"),
        ({"gian": 1}, "no input or dimension `gian`; did you mean `gain`"),
        ({"T": 2.5}, "must be an integer from 0 up"),
        ({"T": 0}, "needs at least 1 on axis 2"),
        ({"sr": "fast"}, "the input `sr`"),
        ({"sr": 1.5}, "the input `sr` has the wrong type"),
        ({"gain": [1, 2, 3]}, r"must be f32\[3, 1\], found the shape \[3\]"),
        ({"x": np.zeros((1, 2, 5)), "T": 6}, "where N = 1, T = 6, found the shape"),
    ],
)
def test_bad_values_are_refused(fixed, message):
    with pytest.raises(cgraph.InputError, match=message):
        two_rates().specialize(**fixed)


def test_clashing_names_are_refused():
    source = 'graph g(x: f32[N, 2], w: f32[2]) -> (y) { weight own: f32[2], name="w"  y = x * w + own }'
    model = cgraph.compile_source(source, seed=0, device="cpu")
    with pytest.raises(cgraph.InputError, match="a weight has that name"):
        model.specialize(w=[1, 2])
    for name, message in [("N", "has the name `N` already"), ("x", "has the name `x`"), ("a b", "takes a name")]:
        with pytest.raises(cgraph.InputError, match=message):
            model.batched(name)
    with pytest.raises(cgraph.InputError, match="`S` cannot be fixed"):
        one_line("x: f32[T, N], n: i32[N]", "pack(x, n)").specialize(S=3)


def test_outputs_may_have_the_names_of_inputs():
    source = "graph g(a: f32[N], b: f32[N]) -> (b, a, N, same) { same = a  N = a + b  a = b  b = same }"
    results = cgraph.compile_source(source, device="cpu").batched()([[1.0]], [[2.0]])
    assert [each.item() for each in results] == [1, 2, 3, 1]


STEPS = {
    "specialize": lambda model: model.specialize(N=1),
    "with_lengths": lambda model: model.with_lengths("T", batch="B" if "B" in model.source else None),
    "batched": lambda model: model.batched(),
}


@pytest.mark.parametrize("order", [*itertools.permutations(STEPS)], ids="-".join)
def test_they_compose_in_any_order_and_save_and_pickle(order, tmp_path):
    derived = model = two_rates(precision="f64").specialize(sr=8000, gain=normal(3, 1))
    for step in order:
        derived = STEPS[step](derived)
    derived.save(tmp_path / "derived.safetensors")
    loaded, dumped = cgraph.load(tmp_path / "derived.safetensors", device="cpu"), derived.dump("optimized")
    again = cgraph.compile_source(dumped, weights=derived.weights, device="cpu")
    x, lengths = normal(2, 1, 2, 9), np.reshape([9, 5], [2, 1][: len(derived.inputs["lengths"].shape)])
    for each in (derived, loaded, again, pickle.loads(pickle.dumps(derived))):
        y, peak, counts = each(x, lengths)
        assert counts.tolist() == lengths.tolist() and y.dtype == np.float64
        assert_close(y[1, ..., :5], model(x[1, ..., :5]).y, 1e-10)
        assert_close(peak[1], model(x[1, ..., :5]).peak, 1e-10)


@pytest.mark.parametrize("name", ["keyword", "ligru", "vad"])
def test_a_batched_example_draws_the_same_weights_from_a_seed(name):
    model = cgraph.compile(EXAMPLES / f"{name}.cgraph", seed=3, device="cpu", precision="f16")
    batched = model.batched()
    drawn = cgraph.compile_source(batched.source, seed=3, device="cpu", precision="f16").weights
    for weights in (batched.weights, drawn):
        assert weights.keys() == model.weights.keys()
        assert all(np.array_equal(array, model.weights[name]) for name, array in weights.items())


def test_a_model_with_no_weights_stays_so():
    derived = pickle.loads(pickle.dumps(two_rates(seed=None).specialize(sr=8000).batched()))
    assert "conv1d" in derived.explain()
    with pytest.raises(cgraph.WeightError, match=r"narrow\.conv\.weight"):
        derived(normal(1, 1, 2, 9), normal(1, 3, 1))


def test_a_derived_program_takes_another_precision():
    source = one_line("x: f32[N, 2], n: i32[N, 2]", "linear(x * n / 3 + sqrt(n) + full([2], 0.5), 2)").batched().source
    assert str(cgraph.compile_source(source, precision="f16", device="cpu").outputs["y"]) == "f16[B, N, 2]"


def test_a_model_with_no_input_cannot_be_batched():
    with pytest.raises(cgraph.InputError, match="has no input"):
        one_line("x: f32[2]", "-x").specialize(x=[1, 2]).batched()
