"""Cells in the language, and the paths that run them."""

import shutil

import numpy as np
import pytest
from support import TOLERANCE, assert_close, normal, one_line
from support.cells import CELLS, RESIDENT_CELLS, Layer
from support.host_kernels import needs_compiler, run_generated

import cgraph
from cgraph.compiler.ir.cell import Cell
from cgraph.compiler.ir.traits import Move
from cgraph.compiler.ir.trees import leaves, with_dims
from cgraph.compiler.recurrence.flattening import flattened
from cgraph.compiler.recurrence.hoisting import hoist
from cgraph.compiler.recurrence.running import CellRoutine
from cgraph.compiler.recurrence.splitting import split

OPTIONS = [{}, {"layers": 2, "bidirectional": True, "initial": True}, {"reverse": True, "batch_first": True}]
SIMPLE = 'cell c(x, n: int) -> (h) { state h: [n]  h = tanh(linear(x, n, name="wx") + linear(h, n, name="wh")) }'


def check(layer, model, inputs, results, tolerance):
    for result, expected in zip(results, layer.expected(model, inputs), strict=True):
        assert_close(result, expected, tolerance, layer.source)


def program(cell, call="c(x)", inputs="x: f32[T, N, 4]", **options):
    return cgraph.compile_source(
        f"{cell}\ngraph g({inputs}) -> (y) {{ y = {call} }}", **{"device": "cpu", "seed": 0} | options
    )


def cell_of(model):
    return next(cell for node in model._optimized for cell in leaves(node.op, Cell))


@pytest.mark.parametrize(("options", "precision"), [*zip(OPTIONS, ["f64", "f32", "f16"]), (OPTIONS[1], None)])
@pytest.mark.parametrize("name", CELLS)
def test_agrees_with_pytorch(name, options, precision, device):
    layer = Layer(name, 13, **options)
    model, inputs = layer.compile(precision=precision, device=device), layer.inputs(7, 3)
    for _ in range(1 if device == "cpu" else 3):  # the last is a CUDA graph's replay
        check(layer, model, inputs, model(*inputs), TOLERANCE[precision])


@needs_compiler
@pytest.mark.parametrize(("number", "name"), list(enumerate(CELLS)))
def test_kernels_for_each_step_agree_on_the_host(number, name, tmp_path):
    layer = Layer(name, 13, **OPTIONS[number % 3])
    model, inputs = layer.compile(precision="f64"), layer.inputs(4 + number % 2, 3)
    check(layer, model, inputs, run_generated(model, inputs, tmp_path), TOLERANCE["f64"])


@pytest.mark.parametrize("name", RESIDENT_CELLS)
def test_splitting_keeps_the_meaning_and_leaves_no_moves_in_the_loop(name):
    whole = with_dims(cell_of(Layer(name, 32).compile(precision="f64")), {"N": 3})
    parts = split(flattened(whole), 32)
    operands = [
        normal(5, *whole.sequences[0].shape),
        *(normal(*w.shape, seed=k) / 8 for k, w in enumerate(whole.weights)),
    ]
    first = {state.name: normal(1, *state.before.shape) for state in whole.states}
    expected, _ = CellRoutine(whole, 5, [False])(operands, [*first.values()], None)
    cut = [first[state.name][..., state.start :][..., : state.before.shape[1]] for state in parts.states]
    found, _ = CellRoutine(parts, 5, [False])(operands, cut, None)
    assert_close(np.concatenate(found, 2), np.concatenate(expected, 2), 1e-5)
    assert not any(isinstance(node.op, Move) for node in hoist(parts, 5, 2).loop)


@pytest.mark.parametrize(("name", "rows", "left"), [("peephole", 4, 4), ("minimal", 2, 2), ("independent", 2, 0)])
def test_the_inputs_products_are_hoisted_into_one(name, rows, left):
    hoisted = hoist(split(cell_of(Layer(name, 13).compile())), 5, 2)
    assert [node.types[0].shape[2] for node in hoisted.before if node.op.name == "linear"] == [2 * rows * 16]
    assert sum(node.op.name == "linear" for node in hoisted.loop) == left


