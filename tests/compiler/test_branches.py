"""`cond`: what only the other side needs is neither run nor checked."""

import numpy as np
import pytest
from support import assert_close, normal, one_line
from support.host_kernels import needs_compiler, run_generated

import cgraph

SOURCE = """graph g(x: f32[N, 2, T], mode: i64[], k: i64[N]) -> (y) {
  shared = x |> tanh
  long = shared |> conv1d(3, 9, name="long") |> relu
  picked = long |> index_select(2, k) |> amax(2, keepdim=true)
  inner = cond(T - 11, picked * arange(T - 11), long)
  short = shared |> conv1d(3, 2, name="short") |> slice(2, stop=6)
  y = cond(mode == 1, inner, short) + 1
}"""
CALLS = [(1, 14, 2), (1, 10, 50), (0, 14, 50), (0, 3, 50)]


def inputs(mode, steps, index):
    return normal(2, 2, steps), np.array(mode), np.array([0, index])


def expected(model, mode, steps, index):
    """From a program that has only the branch that is taken."""
    lines = SOURCE.splitlines()
    kept = [*lines[:2], lines[5], "y = short + 1 }"] if not mode else [*lines[:3], "y = long + 1 }"]
    kept = [*lines[:4], "y = picked * arange(T - 11) + 1 }"] if mode and steps > 11 else kept
    plain = cgraph.compile_source("\n".join(kept), weights=model.weights, strict=False, device="cpu")
    return plain(*inputs(mode, steps, index))


@pytest.mark.parametrize("stage", [None, "parsed", "optimized"])
def test_only_what_is_needed_is_checked(stage, device):
    model = cgraph.compile_source(SOURCE, seed=0, device=device, precision="f32")
    if stage:
        model = cgraph.compile_source(model.dump(stage), weights=model.weights, device=device, precision="f32")
    for call in CALLS * 2:
        assert_close(model(*inputs(*call)), expected(model, *call), 2e-5)
    for call, message in (((1, 8, 0), "T = 8"), ((0, 1, 0), "T = 1"), ((1, 14, 50), "found 50")):
        with pytest.raises(cgraph.InputError, match=message):
            model(*inputs(*call))


@needs_compiler
def test_generated_kernels_run_only_where_they_are_reached(tmp_path):
    model = cgraph.compile_source(SOURCE, seed=0, device="cpu", precision="f32")
    for call in CALLS:
        assert_close(run_generated(model, inputs(*call), tmp_path)[0], expected(model, *call), 2e-5)
    dims = {"N": 2, "T": 3, "K": 0}
    ran = [name for kernel in model._program.kernels if not kernel.is_empty(dims) for name in kernel.operations]
    assert ran == ["tanh", "conv1d", "cond", "add"]


def test_reports_leave_out_what_is_not_reached(device):
    model = cgraph.compile_source(SOURCE, seed=0, device=device, precision="f32")
    for call in CALLS:
        assert model.compare(*inputs(*call)).agrees
        profile = model.profile(*inputs(*call))
        assert all(each.bytes >= 0 for each in profile.kernels) and "µs" in model.draw("dot", profile)
    assert "it is not taken" in model.explain(N=2, T=3, K=0) and "only where K is 1" in model.explain()
    assert model.draw("dot", N=2, T=3, K=0)


def test_a_value_that_is_fetched_is_checked_whichever_way_the_choice_goes(device):
    model = cgraph.compile_source(SOURCE, seed=0, device=device)
    assert model.fetch("long", *inputs(0, 10, 0)).shape == (2, 3, 2)
    with pytest.raises(cgraph.InputError, match="T = 3"):
        model.fetch("long", *inputs(0, 3, 0))


def test_a_predicate_is_computed_only_if_its_choice_is_reached():
    model = one_line("x: f32[T], c: bool[]", "cond(c, cond(select(x, 0, 5) > 0, x, -x), 2 * x)")
    assert model([1, 2], False).tolist() == [2, 4] and model([1, 0, 0, 0, 0, -1], True)[0] == -1
    with pytest.raises(cgraph.InputError, match="no index 5"):
        model([1, 2], True)


def test_a_choice_whose_value_is_not_needed_still_decides_its_size(device):
    source = """graph g(x: f32[T], a: bool[], b: bool[]) -> (y) {
      part = cond(a, slice(x, 0, stop=2), x)
      y = cond(b, sum(part), sum(x)) + full([], size(part, 0))
    }"""
    model = cgraph.compile_source(source, device=device)
    assert [model(np.ones(5), a, b) for a in (True, False) for b in (True, False)] == [4, 7, 10, 10]


