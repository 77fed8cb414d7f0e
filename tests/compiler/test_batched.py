"""Row `i` of a batched model is the old model on row `i`."""

import contextlib
import re

import numpy as np
import pytest
from hypothesis import Phase, assume
from support import TOLERANCE, assert_close, kernels, normal, one_line, random_cases, search, several  # noqa: F401
from support.case_drawing import cases
from support.cells import CELLS, Layer
from support.host_kernels import needs_compiler, run_generated, runs_without_cudnn
from support.random_networks import assert_agree, lively, network
from support.random_programs import programs

import cgraph
from cgraph.compiler.batching.rules import rule_for
from cgraph.compiler.ir.graph import Input, Op, Weight
from cgraph.compiler.library import OPERATIONS
from cgraph.compiler.ops.filling import Full
from cgraph.compiler.ops.indexing import Arange

pytestmark = pytest.mark.filterwarnings("ignore::cgraph.grammar.diagnostics.ProgramWarning")
REFUSED = {"pack", "unpack"}


def rows_like(model, inputs, count=3):
    """The inputs, and then variations of them that the model accepts."""
    rng, rows = np.random.default_rng(0), [inputs]

    def varied(array, integers):
        if array.dtype.kind == "f":
            return np.asarray(array * rng.choice([0.5, 1, 1.5], array.shape))
        return rng.permutation(array.ravel()).reshape(array.shape) if integers else array

    for integers in [True] * count + [False] * count:
        row = [varied(each, integers) for each in inputs]
        with contextlib.suppress(cgraph.InputError):
            if len(rows) < count and shapes(model(*row)) == shapes(model(*inputs)):
                rows.append(row)
    return rows


def shapes(results):
    return [each.shape for each in several(results)]


def assert_rows(model, rows, tolerance=1e-9, run=lambda model, inputs: model(*inputs), batched=None):
    batched = batched or model.batched()
    results = several(run(batched, [np.stack(each) for each in zip(*rows)]))
    for k, row in enumerate(rows):
        for result, expected in zip(results, several(model(*row)), strict=True):
            assert result.dtype == expected.dtype and len(result) == len(rows), batched.source
            assert_close(result[k], expected, tolerance * (expected.dtype.kind not in "bi"), batched.source)
    return results


def kinds_of(base):
    return [kind for each in base.__subclasses__() for kind in (each, *kinds_of(each))]


def test_every_operation_has_a_rule_or_a_refusal():
    concrete = {kind for kind in kinds_of(Op) if not kind.__subclasses__() and kind.__module__.startswith("cgraph")}
    in_programs = {kind for kind in concrete if not re.search(r"\.kernels\.|\.unit_ops", kind.__module__)}
    without_operands = {Input, Weight, Full, Arange}
    assert len(in_programs) > 30 and {kind for kind in in_programs if not rule_for(kind)} == without_operands


@pytest.mark.parametrize("operation", OPERATIONS)
def test_every_operation(operation, device):
    for case in cases(operation, 6 if device == "cpu" else 2, "batched"):
        model, inputs, _ = case.prepare("f64", device)
        if operation in REFUSED:
            with pytest.raises(cgraph.CompileError, match=r"E0210.*cannot batch"):
                model.batched()
        elif inputs:
            assert_rows(model, rows_like(model, inputs))


@needs_compiler
@pytest.mark.parametrize("operation", [name for name in OPERATIONS if name not in REFUSED])
def test_every_operation_on_the_host(operation, tmp_path):
    for case in cases(operation, 1, "batched on the host"):
        model, inputs, _ = case.prepare("f64", "cpu")
        if not (inputs and runs_without_cudnn(model._program)):
            pytest.skip("it has no input, or needs cuDNN")
        assert_rows(model, rows_like(model, inputs), run=lambda *call: run_generated(*call, tmp_path))


def check_program(program, device="cpu", run=lambda model, inputs: model(*inputs)):
    """The first row is the program's own, whose bounds are known at every precision. In f64, every row is checked."""
    assume(program.inputs)
    model = cgraph.compile_source(program.source, weights=program.weights, precision=program.precision, device=device)
    try:
        batched = model.batched()
    except cgraph.CompileError as refusal:
        assert "cannot batch" in str(refusal) and "pack(" in program.source
        return
    assert batched.weights.keys() == model.weights.keys()
    rows = rows_like(model, program.arrays)
    if program.precision == "f64":
        results = assert_rows(model, rows, 1e-8, run, batched)
    else:
        results = several(run(batched, [np.stack(each) for each in zip(*rows)]))
    program.check([result[0] for result in results], batched.source)


@pytest.mark.rounds(1)
def test_random_programs(round):
    search(lambda program: check_program(program), 50, f"batched {round}", programs())


@needs_compiler
@pytest.mark.rounds(1)
def test_random_programs_on_the_host(round, tmp_path):
    def run(model, inputs):
        assume(runs_without_cudnn(model._program))
        return run_generated(model, inputs, tmp_path)

    search(lambda program: check_program(program, run=run), 10, f"batched on the host {round}", programs())