@pytest.mark.parametrize("stage", ["parsed", "optimized"])
@pytest.mark.parametrize("name", CELLS)
def test_dump_compiles_back(name, stage):
    layer = Layer(name, 5, **OPTIONS[1])
    model, inputs = layer.compile(precision="f64"), layer.inputs(4, 3)
    for dims in ({}, {"N": 3, "T": 4}):
        again = cgraph.compile_source(model.dump(stage, **dims), weights=model.weights, device="cpu")
        check(layer, model, inputs, again(*inputs), TOLERANCE["f64"])


def test_weight_names():
    cell = "cell c(x) -> (h) { state h: [3]  weight gain: f32[3]  h = gain * linear(x, 3, name='w') + linear(h, 3) }"
    names = ["gain", "w.weight", "w.bias", "linear_0.weight", "linear_0.bias"]
    model = program(cell, 'c(x, 2, bidirectional=true, name="rnn")')
    assert list(model.weights) == [f"rnn.{n}_l{k}{way}" for k in (0, 1) for way in ("", "_reverse") for n in names]
    assert model.weights["rnn.w.weight_l1"].shape == (3, 6)
    plain = program(cell, "c(x, bias=false, init=ones)").weights
    assert list(plain) == ["c_0.gain_l0", "c_0.w.weight_l0", "c_0.linear_0.weight_l0"]
    assert (plain["c_0.w.weight_l0"] == 1).all()


def test_a_checkpoint_may_lack_l0_but_not_hide_a_direction():
    both = program(SIMPLE, 'c(x, 3, bidirectional=true, name="r")').weights
    as_cell = {name.removesuffix("_l0"): array for name, array in both.items() if name.endswith("_l0")}
    loaded = program(SIMPLE, 'c(x, 3, name="r")', weights=as_cell).weights
    assert np.array_equal(loaded["r.wh.weight_l0"], both["r.wh.weight_l0"])
    with pytest.raises(cgraph.WeightError, match="weight_l0_reverse` is not used"):
        program(SIMPLE, 'c(x, 3, name="r")', weights=both)


@pytest.mark.parametrize("precision", ["f64", "f16"])
def test_further_tensors_are_sequences_or_the_same_at_each_step(precision, device):
    cell = """block blend(a, b, share) -> (y) { y = a + share * (b - a) }
    cell c(x, keep, voice, w) -> (h) { state h: [4]  h = blend(tanh(cat([x, voice], 1) |> matmul(w)), h, keep) }"""
    inputs = "x: f32[T, N, 4], keep: f32[T, N, 1], voice: f32[N, 2], w: f32[6, 4]"
    model = program(cell, "c(x, keep, voice, w)", inputs, precision=precision, device=device)
    x, keep, voice, w = arrays = normal(5, 3, 4), np.abs(normal(5, 3, 1)) % 1, normal(3, 2), normal(6, 4) / 2
    h, expected = 0, []
    for t in range(5):
        h = keep[t] * h + (1 - keep[t]) * np.tanh(np.hstack([x[t], voice]) @ w)
        expected.append(h)
    assert_close(model(*arrays), expected, max(TOLERANCE[precision], 1e-6))
    assert "resident kernel" in model.dump("kernels") or precision == "f64"
    again = cgraph.compile_source(model.dump("optimized"), seed=0, device="cpu")
    assert_close(again(*arrays), expected, max(TOLERANCE[precision], 1e-6))


@pytest.fixture(params=["cpu", "resident", "per step", pytest.param("cuda", marks=pytest.mark.gpu)])
def run(request, tmp_path):
    """Runs a program on NumPy, on either path's emulated kernels, and on a GPU."""

    def on_any_path(arrays, *source, **options):
        if request.param in ("cpu", "cuda"):
            return program(*source, device=request.param, rnn="resident", **options)(*arrays)
        if not shutil.which("g++"):
            pytest.skip("there is no g++")
        model = program(*source, rnn="resident" if request.param == "resident" else "auto", **options)
        return run_generated(model, arrays, tmp_path)[0]

    return on_any_path