def test_what_one_branch_needs_is_no_fact_in_the_other():
    model = one_line("x: f32[1, 1, T]", "cond(T - 4, conv1d(x, 1, 5), slice(x, 2, stop=4) + full([3], 1.0))")
    assert model(np.ones((1, 1, 3))).tolist() == [[[2, 2, 2]]] and model(np.ones((1, 1, 6))).shape == (1, 1, 2)


def test_a_value_that_two_choices_need_is_checked_if_either_does():
    source = """graph g(x: f32[T], a: bool[], b: bool[]) -> (y) {
      fifth = select(x, 0, 5)
      y = cond(a, fifth, sum(x)) + cond(b, fifth, sum(x))
    }"""
    model = cgraph.compile_source(source, device="cpu")
    assert model([1, 2], False, False) == 6
    for flags in ((True, False), (False, True)):
        with pytest.raises(cgraph.InputError, match="no index 5"):
            model([1, 2], *flags)


def test_a_layer_in_a_branch_may_share_its_weights(device):
    shared = 'cond(c, conv1d(x, 1, 5, name="k"), x) |> pad([4, 0]) |> conv1d(1, 5, name="k")'
    assert one_line("x: f32[1, 1, T], c: bool[]", shared, device=device)(normal(1, 1, 2), False).shape == (1, 1, 2)


@pytest.mark.parametrize(
    "branch", ["reshape(x, [T // 3, -1])", "slice(x, 1, stop=T // (T // 3))", "sum(unfold(x, 1, 2, T // 3), 2)"]
)
def test_a_branch_that_is_not_taken_may_divide_a_size_by_zero(branch, device):
    model, x = one_line("x: f32[N, T], c: bool[]", f"cond(c, {branch}, x)", device=device), normal(2, 2)
    for each in (model, model.specialize(T=2)):
        assert_close(each(x, False), x, 0)
        assert each.compare(x, False).agrees and each.explain(K=0, N=2)
        with pytest.raises(cgraph.InputError):
            each(x, True)
    with pytest.raises(cgraph.InputError):
        model(x[:0], True)


def test_fixing_a_size_drops_the_nested_branches_that_it_does_not_suit(device):
    model = cgraph.compile_source(
        """graph g(x: f32[1, 1, T], a: bool[], b: bool[]) -> (y) {
          inner = cond(b, conv1d(x, 1, 5, name="five"), conv1d(x, 1, 4, name="four"))
          y = cond(a, inner, pad(x, [1, 0])) |> conv1d(1, 3, name="three")
        }""",
        seed=0,
        device=device,
    )
    for steps, suited in ((2, [(0, 0), (0, 1)]), (6, [(0, 0), (0, 1), (1, 0)])):
        fixed, x = model.specialize(T=steps), normal(1, 1, steps)
        for flags in np.ndindex(2, 2):
            if flags in suited:
                assert_close(fixed(x, *map(bool, flags)), model(x, *map(bool, flags)), 1e-6)
            else:
                with pytest.raises(cgraph.InputError):
                    fixed(x, *map(bool, flags))
    assert {*model.specialize(T=2).weights} == {"three.weight", "three.bias"}
    with pytest.raises(cgraph.InputError, match=r"needs at least 3.*T = 1"):
        model.specialize(T=1)


@pytest.mark.parametrize(
    "branch", ["conv1d(x, 1, 5) |> sum(2)", "reshape(x, [N, T // 2, 2]) |> amax(2) |> sum(1, keepdim=true)"]
)
def test_rows_with_lengths_need_not_suit_a_branch_that_is_not_taken(branch, device):
    model = one_line("x: f32[N, 1, T], c: bool[]", f"cond(c, {branch}, mean(x, 2))", device=device).with_lengths("T")
    for steps in (3, 4):
        x = normal(2, 1, steps)
        assert_close(model(x, False, [3, 1]), np.stack([x[0, :, :3].mean(1), x[1, :, 0]]), 1e-6)
        with pytest.raises(cgraph.InputError):
            model(x, True, [3, 1])


def test_what_a_choice_cannot_do_is_refused():
    with pytest.raises(cgraph.CompileError, match=r"(?s)made for a whole call.*specialize"):
        one_line("x: f32[T]", "cond(T - 3, x, -x)").stream("T")
    with pytest.raises(cgraph.CompileError, match="tensors that have lengths"):
        one_line("x: f32[N, T], n: i64[N], c: bool[]", "cond(c, with_lengths(x, n, 1), x)")
    with pytest.raises(cgraph.CompileError, match=r"`bool\[\]` to choose by"):
        one_line("x: f32[T]", "cond(x > 0, x, -x)")