@pytest.mark.gpu
@pytest.mark.rounds(2)
def test_random_programs_on_the_gpu(round):
    search(lambda program: check_program(program, "cuda"), 15, f"gpu {round}", programs(), phases=[Phase.generate])


@pytest.mark.parametrize(
    ("shapes", "expression"),
    [
        ("2 5, 3 5, 3", "linear(a, weight=b, bias=c)"),
        ("5, 3 5", "linear(a, weight=b, bias=false)"),
        ("2 4 5, 3", "linear(a, 3, bias=b)"),
        ("3 5", "linear(arange(10) |> reshape([2, 5]) |> cast(f64), weight=a)"),
        ("2 4 9, 6 2 3, 6", 'conv1d(a, weight=b, bias=c, groups=2, stride=2, padding="same")'),
        ("1 2 6 5, 3 2 2 3", 'conv2d(a, weight=b, dilation=[2, 1], padding=1, padding_mode="reflect")'),
        ("2 4 9, 3", "conv1d(a, 3, 2, bias=b)"),
        ("2 4 5, 4 3 3, 6", "conv_transpose1d(a, weight=b, bias=c, groups=2, stride=2, padding=1, output_padding=1)"),
        ("1 2 3 4, 2 3 2 3", "conv_transpose2d(a, weight=b, stride=[1, 2])"),
        ("2 3 4, 3 4, 3 4", "layer_norm(a, weight=b, bias=c)"),
        ("2 4 5, 4", "group_norm(a, 2, weight=b)"),
        ("2 4 5, 4, 4", "batch_norm(a, running_mean=b, running_var=abs(c), weight=c)"),
        ("2 4 5, 4", "prelu(a, weight=b)"),
        ("6 3", "embedding(arange(4) + 1, weight=a)"),
        ("4 4", "matmul(a, a) + linear(a, weight=a)"),
        ("3 1 4, 1 1 4", "gru(a, 4, h=b) + gru(full([3, 1, 4], 0.5), 4, h=b) + gru(a, 4, h=full([1, 1, 4], 0.5))"),
        ("1 1 4", "gru(a, 4, h=a, batch_first=true)"),
        ("1 2, 1 3", "cat([a, full([1, 2], 3.0), b], 1)"),
        ("1 2", "full([3], 2.0)"),
        ("", "sum(a) + amax(a) * arange(3)"),
    ],
)
def test_weights_that_depend_on_the_inputs_and_operands_that_do_not(shapes, expression, device):
    shapes = [[*map(int, each.split())] for each in shapes.split(",")]
    declared = ", ".join(f"{name}: f32{shape}" for name, shape in zip("abc", shapes))
    model = one_line(declared, expression, precision="f64", device=device)
    assert_rows(model, [[normal(*shape, seed=3 * row + k) for k, shape in enumerate(shapes)] for row in range(3)])


@pytest.mark.parametrize("name", CELLS)
def test_cells(name, device):
    k = [*CELLS].index(name)
    layer = Layer(name, 4, 1 + k % 2, bidirectional=k % 3 == 0, batch_first=k % 2 == 0, initial=k % 4 < 2)
    model = layer.compile(precision="f64", device=device)
    for each, batch in ((model, 2), (model.specialize(N=1), 1)):
        assert_rows(each, rows_like(each, layer.inputs(5, batch)))


GATED = """cell gated(x, gain, shift) -> (h) {
  state h: [4]
  h = tanh(linear(cat([x, h, shift], dim=-1), 4, name="step") * sigmoid(gain))
}
"""


@pytest.mark.parametrize(("batch", "gain"), [(1, []), (1, [4]), (2, [4]), (2, [1, 4]), (2, [2, 4])])
@pytest.mark.parametrize("shift", ["shift", "full([size(x, 1), 3], 0.5)"])
def test_a_cells_other_arguments(batch, gain, shift, device):
    inputs = f"x: f32[T, {batch}, 2], gain: f32{gain}, shift: f32[{batch}, 3]"
    source = f"{GATED}graph g({inputs}) -> (y) {{ y = gated(x, gain, {shift}) }}"
    model = lively(source, precision="f64", device=device)
    assert_rows(model, rows_like(model, [normal(5, batch, 2), normal(*gain), normal(batch, 3)]))


@pytest.mark.parametrize("weights", ["[w, w]", "[w, w, -w, w * w], bidirectional=true", "[w, w, -w, w], num_layers=2"])
def test_each_row_brings_its_own_recurrent_weights(weights, device):
    call = f"rnn(x, 2, bias=false, weight={weights})"
    model = one_line("x: f32[T, 1, 2], w: f32[2, 2]", call, precision="f32", device=device)
    assert_rows(model, [[normal(4, 1, 2, seed=k), normal(2, 2, seed=k + 2)] for k in range(2)], 1e-4)
    assert_rows(model.specialize(w=normal(2, 2)), [[normal(4, 1, 2, seed=k)] for k in range(2)], 1e-5)