def test_a_slow_state_does_not_stall_in_half_precision(run):
    # In bf16, adding 1 sticks at 256.
    y = run([np.ones((600, 1, 4))], "cell c(x) -> (h) { state h: [4]  h = h + x }", precision="bf16")
    assert (y[-1] == 600).all()


def test_masks_counts_and_a_cast_output(run):
    cell = """cell c(x, keep, count) -> (y) {
      state h: [4]  h = where(keep, h, x * cast(count, f16) + h * (count > 1))  y = cast(h, f32) * 100000
    }"""
    rng, inputs = np.random.default_rng(0), "x: f16[T, N, 4], keep: bool[T, N, 1], count: i32[T, N, 4]"
    x, keep, count = rng.integers(-3, 4, (6, 3, 4)), rng.random((6, 3, 1)) < 0.4, rng.integers(0, 4, (6, 3, 4))
    h, expected = 0, []
    for t in range(6):
        h = np.where(keep[t], h, x[t] * count[t] + h * (count[t] > 1))
        expected.append(h * 100000)
    assert np.array_equal(run([x, keep, count], cell, "c(x, keep, count)", inputs), expected)


@pytest.mark.gpu
def test_tuning_leaves_a_chaotic_cell_on_its_resident_kernel(tmp_path):
    cell = "cell c(x) -> (h) { state h: [64]  h = tanh(x / 9 + linear(h, 64, init=normal(0, 0.5))) }"
    model = program(cell, inputs="x: f16[300, 2, 64]", device="cuda", cache_dir=tmp_path)
    assert "wrong" not in model.tune() and "runs as    resident kernel" in model.explain()


def test_a_cell_shadows_a_built_in_and_its_words_stay_names(device):
    cell = "cell lstm(cell) -> (state) { state state: [4]  state = state + cell }"
    x = normal(5, 2, 4)
    model = program(cell, "x |> lstm(state=unsqueeze(sum(x, 0), 0))", device=device)
    assert_close(model(x), x.cumsum(0) + x.sum(0), 1e-6)
    assert model(x[:, :0]).shape == (5, 0, 4)


@pytest.mark.parametrize(
    ("body", "call", "code", "words"),
    [
        ("h = cond(sum(h) > 0, h, x)", "c(x)", "E0207", "`cond` cannot be used inside a cell"),
        ("h = inner(x)", "c(x)", "E0207", "`gru` cannot be given `lengths`"),
        ("h = c(x)", "c(x)", "E0107", "the cell `c` calls itself"),
        ("h = argmax(x, 1, keepdim=true)", "c(x)", "E0207", "but the step leaves it as i64[N, 1]"),
        ("a, h = chunk(linear(h, 8), 2)", "c(x)", "E0207", "`chunk` would work across the batch; give it `dim=-1`"),
        ("h = linear(cat([linear(x, 3), h]), 4)", "c(x)", "E0207", "`cat` would work across the batch"),
        ("h = linear(h, 5)", "c(x)", "E0207", "is f32[N, 4], but the step leaves it as f32[N, 5]"),
        ("h = 1", "c(x)", "E0207", "a result of `c` must be [N, ...], found 1"),
        ("state g: [2, 0]", "c(x)", "E0202", "needs sizes from 1 up"),
        ("state h: [4]", "c(x)", "E0103", "declared twice"),
        ("state x: [4]", "c(x)", "E0103", "cannot also name a state"),
        ("state g: [4], init=ones", "c(x)", "E0101", "declared by its shape and type alone"),
        ("", "c(x, g=x)", "E0104", "has no argument `g`"),
        ("", "c(x, h=sum(x, 0))", "E0203", "the initial `h` of `c` must have the shape [1, N, 4]"),
        ("", "c(sum(x, [0, 1]))", "E0203", "`c` needs an input of rank 2 or more"),
        ("", "c(3)", "E0105", "must be a tensor"),
        ("", "c(x, reverse=true, bidirectional=true)", "E0105", "cannot be both"),
        ("", "c(x, num_layers=0)", "E0105", "at least 1"),
        ("", "c(x, weight=[x])", "E0104", "1 tensor too many"),
        ("h = linear(h, 4)", "c(x, weight=[])", "E0104", "lacks a tensor in `weight` for `linear_0.weight_l0`"),
        ("", "stateful(x)", "E0207", "only a cell has states"),
        ("", "two(x, bidirectional=true)", "E0203", "joins its directions along"),
        ("", "c(x, steps=0)", "E0202", "needs at least one step"),
        ("", "c(x, steps=3, num_layers=2)", "E0105", "has one layer if it is given `steps`"),
        ("", "idle()", "E0104", "has no input, and so needs `steps`"),
    ],
)
def test_mistakes(body, call, code, words):
    others = """block inner(x) -> (y) { y = squeeze(gru(unsqueeze(x, 0), 4, lengths=argmax(x, 1)), 0) }
    cell idle() -> (h) { state h: [1] }  block stateful(x) -> (x) { state s: [1] }
    cell two(x) -> (a, b) { a = x  b = sum(x, 1) }"""
    with pytest.raises(cgraph.CompileError) as caught:
        program(f"{others}\ncell c(x) -> (h) {{ state h: [4] {body} }}", call)
    (diagnostic,) = caught.value.diagnostics
    assert diagnostic.code == code and words in diagnostic.message, caught.value


