"""`vjp`, and what `training=True` turns on: dropout and batch statistics."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import assert_close, normal, one_line
from support.gradients import assert_same_gradients, assert_slope_agrees, cotangents_for, gradients_of
from support.host_kernels import needs_compiler, with_generated_gradients
from support.random_networks import lively

import cgraph

TWO = """graph g(x: f32[N, 3], k: i32[N]) -> (y, best, z) {
  weight scale: f32[2], requires_grad=false
  weight spare: f32[1]
  y = x |> linear(2, name="fc") |> batch_norm(name="bn") |> mul(scale) |> tanh
  best = argmax(y, 1) + k
  z = sum(x)
}"""


def test_a_pullback_names_the_floats_that_train(device):
    model, x = lively(TWO, device=device), normal(4, 3)
    result, pullback = model.vjp(x, k=[0, 1, 2, 3])
    assert_close(result.y, model(x, [0, 1, 2, 3]).y, 1e-5)
    gradients = pullback(np.ones((4, 2)), 2.0)
    assert [*gradients.inputs] == ["x"] and gradients.inputs["x"].dtype == np.float32
    assert [*gradients.weights] == ["spare", "fc.weight", "fc.bias", "bn.weight", "bn.bias"]
    assert not gradients.weights["spare"].any() and not pullback.statistics
    for same in (pullback(np.ones((4, 2)), None, 2.0), pullback(z=2.0, y=np.ones((4, 2)))):
        assert np.array_equal(same.inputs["x"], gradients.inputs["x"])
    only_z = pullback(None, 2.0)
    assert (only_z.inputs["x"] == 2).all() and not only_z.weights["fc.weight"].any()


def test_a_pullback_does_not_see_later_changes_to_the_inputs_or_the_results(device):
    model, x = one_line("x: f32[N]", "exp(x * x)", device=device), np.array([1.0, 2], np.float32)
    y, pullback = model.vjp(x)
    expected = 2 * x * y
    x[:], y[:] = np.nan, np.nan
    assert_close(pullback(np.ones(2)).inputs["x"], expected, 1e-6)


def test_gradients_come_in_the_library_of_the_inputs():
    _, pullback = lively(TWO).vjp(torch.ones(4, 3), torch.zeros(4, dtype=torch.int32))
    gradients = pullback(torch.ones(4, 2), None)
    assert all(isinstance(each, torch.Tensor) for each in (gradients.inputs | gradients.weights).values())


@pytest.mark.parametrize(
    ("positional", "named", "complaint"),
    [
        ([np.ones((4, 2))], {}, "for each of `y`, `z`; found 1 cotangent"),
        ([None] * 4, {}, "found 4 cotangents"),
        ([None, None], {"y": None}, "found 2 cotangents and `y`"),
        ([None], {"z": None, "w": None}, "for each of"),
        ([np.ones((3, 2)), None], {}, r"cotangent of `y` must have the shape \[4, 2\], found \[3, 2\]"),
        (["one", None], {}, "cotangent of `y` cannot be used"),
        ([np.ones((4, 2), complex), None], {}, "`y`.*complex"),
    ],
)
def test_wrong_cotangents_are_refused(positional, named, complaint):
    with pytest.raises(cgraph.InputError, match=complaint):
        lively(TWO).vjp(normal(4, 3), [0] * 4)[1](*positional, **named)


def test_a_model_without_weights_has_a_dump_but_no_gradients():
    model = cgraph.compile_source(TWO, device="cpu")
    assert "grad_fc_weight" in model.dump("gradient") and "grad_scale" not in model.dump("gradient")
    for use in (lambda: model.vjp(normal(4, 3), [0] * 4), model.to_torch):
        with pytest.raises(cgraph.WeightError, match="given no weights"):
            use()


def kept(model, *inputs, seed=0):
    return model.vjp(*inputs, training=True, seed=seed)[0] != 0


@pytest.mark.parametrize("p", [0.1, 0.5, 0.9, 1])
def test_dropout_drops_its_share_and_scales_the_rest(p, device):
    model, x = one_line("x: f32[N, 500]", f"dropout(x, {p})", device=device), np.ones((400, 500), np.float32)
    assert np.array_equal(model(x), x) and np.array_equal(model.vjp(x)[0], x)
    y, pullback = model.vjp(x, training=True, seed=0)
    assert abs((y == 0).mean() - p) < 0.005 and np.allclose(y[y != 0] * (1 - p), 1)
    assert np.array_equal(pullback(x).inputs["x"], y)


def test_masks_are_independent_of_one_another_and_of_their_neighbours():
    model, x = one_line("x: f32[N, 512]", "stack([dropout(x), dropout(x)])"), np.ones((512, 512))
    (a, b), (c, _) = (kept(model, x, seed=seed) for seed in (0, 1))
    others = [b, c, kept(model, x, seed=None)[0], *(np.roll(a, shift) for shift in (1, 2, 32, 512, 1 << 16))]
    assert all(abs((a == other).mean() - 0.5) < 0.005 for other in others)
    assert np.array_equal(kept(model, x)[0], a)


@needs_compiler
def test_generated_kernels_draw_the_same_masks(tmp_path):
    model, x = (lambda: one_line("x: f32[N, 50]", "dropout(x, 0.3)")), np.ones((20, 50), np.float32)
    assert np.array_equal(kept(with_generated_gradients(model(), tmp_path), x), kept(model(), x))


def test_a_mask_is_the_same_along_broadcast_dims():
    mask = kept(one_line("x: f32[N, 8, T]", "dropout(x, broadcast_dims=2)"), np.ones((9, 8, 5)))
    assert (mask == mask[..., :1]).all() and 0.3 < mask.mean() < 0.7


@pytest.mark.parametrize("derive", [lambda m: m.batched(), lambda m: m.specialize(N=3), lambda m: m.with_lengths("T")])
def test_models_made_from_a_model_train_as_it_does(derive):
    source = """graph g(x: f32[N, 4, T]) -> (y, z) { weight w: f32[4, 1], requires_grad=false
      y = stack([dropout(x), dropout(x)], 1)  z = batch_norm(x * w, momentum=0.5, name="bn") }"""
    model = derive(lively(source))
    inputs = [np.ones([{"N": 3, "T": 50, "B": 2}.get(str(n), n) for n in model.inputs["x"].shape]), [50, 50, 50]]
    result, pullback = model.vjp(*inputs[: len(model.inputs)], training=True, seed=0)
    assert 0.4 < (result.y[..., 0, :, :] == result.y[..., 1, :, :]).mean() < 0.6
    assert [*pullback(*cotangents_for(result)).weights] == ["bn.weight", "bn.bias"]
    assert_close(pullback.statistics["bn.running_var"], model.weights["bn.running_var"] / 2, 1e-5)


@pytest.mark.parametrize("options", ["", "batch_first=true", "bidirectional=true"])
@pytest.mark.parametrize("locked", [False, True])
def test_a_cell_draws_a_mask_at_each_step_unless_it_is_locked(locked, options, device):
    source = f"""cell c(x) -> (y) {{ state h: [8]  h = h + x  y = dropout(h, locked={str(locked).lower()}) }}
    graph g(x: f32[A, B, 8]) -> (y) {{ y = c(x, {options}) }}"""
    mask = kept(lively(source, device=device), np.ones((20, 20, 8)))
    mask = mask.swapaxes(0, 1) if "batch_first" in options else mask
    assert (mask == mask[:1]).all() == locked and not (mask == mask[:, :1]).all()
    assert "bidirectional" not in options or 0.35 < (mask[..., :8] == mask[..., 8:]).mean() < 0.65


CELLS = """cell c(x) -> (h) {
  state h: [3]  weight w: f32[3, 3]
  h = tanh(linear(dropout(x, 0.3), 3) + matmul(dropout(h, 0.3, locked=true), dropout(w, 0.3, locked=true)))
}
cell outer(x) -> (h) {
  state h: [2, 3]
  rows = h + reshape(linear(x, 6), [size(x, 0), 2, 3])
  h = rows |> c(batch_first=true) |> gru(3, 2, batch_first=true, dropout=0.3)
}"""
DROPPING = [
    "lstm(x, 3, 3, bidirectional=true, dropout=0.4)",
    "c(x, 2, bidirectional=true, dropout=0.4, lengths=n)",
    "outer(x)",
    "x |> with_lengths(n, 0) |> dropout(0.2) |> batch_norm(dim=2) |> gru(3, 2, dropout=0.5, reverse=true)",
]


@pytest.mark.parametrize("call", DROPPING)
def test_the_gradient_in_training_is_that_of_the_masked_run(call, device):
    source = f"{CELLS}\ngraph g(x: f32[T, N, 4], n: i32[N]) -> (y) {{ y = {call} }}"
    model, inputs = lively(source, precision="f64", device=device), [normal(5, 3, 4).astype(float), np.array([5, 2, 3])]
    assert_slope_agrees(model, inputs, training=True, seed=3)
    assert not np.allclose(model.vjp(*inputs, training=True, seed=3)[0], model(*inputs))
    assert_close(model.vjp(*inputs)[0], model(*inputs), 1e-12)


def test_dropout_leaves_the_kernels_of_inference_as_they_were():
    source = """graph g(x: f16[N, 8, T]) -> (y) {{
      y = x |> conv1d(8, 3) {} |> batch_norm |> relu |> permute([2, 0, 1]) |> lstm(8, 2{}) }}"""
    plain, dropping = (lively(source.format(*parts)) for parts in (("", ""), ("|> dropout |> detach", ", dropout=0.5")))
    assert plain.dump("kernels") == dropping.dump("kernels")


@pytest.mark.parametrize("shape", [(6, 3), (4, 3, 5), (2, 3, 2, 4)])
@pytest.mark.parametrize("kind", ["batch_norm", "instance_norm"])
def test_a_norm_trains_as_in_pytorch(kind, shape, device):
    if kind == "instance_norm" and len(shape) == 2:
        shape = (1, 3, 7)
    tracking = ", affine=true, track_running_stats=true" * (kind == "instance_norm")
    source = f'graph g(x: f32{list(shape)}) -> (y) {{ y = {kind}(x, momentum=0.3, name="n"{tracking}) }}'
    model, x = lively(source, precision="f64", device=device), normal(*shape).astype(float) + 100
    own = {name: torch.tensor(each) for name, each in {"x": x, **model.weights}.items()}
    sources = {name: own[name].requires_grad_() for name in ("x", "n.weight", "n.bias")}
    expected = getattr(F, kind)(
        own["x"], own["n.running_mean"], own["n.running_var"], own["n.weight"], own["n.bias"], True, 0.3
    )
    (g,), (y, pullback) = cotangents_for(expected), model.vjp(x, training=True)
    expected.backward(torch.tensor(g).double())
    assert_close(y, expected.detach(), 1e-10)
    assert_same_gradients(pullback.statistics, {name: own[name].numpy() for name in own.keys() - sources.keys()}, 1e-10)
    wanted = {name: each.grad.numpy() for name, each in sources.items()}
    assert_same_gradients(gradients_of(model, [x], [g], training=True), wanted, 1e-9)


def test_batch_statistics_count_only_what_is_real(device):
    norm = 'batch_norm(dim={}, name="n")'
    padded = lively(
        f"graph g(x: f32[N, T, 3], n: i32[N]) -> (y) {{ y = x |> with_lengths(n, 1) |> {norm.format(2)} }}",
        precision="f64",
        device=device,
    )
    packed = lively(f"graph g(x: f32[S, 3]) -> (y) {{ y = x |> {norm.format(1)} }}", precision="f64")
    x, g, lengths = normal(4, 6, 3), normal(4, 6, 3, seed=1), np.array([6, 0, 1, 4])
    is_real = np.arange(6) < lengths[:, None]
    x[~is_real] = g[~is_real] = np.nan
    (y, pullback), (wanted, other) = padded.vjp(x, lengths, training=True), packed.vjp(x[is_real], training=True)
    assert_close(y[is_real], wanted, 1e-10)
    assert_same_gradients(pullback.statistics, other.statistics, 1e-10)
    assert_same_gradients(pullback(g).weights, other(g[is_real]).weights, 1e-10)
    assert_close(pullback(g).inputs["x"][is_real], other(g[is_real]).inputs["x"], 1e-10)


@pytest.mark.parametrize("statistics", ["batch", "instance"])
@pytest.mark.parametrize(("lengths", "expected"), [([2, 0], [5, 2]), ([1, 0], [4, 1]), ([0, 0], [0, 1])])
def test_too_few_elements_leave_a_statistic_as_it_is(statistics, lengths, expected):
    call = f'x |> with_lengths(n, 2) |> batch_norm(momentum=1, statistics="{statistics}")'
    _, pullback = one_line("x: f32[N, 1, T], n: i32[N]", call).vjp([[[4.0, 6]]] * 2, lengths, training=True)
    assert [each.item() for each in pullback.statistics.values()] == expected


@pytest.mark.parametrize(("twice", "moves"), [(False, 1), (True, 2)])
def test_a_norm_moves_its_statistics_once_for_each_use_that_runs(twice, moves, device):
    source = """graph g(x: f32[N, 1], twice: bool[]) -> (y) {
      y = batch_norm(x, momentum=0.5, name="n") + cond(twice, batch_norm(x * 1.0, momentum=0.5, name="n"), x)
        + batch_norm(x, statistics="stored", name="fixed") }"""
    model = cgraph.compile_source(source, seed=0, device=device)
    statistics = model.vjp(np.array([[7.0], [9]]), twice, training=True)[1].statistics
    assert statistics.keys() == {"n.running_mean", "n.running_var"}
    assert statistics["n.running_mean"] == 8 * (1 - 0.5**moves)


REFUSED = {
    "`locked` is for a `dropout` inside a cell": "dropout(x, locked=true)",
    "only if the mask has the batch": "connecting(x)",
    "cannot take a batch's statistics": "normed(x)",
    "padding could change a row": "x |> batch_norm(dim=2) |> with_lengths(n, 0)",
    "a `cond` depend on this `dropout`": "cond(sum(dropout(x)) > 0, x, -x)",
    "cannot be trained: it is a test": 'inference_only(x, "it is a test")',
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_train_is_refused_and_still_has_a_gradient(cause):
    model = lively(f"""
    cell connecting(x) -> (h) {{ state h: [4]  weight w: f32[4, 4]  h = x + matmul(h, dropout(w)) }}
    cell normed(x) -> (h) {{ state h: [4]  h = batch_norm(x + h) }}
    graph g(x: f32[T, N, 4], n: i32[N]) -> (y) {{ y = {REFUSED[cause]} }}""", precision="f64")  # fmt: skip
    inputs = [normal(3, 2, 4).astype(float), np.array([3, 2])]
    with pytest.raises(cgraph.CompileError, match=cause):
        model.vjp(*inputs, training=True)
    assert_slope_agrees(model, inputs)


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        ("dropout(x, 1.5)", "`p` from 0 to 1"),
        ("gru(x, 2, 2, dropout=-1)", "`dropout` from 0 to 1"),
        ("batch_norm(x, momentum=2)", "`momentum` from 0 to 1"),
        ("detach(x, x)", "boolean `mask`"),
        ("detach(sum(x, 0), x > 0)", "the input of `detach`"),
        ('linear(x, 2, name="l")  weight w: f32[2], name="l.bias", requires_grad=false', "frozen here, but not"),
    ],
)
def test_wrong_arguments_are_refused(call, complaint):
    with pytest.raises(cgraph.CompileError, match=complaint):
        one_line("x: f32[T, 2, 4]", call)