def test_each_row_makes_its_own_choice(device):
    either = "cond(rate == 2, conv1d(x, 2, 5) |> amax(2), x |> conv1d(2, 2) |> sum(2))"
    model = one_line("x: f32[1, 3, T], rate: i64[]", either, precision="f64", device=device)
    for length, rates in ((6, [2, 1, 2]), (6, [2, 2]), (3, [1, 1])):
        assert_rows(model, [[normal(1, 3, length, seed=k), np.array(rate)] for k, rate in enumerate(rates)])
    with pytest.raises(cgraph.InputError, match="needs at least 5"):
        model.batched()(normal(2, 1, 3, 3), [1, 2])
    with pytest.raises(cgraph.CompileError, match=r"(?s)could differ in size.*specialize"):
        one_line("x: f32[T], cut: bool[]", "cond(cut, slice(x, 0, 1), x)").batched()


def test_a_choice_by_size(device):
    model = one_line("x: f32[1, 3, T]", "cond(T - 4, conv1d(x, 2, 5), x)", precision="f64", device=device)
    for length in (3, 7):
        assert_rows(model, [[normal(1, 3, length, seed=k)] for k in range(2)])


def test_indices_and_sizes_are_still_checked(device):
    model = one_line("x: i64[T]", "embedding(x, 5, 2)  _ = sym_constrain_range(T, min=2)", device=device)
    with pytest.raises(cgraph.InputError, match="5"):
        model.batched()([[0, 1], [2, 5]])
    with pytest.raises(cgraph.InputError, match="at least 2"):
        model.batched()([[0], [2]])


@pytest.mark.parametrize("seed", range(12))
def test_a_model_with_lengths(seed, device):
    net = network(seed)
    model = net.compile(marked=True, precision="f64", device=device)
    model = model.specialize(N=1 + seed % 4) if seed % 2 == 0 else model
    count = 1 + seed % 4
    lengths = np.random.default_rng(seed).integers(0, 41, (3, count), np.int32)
    assert_rows(model, [[normal(count, net.channels, 40, seed=k), lengths[k]] for k in range(3)])
    with pytest.raises(cgraph.InputError, match="padded size is 40"):
        model.batched()(normal(3, count, net.channels, 40), lengths + 41)


def test_lengths_that_the_program_computes():
    cut = "x |> conv1d(3, 3) |> with_lengths(sum(x > -1, [1, 2]) // 2 - 2, 2) |> mean(2)"
    model = one_line("x: f32[N, 2, T]", cut, precision="f64")
    assert_rows(model, [[normal(2, 2, 20, seed=k)] for k in range(3)])
    model = one_line("x: f32[T, N, 2], n: i32[N]", "gru(x, 3, bidirectional=true, lengths=n)", precision="f64")
    assert_rows(model, [[normal(5, 2, 2, seed=k), np.int32([k, 5 - k])] for k in range(3)])


@pytest.mark.parametrize("seed", range(12))
def test_a_model_that_streamed_still_does(seed, device):
    net = network(seed, streams=True)
    model = net.compile(precision="f64", device=device)
    batched = (model.specialize(N=1) if seed % 2 else model).batched()
    x, stream = normal(3, 2 - seed % 2, net.channels, 60), batched.stream("T")
    pieces = [*(several(stream.push(chunk)) for chunk in np.split(x, [1, 8, 30], 3)), several(stream.flush())]
    results = [np.concatenate([piece[0] for piece in pieces if piece[0] is not None], 3), *pieces[-1][1:]]
    for k, row in enumerate(x):
        assert_agree([each[k] for each in results], model(row), "f64", batched.source)


def test_layers_keep_their_kernels_and_epilogues():
    source = """graph g(x: f32[1, 8, T], h: f32[1, 1, 16]) -> (y, state) {
      x = x |> conv1d(16, 3, padding=1) |> batch_norm |> relu
      x = cat([x, x |> conv1d(16, 1) |> tanh], 1) |> conv1d(16, 3) |> silu |> max_pool1d(2) |> group_norm(2)
      sequence, state = x |> permute([2, 0, 1]) |> gru(16, h=h)
      y = sequence |> layer_norm |> linear(4) |> sigmoid
    }"""
    model = cgraph.compile_source(source, device="cpu")
    assert kernels(model.batched()) == [*kernels(model), "output"]  # it turns [T, B, 4] into [B, T, 1, 4]


def test_a_batch_of_batches_and_of_none(device):
    model = one_line("x: f32[1, 2, T]", "x |> conv1d(3, 2) |> softmax(2) |> sum(1)", precision="f64", device=device)
    twice, x = model.batched().batched("C"), normal(2, 3, 1, 2, 6)
    assert str(twice.inputs["x"]) == "f64[C, B, 1, 2, T]"
    assert_close(twice(x)[1, 2], model(x[1, 2]), TOLERANCE["f64"])
    assert twice(x[:, :0]).shape == (2, 0, 1, 5)
