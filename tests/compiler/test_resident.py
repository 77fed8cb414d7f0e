"""Resident kernels: on emulated threads, and on a GPU."""

import functools
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
import pytest
from support import TOLERANCE, assert_close, normal, one_line, run_script
from support.cells import RESIDENT_CELLS, Layer
from support.host_kernels import needs_compiler, run_generated

import cgraph
from cgraph.compiler.ir.trees import leaves, with_dims
from cgraph.compiler.kernels.program import FIRST_ROW, SLICE_ROWS
from cgraph.compiler.kernels.resident.choice import Repertoire
from cgraph.compiler.kernels.resident.costs import ranked_schedules
from cgraph.compiler.kernels.resident.pipelines import PipelineSchedule
from cgraph.compiler.kernels.resident.schedules import LaneSchedule, MmaSchedule, WgmmaSchedule, schedules
from cgraph.compiler.kernels.resident.step import Resident
from cgraph.compiler.kernels.resident.teams import SyncScope
from cgraph.compiler.kernels.target import H100

gpu = pytest.mark.gpu
BUILT_IN = [("lstm", ""), ("lstm", "proj_size=21, clip=0.5"), ("gru", ""), ("rnn", 'nonlinearity="relu", bias=false')]
EVERY_CELL = [*BUILT_IN, *((name, "") for name in RESIDENT_CELLS)]


def varied(name, more, seed, hidden):
    """A layer and a precision, with options that differ from seed to seed."""
    rng = random.Random(f"{name} {more} {seed}")
    direction = rng.choice([{}, {"reverse": True}, {"bidirectional": True}])
    flags = {"batch_first": rng.random() < 0.3, "initial": rng.random() < 0.5}
    return Layer(name, hidden, more=more, **direction, **flags), ["f16", "bf16", None][rng.randrange(3)]


def any_in(scope, seed=0, kind=MmaSchedule):
    """Picks a schedule at random, of that kind if there is one."""
    return lambda all: random.Random(seed).choice([s for s in all if (s.scope, type(s)) == (scope, kind)] or all)


def first_in(scope):
    return lambda all: next(s for s in all if s.scope == scope and isinstance(s, MmaSchedule))


def in_one_kernel(program, multiplies_input):
    """The program without the alternatives that run a stack layer by layer, and with the input's product as wanted."""

    def kept(kernel):
        whole = [each for each in kernel.alternatives if not each.only_kernels]
        return tuple([each for each in whole if ("input's" in each.title) == multiplies_input] or whole)

    return replace(program, kernels=tuple(replace(kernel, alternatives=kept(kernel)) for kernel in program.kernels))