@pytest.mark.parametrize(
    ("layer", "precision", "reason", "fallback"),
    [
        (Layer("gru", 8), "f32", "not strict f32", "cuDNN RNN"),
        (Layer("ligru", 8), "f64", "no f64", "kernels for each step"),
        (Layer("attention", 8), "f16", "cannot be done within a resident step", "kernels for each step"),
        (Layer("rnn", 5000, more="init=zeros"), "f16", "take 47.7 MiB and do not fit", "cuDNN RNN"),
    ],
)
def test_explain_says_why_there_is_no_resident_kernel(layer, precision, reason, fallback, device):
    report = cgraph.compile_source(layer.source, precision=precision, device=device).explain(T=3, N=2)
    assert f"runs as    {fallback}" in report and reason in report
    with pytest.raises(cgraph.CompileError, match=f'`rnn="resident"` cannot be met: .*{reason}'):
        cgraph.compile_source(layer.source, precision=precision, device=device, rnn="resident")


def test_the_option_forces_a_path(device):
    for path, title in [("auto", "resident kernel"), ("resident", "resident kernel"), ("cudnn", "cuDNN RNN")]:
        assert f"runs as    {title}" in one_line("x: f16[9, 2, 4]", "gru(x, 8)", rnn=path, device=device).explain()
    with pytest.raises(cgraph.CompileError, match="cuDNN has no cell `c`") as caught:
        program(SIMPLE, "c(x, 3)", rnn="cudnn", device=device)
    assert caught.value.diagnostics[0].line == 2
    with pytest.raises(cgraph.CompileError, match="`rnn` must be one of"):
        program(SIMPLE, "c(x, 3)", rnn="fast")


def test_no_name_from_a_program_reaches_the_cuda():
    cell = "cell größe(eingang) -> (zustand) { state zustand: [4]  zustand = eingang + linear(zustand, 4, name='*/') }"
    code = [line.partition("//")[0] for line in program(cell, "größe(x)").dump("cuda").splitlines()]
    assert not any(word in line for line in code for word in ("größe", "eingang", "zustand", "*/"))


def test_the_final_states_keep_the_inputs_type_when_later_layers_are_wider(device):
    cell = "cell c(x) -> (y) { state h: [4]  h = h + x  y = cast(h, f32) }"
    source = f"{cell} graph g(x: f16[T, N, 4]) -> (h) {{ _, h = c(x, num_layers=2) }}"
    for text in (source, cgraph.compile_source(source, device="cpu").dump("parsed")):
        h = cgraph.compile_source(text, seed=0, device=device)(np.ones((3, 1, 4)))
        assert h.dtype == np.float16 and h[:, 0, 0].tolist() == [3, 6]