@pytest.fixture(params=[pytest.param("host", marks=needs_compiler), pytest.param("cuda", marks=gpu)])
def run(request, tmp_path, monkeypatch):
    """Gives a model and its results under the schedule that `pick` takes."""

    def on_host(layer, inputs, pick, multiplies_input=False, **options):
        model = layer.compile(rnn="resident", **options)
        return model, run_generated(model, inputs, tmp_path, in_one_kernel(model._program, multiplies_input), pick)

    def on_gpu(layer, inputs, pick, multiplies_input=False, **options):
        def only(cell, device, cache):
            return Repertoire([pick(ranked_schedules(cell, inputs[0].shape[not layer.batch_first], device))], device)

        def two_more_legs(repertoire, steps, batch):
            return {rows: repertoire.schedules[0] for rows in (batch // 2, batch // 5) if rows}

        monkeypatch.setattr("cgraph.runtime.cuda.plans.resident.repertoire", functools.cache(only))
        monkeypatch.setattr(Repertoire, "later_legs", two_more_legs)
        model = layer.compile(rnn="resident", device="cuda", **options)
        model._backend._planner.program = in_one_kernel(model._program, multiplies_input)
        return model, [model(*inputs) for _ in range(3)][-1]

    return on_host if request.param == "host" else on_gpu


def check(layer, model, inputs, results, precision):
    for result, expected in zip(results, layer.expected(model, inputs), strict=True):
        assert_close(result, expected, TOLERANCE[precision], f"{precision}: {layer.source}")


@pytest.mark.parametrize(("number", "cell"), list(enumerate(EVERY_CELL)), ids=[" ".join(cell) for cell in EVERY_CELL])
def test_every_cell(number, cell, run):
    layer, precision = varied(*cell, 0, 100)
    inputs = layer.inputs(5, 11)
    model, results = run(layer, inputs, any_in(SyncScope(number % 3), number), number % 2 == 1, precision=precision)
    check(layer, model, inputs, results, precision)


@gpu
@pytest.mark.parametrize("scope", SyncScope, ids=lambda scope: scope.name)
@pytest.mark.parametrize("cell", EVERY_CELL, ids=" ".join)
@pytest.mark.parametrize("run", ["cuda"], indirect=True)
def test_every_cell_in_every_scope(cell, scope, run):
    for seed, (hidden, steps, batch) in enumerate([(37 if scope == SyncScope.BLOCK else 200, 70, 19), (104, 9, 1100)]):
        layer, precision = varied(*cell, (seed, scope.name), hidden)
        inputs = layer.inputs(steps, batch)
        model, results = run(layer, inputs, any_in(scope, f"{cell} {seed}"), seed == 1, precision=precision)
        check(layer, model, inputs, results, precision)


@pytest.mark.parametrize(
    ("run", "number", "cell"),
    [
        pytest.param(place, number, cell, marks=mark, id=f"{place}-{' '.join(cell)}")
        for number, cell in enumerate(EVERY_CELL)
        for place, mark in [("cuda", gpu), ("host", needs_compiler)]
        if place == "cuda" or cell[0] in ("lstm", "low_rank", "packed")
    ],
    indirect=["run"],
)
def test_every_cell_by_warpgroups(number, cell, run):
    layer, precision = varied(*cell, "wgmma", 40 if number % 2 else 70)
    inputs = layer.inputs(6, 21)
    pick = any_in(SyncScope.BLOCK if number % 2 else SyncScope.CLUSTER, number, WgmmaSchedule)
    model, results = run(layer, inputs, pick, number % 3 == 1, precision=precision)
    check(layer, model, inputs, results, precision)


@pytest.mark.parametrize(("number", "cell"), list(enumerate(EVERY_CELL)), ids=[" ".join(cell) for cell in EVERY_CELL])
def test_every_cell_in_lanes(number, cell, run):
    layer, precision = varied(*cell, "lanes", 23 if "proj_size" in cell[1] else [4, 7, 1, 13, 2][number % 5])
    layer = replace(layer, features=[8, 5, 1][number % 3], layers=1 + (cell[0] == "gru"))
    inputs = layer.inputs(10, 37)
    pick = any_in(SyncScope.BLOCK, number, LaneSchedule)
    model, results = run(layer, inputs, pick, number % 4 != 1, precision=precision)
    assert any(isinstance(s, LaneSchedule) for r in leaves(model._program, Resident) for s in schedules(r.shape, H100))
    check(layer, model, inputs, results, precision)


def any_pipeline(seed):
    return lambda all: random.Random(seed).choice([s for s in all if isinstance(s, PipelineSchedule)])


@pytest.mark.parametrize(
    ("name", "hidden", "features", "precision"),
    [
        ("lstm", 72, 88, "f16"),
        ("gru", 100, 8, "bf16"),
        ("rnn", 37, 12, "f16"),
        ("ligru", 64, 136, "f16"),
        ("peephole", 50, 12, "bf16"),
        ("gru", 44, 12, None),
    ],
)
def test_pipelines(name, hidden, features, precision, run):
    layer = replace(varied(name, "", "pipeline", hidden)[0], features=features)
    inputs = layer.inputs(5, 43)
    model, results = run(layer, inputs, any_pipeline(name), features % 8 == 0, precision=precision)
    check(layer, model, inputs, results, precision)


@dataclass(frozen=True)
class Written:
    """A cell of 72 units with this body, in place of a `Layer`."""

    body: str
    batch_first = False

    def compile(self, **options):
        source = f"""cell c(x, z) -> (y) {{ state h: [72]  {self.body} }}
        graph g(x: f32[T, N, 72], z: f32[T, N, 1]) -> (y, h) {{ y, h = c(x, z, bidirectional=true) }}"""
        return cgraph.compile_source(source, seed=0, **{"device": "cpu"} | options)


@pytest.mark.parametrize(
    ("body", "joined"),
    [
        ("h = tanh(z + linear(x, 72) + linear(h, 72)) * sigmoid(linear(x, 1) + linear(h, 1))  y = h", True),
        ("h = tanh(linear(x, 72) - linear(h, 72)) + z / 4  y = cat([h, z, h * h], 1)", False),
        ("a = linear(h, 72)  h = tanh(linear(x, 72) + a) * z  y = a", False),
        ("h = tanh(linear(x, 72) + linear(h, 72)) * sigmoid(z + linear(x, 72))  y = h", False),
    ],
)
def test_a_pipeline_joins_only_gates_that_are_added_up(body, joined, run):
    def pick(all):
        assert all[0].cell.is_joined == joined
        return next(s for s in all if isinstance(s, PipelineSchedule) and s.fed_depth)

    layer, inputs = Written(body), [normal(4, 19, 72), normal(4, 19, 1)]
    _, results = run(layer, inputs, pick, True, precision="f16")
    for result, wanted in zip(results, layer.compile(precision="f64")(*inputs), strict=True):
        assert_close(result, wanted, TOLERANCE["f16"])


@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_a_pipeline_saturates_at_infinity_and_keeps_nan_in_its_row(name, run):
    layer = Layer(name, 40, features=8)
    (x,) = layer.inputs(4, 3)
    x[1, 0, 2], x[2, 1, 5] = np.inf, np.nan
    model, (y, *_) = run(layer, [x], any_pipeline(0), True, precision="f16")
    assert np.isnan(y).any(2).T.tolist() == [[False] * 4, [False, False, True, True], [False] * 4]
    assert_close(y[:, ::2], layer.expected(model, [x[:, ::2]])[0], TOLERANCE["f16"])


@pytest.mark.parametrize(
    "body",
    ["h = tanh(linear(h * z, 72) + x)", "h = tanh(linear(h, 72) + linear(tanh(h), 72) + x * z)"],
)
def test_cells_that_are_no_pipeline(body):
    steps = list(leaves(Written(f"{body}  y = h").compile(precision="f16")._program, Resident))
    assert steps and not any(isinstance(s, PipelineSchedule) for step in steps for s in schedules(step.shape, H100))


def test_a_pipeline_with_its_state_in_pieces_and_weights_in_shared_memory(run, monkeypatch):
    monkeypatch.setattr("cgraph.compiler.kernels.resident.pipelines._PIECE_BYTES", 1024)
    monkeypatch.setattr(PipelineSchedule, "held", 5)
    layer = Layer("lstm", 140, features=24)
    inputs = layer.inputs(4, 30)

    def pick(all):
        return PipelineSchedule(all[0].cell, H100.shared_bytes, quads=1, tiles=2, rounds=2)

    model, results = run(layer, inputs, pick, True, precision="f16")
    check(layer, model, inputs, results, "f16")


@gpu
@pytest.mark.parametrize(
    ("name", "hidden", "features"), [("lstm", 384, 384), ("gru", 520, 200), ("lstm", 1024, 12), ("ligru", 128, 128)]
)
@pytest.mark.parametrize("precision", ["f16", "bf16"])
@pytest.mark.parametrize("run", ["cuda"], indirect=True)
def test_pipelines_at_a_large_batch(name, hidden, features, precision, run):
    layer = Layer(name, hidden, initial=True, features=features, bidirectional=precision == "f16")
    inputs, rows = layer.inputs(40, 1500), np.arange(0, 1500, 37)
    model, results = run(layer, inputs, any_pipeline(f"{name} {precision}"), features % 8 == 0, precision=precision)
    check(layer, model, [each[:, rows] for each in inputs], [each[:, rows] for each in results], precision)
    assert all(model(*inputs).out.tobytes() == results.out.tobytes() for _ in range(3))


@gpu
@pytest.mark.parametrize(("name", "hidden"), [("lstm", 384), ("gru", 512), ("minimal", 250), ("lstm", 128)])
@pytest.mark.parametrize("precision", ["f16", "bf16", None])
@pytest.mark.parametrize("run", ["cuda"], indirect=True)
def test_warpgroups_at_a_large_batch(name, hidden, precision, run):
    layer = Layer(name, hidden, initial=True)
    inputs = layer.inputs(20, 700)
    pick = any_in(SyncScope.CLUSTER, f"{name} {precision}", WgmmaSchedule)
    model, results = run(layer, inputs, pick, precision=precision)
    check(layer, model, inputs, results, precision)


@pytest.mark.parametrize(("number", "cell"), list(enumerate(BUILT_IN * 2)))
def test_stacked_layers_overlap(number, cell, run):
    layer, precision = varied(*cell, number, 72)
    layer = replace(layer, layers=[2, 3, 5][number % 3], bidirectional=False)
    inputs = layer.inputs(5 if number < 6 else 1, 3)
    pick = any_in(SyncScope(number // 2 % 3), number, WgmmaSchedule if number == 6 else MmaSchedule)
    model, results = run(layer, inputs, pick, number % 3 == 1, precision=precision)
    assert "wavefront in a resident kernel" in titles(model)
    check(layer, model, inputs, results, precision)


@needs_compiler
@pytest.mark.parametrize("run", ["host"], indirect=True)
def test_the_mailbox_is_used_round_and_round(run):
    layer = Layer("rnn", 100)
    inputs = layer.inputs(70, 1)
    model, results = run(layer, inputs, first_in(SyncScope.CARD), precision="f16")
    check(layer, model, inputs, results, "f16")


WITH_LENGTHS = {
    "block": (Layer("lstm", 100, bidirectional=True), any_in(SyncScope.BLOCK)),
    "cluster": (Layer("minimal", 100, bidirectional=True), any_in(SyncScope.CLUSTER)),
    "card": (Layer("gru", 100, bidirectional=True), any_in(SyncScope.CARD)),
    "wgmma": (Layer("packed", 70, bidirectional=True), any_in(SyncScope.CLUSTER, kind=WgmmaSchedule)),
    "pipeline": (Layer("gru", 70, bidirectional=True), any_pipeline(0)),
    "fed pipeline": (Layer("lstm", 40, bidirectional=True, features=16), any_pipeline(1)),
    "wavefront": (Layer("lstm", 40, layers=3, reverse=True), any_in(SyncScope.BLOCK)),
    "lanes": (Layer("gru", 5, layers=2, reverse=True), any_in(SyncScope.BLOCK, kind=LaneSchedule)),
}


@pytest.mark.parametrize("case", WITH_LENGTHS)
def test_each_row_can_have_its_own_length(case, run):
    (layer, pick), lengths = WITH_LENGTHS[case], np.array([3, 7, 0, 1, 5, 2, 6, 7, 4, 3, 0], np.int32)
    layer = replace(layer, initial=True)
    x, *initial = layer.inputs(8, len(lengths))
    x[np.arange(8)[:, None] >= lengths] = np.nan
    layer, inputs = replace(layer, lengths=True), [x, *initial, lengths]
    model, results = run(layer, inputs, pick, case in ("lanes", "cluster", "fed pipeline"), precision="f16")
    exact = cgraph.compile_source(layer.source, weights=model.weights, device="cpu", precision="f64")
    for result, wanted in zip(results, exact(*inputs), strict=True):
        assert_close(result, wanted, TOLERANCE["f16"])
    assert not results[0][np.arange(8)[:, None] >= lengths].any()


ONE_GATE_FOR_ALL = """cell c(x) -> (h) { state h: [7]  state gate: [1]
  gate = sigmoid(gate + linear(x, 1) + linear(h, 1))
  h = gate * h + x
}
graph g(x: f32[T, N, 7], lengths: i32[N]) -> (y, h, gate) { y, h, gate = c(x, lengths=lengths, bidirectional=true) }"""


@needs_compiler
def test_lanes_with_more_units_than_any_gate(tmp_path):
    model = cgraph.compile_source(ONE_GATE_FOR_ALL, seed=0, device="cpu")
    inputs, pick = [normal(6, 5, 7), np.array([3, 6, 0, 5, 1], np.int32)], any_in(SyncScope.BLOCK, kind=LaneSchedule)
    results = run_generated(model, inputs, tmp_path, in_one_kernel(model._program, True), pick)
    for result, wanted in zip(results, model(*inputs), strict=True):
        assert_close(result, wanted, TOLERANCE["f32"])


@gpu
@pytest.mark.parametrize(("hidden", "batch"), [(384, 700), (1024, 40)])
def test_a_long_batch_of_mixed_lengths_runs_in_legs(hidden, batch):
    layer = Layer("lstm", hidden, bidirectional=True, lengths=True)
    model, (x,) = layer.compile(device="cuda", precision="f16", rnn="resident"), layer.inputs(200, batch)
    lengths, rows = np.random.default_rng(0).integers(0, 201, batch, np.int32), np.arange(0, batch, batch // 4)
    results = model(x, lengths)
    assert "of the longest" in model.explain(T=200, N=batch)
    check(layer, model, [x[:, rows], lengths[rows]], [result[:, rows] for result in results], "f16")


SLICED = Layer("lstm", 24, bidirectional=True, initial=True, features=7, batch_first=True)


@needs_compiler
def test_slices_of_a_batch_make_up_the_whole(tmp_path):
    model, inputs = SLICED.compile(precision="f16", rnn="resident"), SLICED.inputs(3, 6)
    layer, *others = model._program.kernels
    part = layer.alternatives[0].sliced.lower()
    slices = [replace(layer, alternatives=(with_dims(part, {str(FIRST_ROW): first}),)) for first in (3, 0)]
    program = replace(model._program, kernels=(*slices, *others))
    check(SLICED, model, inputs, run_generated(model, inputs, tmp_path, program, more={str(SLICE_ROWS): 3}), "f16")


@gpu
@pytest.mark.parametrize(
    "layer", [SLICED, Layer("gru", 300, layers=2, features=300, lengths=True)], ids=["plain", "stack"]
)
@pytest.mark.parametrize("run", ["cuda"], indirect=True)
def test_a_batch_with_too_many_gates_runs_in_slices(layer, run, monkeypatch):
    monkeypatch.setattr("cgraph.runtime.cuda.plans.slices.MAX_ELEMENTS", 600 * layer.hidden)
    inputs = layer.inputs(9, 50) + [np.arange(50, dtype=np.int32) % 10] * layer.lengths
    model, results = run(layer, inputs, lambda all: all[0], precision="f16")
    assert model.explain(T=9, N=50).count("a slice of") > 1
    check(layer, model, inputs, results, "f16")


@pytest.mark.parametrize("scope", SyncScope, ids=lambda scope: scope.name)
def test_nan_stays_in_its_row_and_hangs_nothing(scope, run):
    layer = Layer("gru", 100, initial=True)
    x, h = (array.astype(np.float16) for array in layer.inputs(4, 3))
    h.view(np.uint16)[0, 0] = x.view(np.uint16)[2, 2] = 0xFFFF  # the bits that mark an empty mailbox
    _, (y, _) = run(layer, [x, h], any_in(scope), precision="f16")
    assert np.isnan(y).all(2).T.tolist() == [[True] * 4, [False] * 4, [False, False, True, True]]
    assert np.isfinite(y[:, 1]).all()


def titles(model):
    return [alternative.title for kernel in model._program.kernels for alternative in kernel.alternatives]


@gpu
@pytest.mark.parametrize(
    ("call", "scale", "state"),
    [
        ('rnn(x, 64, nonlinearity="relu")', 1e9, None),
        ("gru(x, 64, h=h)", 1, 1e7),
        ("rnn(x, 64, bias=false)", 1e-7, None),
        ("rnn(x, 64, bias=false, init=uniform(-1e6, 1e6))", 1e-30, None),
        ("rnn(x, 64, init=constant(1e6))", 1, None),
    ],
)
def test_f32_keeps_its_range(call, scale, state):
    inputs = "x: f32[3, 2, 1032], h: f32[1, 2, 64]"  # too wide to be multiplied within the step
    arrays = normal(3, 2, 1032) * scale, np.full((1, 2, 64), state or 0)
    model = one_line(inputs, call, device="cuda", rnn="resident")
    expected = one_line(inputs, call, precision="f64")(*arrays)
    for result, wanted in zip(model(*arrays), expected):
        assert_close(result, wanted, TOLERANCE[None])
    assert ("too large for f16" in model.explain()) == ("constant" in call)


@gpu
@pytest.mark.parametrize(("hidden", "batch"), [(1, 1), (37, 5), (200, 77), (256, 16), (500, 3), (1024, 33), (1300, 2)])
@pytest.mark.parametrize("precision", ["f16", None])
def test_the_cost_models_choice_at_any_size(hidden, batch, precision):
    layer = Layer("lstm", hidden, layers=2, bidirectional=True)
    model = layer.compile(device="cuda", precision=precision, rnn="resident")
    for steps in (1, 9):
        inputs = layer.inputs(steps, batch)
        check(layer, model, inputs, model(*inputs), precision)


@gpu
@pytest.mark.parametrize("scope", SyncScope, ids=lambda scope: scope.name)
@pytest.mark.parametrize("run", ["cuda"], indirect=True)
def test_a_thousand_repeats_give_the_same_bits(scope, run):
    layer = Layer("lstm", 128, bidirectional=True)
    inputs = layer.inputs(80, 13)
    model, first = run(layer, inputs, first_in(scope), precision="f16")
    assert all(model(*inputs).out.tobytes() == first.out.tobytes() for _ in range(1000))


@gpu
def test_models_that_each_need_the_whole_card_share_it():
    import cupy

    layer = Layer("lstm", 1024, bidirectional=True)
    models = [layer.compile(device="cuda", precision="f16", rnn="resident") for _ in range(2)]
    (x,) = layer.inputs(40, 2)
    assert "across the card" in models[0].explain(T=40, N=2)
    expected = layer.expected(models[0], [x])[0]

    def work(model):
        with cupy.cuda.Stream(non_blocking=True):
            given = cupy.asarray(x, np.float16)
            return [result.get() for result in [model(given).out for _ in range(30)]]

    with ThreadPoolExecutor(4) as pool:
        for results in pool.map(work, models * 2):
            assert_close(results, [expected] * 30, TOLERANCE["f16"])


@gpu
def test_tuning_times_schedules_and_explain_says_why(tmp_path):
    layer = Layer("lstm", 128)
    model, inputs = layer.compile(device="cuda", precision="f16", cache_dir=tmp_path), layer.inputs(50, 4)
    report = model.explain(T=50, N=4)
    assert "runs as    resident kernel" in report and "because    a step should take" in report
    tuning = model.tune(T=50, N=4)
    assert "resident in" in tuning and "wrong" not in tuning and "could not" not in tuning, tuning
    assert "chosen by  tuning" in model.explain(T=50, N=4)
    check(layer, model, inputs, model(*inputs), "f16")


A_BLOCK_SHORT = """
import numpy, cgraph
from cgraph.runtime.cuda.plans import generated, resident

each, prelude = resident.Launches.each, generated.prelude
resident.Launches.each = lambda *arguments: [(blocks - 1, words) for blocks, words in each(*arguments)]
generated.prelude = lambda *given: prelude(*given).replace("wait_until<1 << 25>", "wait_until<1 << 12>")  # for speed
source = "graph g(x: f16[3, 1, 8]) -> (y) { y = lstm(x, 1024) }"
model = cgraph.compile_source(source, seed=0, device="cuda", rnn="resident")
try:
    model(numpy.ones((3, 1, 8)))
except cgraph.DeviceError as error:
    print(error)
"""


@gpu
def test_a_wait_that_cannot_end_fails_the_call():
    done = run_script(A_BLOCK_SHORT)
    assert "cudaErrorLaunchFailure" in done.stdout, done.stdout + done.stderr[:3000]


UNDER_MEMCHECK = """
import cgraph.runtime.cuda.plans.resident as planning
from cgraph.runtime.cuda import executable
from cgraph.runtime.cuda.device.memory import Memory
from cgraph.compiler.kernels.resident.costs import ranked_schedules
from cgraph.compiler.kernels.resident.pipelines import PipelineSchedule
from cgraph.compiler.kernels.resident.schedules import LaneSchedule, MmaSchedule, WgmmaSchedule
from support.cells import Layer
from support import normal, one_line

# Every buffer gets an allocation of its own, so that the sanitizer sees an access past the end of any.
blocks, usual = {}, executable.Executable._base
def apart(self, buffer, *places, **named):
    if buffer.constant is not None:
        return usual(self, buffer, *places, **named)
    size = executable.evaluate(buffer.elements, {"T": 35, "N": 5}) * buffer.dtype.bytes
    return (blocks.get(buffer) or blocks.setdefault(buffer, Memory(size))).address
executable.Executable._base = apart

cases = [("lstm", 37, "f16", 0), ("packed", 100, None, 1), ("minimal", 203, "bf16", 2), ("low_rank", 75, "f16", 1)]
cases += [("gru", 5, "f16", 0), ("peephole", 75, "f16", 2), ("norm_lstm", 75, "f16", 1), ("heads", 32, "f16", 0)]
for name, hidden, precision, scope in cases:
    kind = scope, {"low_rank": WgmmaSchedule, "gru": LaneSchedule, "peephole": PipelineSchedule}.get(name, MmaSchedule)
    planning.repertoire = lambda cell, device, cache: planning.Repertoire(
        [s for s in ranked_schedules(cell, 5, device) if (s.scope, type(s)) == kind], device
    )
    layer = Layer(name, hidden, bidirectional=True, initial=True, features=16 if name == "peephole" else 12)
    model, inputs = layer.compile(device="cuda", precision=precision, rnn="resident"), layer.inputs(35, 5)
    assert abs(model(*inputs).out.astype(float) - layer.expected(model, inputs)[0]).max() < 0.1

call = "x |> conv1d(8, 4, padding=2) |> max_pool1d(2) |> conv_transpose1d(5, 3, 2) |> elu"
model, reference = (one_line("x: f32[N, 3, T]", call, device=device) for device in ("cuda", "cpu"))
assert abs(model(normal(5, 3, 35)) - reference(normal(5, 3, 35))).max() < 0.01
assert model.explain(N=5, T=35).count("tiles of") == 2
"""


@gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="there is no compute-sanitizer")
def test_memcheck_is_clean():
    command = "compute-sanitizer --tool memcheck --report-api-errors no --error-exitcode 9"
    command += " --kernel-name kns=resident --kernel-name kns=tiled"
    done = run_script(UNDER_MEMCHECK, under=command)
    assert done.returncode == 0 and "ERROR SUMMARY: 0 errors" in done.stdout, done.stdout[-3000:] + done.stderr[-3000:]
