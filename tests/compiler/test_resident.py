"""Resident kernels: on emulated threads, and on a GPU."""

import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from support import TOLERANCE, assert_close, normal, one_line, run_script
from support.cells import RESIDENT_CELLS, Layer
from support.host_kernels import needs_compiler, run_generated

from cgraph.compiler.ir.trees import leaves
from cgraph.compiler.kernels.resident.costs import promising_schedules, ranked_schedules
from cgraph.compiler.kernels.resident.schedules import SyncScope, misfit
from cgraph.compiler.kernels.resident.step import Resident
from cgraph.compiler.kernels.target import H100, Device

gpu = pytest.mark.gpu
A100, CONSUMER = Device(80, 108, 166912), Device(89, 24, 101376)
BUILT_IN = [("lstm", ""), ("lstm", "proj_size=21, clip=0.5"), ("gru", ""), ("rnn", 'nonlinearity="relu", bias=false')]
EVERY_CELL = [*BUILT_IN, *((name, "") for name in RESIDENT_CELLS)]


def varied(name, more, seed, hidden):
    """A layer and a precision, with options that differ from seed to seed."""
    rng = random.Random(f"{name} {more} {seed}")
    direction = rng.choice([{}, {"reverse": True}, {"bidirectional": True}])
    flags = {"batch_first": rng.random() < 0.3, "initial": rng.random() < 0.5}
    return Layer(name, hidden, more=more, **direction, **flags), ["f16", "bf16", None][rng.randrange(3)]


def any_in(scope, seed=0, wgmma=False):
    """Picks a schedule at random, of that kind if there is one."""
    return lambda all: random.Random(seed).choice([s for s in all if (s.scope, s.wgmma) == (scope, wgmma)] or all)


def wavefronts(program):
    """The program without the alternatives that run a stack layer by layer."""
    kept = (replace(k, alternatives=tuple(a for a in k.alternatives if not a.only_kernels)) for k in program.kernels)
    return replace(program, kernels=tuple(kept))


@pytest.fixture(params=[pytest.param("host", marks=needs_compiler), pytest.param("cuda", marks=gpu)])
def run(request, tmp_path, monkeypatch):
    """Gives a model and its results under the schedule that `pick` takes."""

    def on_host(layer, inputs, pick, **options):
        model = layer.compile(rnn="resident", **options)
        return model, run_generated(model, inputs, tmp_path, wavefronts(model._program), pick)

    def on_gpu(layer, inputs, pick, **options):
        monkeypatch.setattr(
            "cgraph.runtime.cuda.plans.resident.ranked_schedules", lambda *key: [pick(ranked_schedules(*key))]
        )
        model = layer.compile(rnn="resident", device="cuda", **options)
        model._backend._planner.program = wavefronts(model._program)
        return model, [model(*inputs) for _ in range(3)][-1]

    return on_host if request.param == "host" else on_gpu


def check(layer, model, inputs, results, precision):
    for result, expected in zip(results, layer.expected(model, inputs), strict=True):
        assert_close(result, expected, TOLERANCE[precision], f"{precision}: {layer.source}")


@pytest.mark.parametrize(("number", "cell"), list(enumerate(EVERY_CELL)), ids=[" ".join(cell) for cell in EVERY_CELL])
def test_every_cell(number, cell, run):
    layer, precision = varied(*cell, 0, 100)
    inputs = layer.inputs(5, 11)
    model, results = run(layer, inputs, any_in(SyncScope(number % 3), number), precision=precision)
    check(layer, model, inputs, results, precision)


@gpu
@pytest.mark.parametrize("scope", SyncScope, ids=lambda scope: scope.name)
@pytest.mark.parametrize("cell", EVERY_CELL, ids=" ".join)
@pytest.mark.parametrize("run", ["cuda"], indirect=True)
def test_every_cell_in_every_scope(cell, scope, run):
    for seed, (hidden, steps, batch) in enumerate([(37 if scope == SyncScope.BLOCK else 200, 70, 19), (104, 9, 1100)]):
        layer, precision = varied(*cell, (seed, scope.name), hidden)
        inputs = layer.inputs(steps, batch)
        model, results = run(layer, inputs, any_in(scope, f"{cell} {seed}"), precision=precision)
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
    model, results = run(
        layer, inputs, any_in(SyncScope.BLOCK if number % 2 else SyncScope.CLUSTER, number, True), precision=precision
    )
    check(layer, model, inputs, results, precision)


@gpu
@pytest.mark.parametrize(("name", "hidden"), [("lstm", 384), ("gru", 512), ("minimal", 250), ("lstm", 128)])
@pytest.mark.parametrize("precision", ["f16", "bf16", None])
@pytest.mark.parametrize("run", ["cuda"], indirect=True)
def test_warpgroups_at_a_large_batch(name, hidden, precision, run):
    layer = Layer(name, hidden, initial=True)
    inputs = layer.inputs(20, 700)
    model, results = run(layer, inputs, any_in(SyncScope.CLUSTER, f"{name} {precision}", True), precision=precision)
    check(layer, model, inputs, results, precision)


@pytest.mark.parametrize(("number", "cell"), list(enumerate(BUILT_IN * 2)))
def test_stacked_layers_overlap(number, cell, run):
    layer, precision = varied(*cell, number, 72)
    layer = replace(layer, layers=[2, 3, 5][number % 3], bidirectional=False)
    inputs = layer.inputs(5 if number < 6 else 1, 3)
    model, results = run(layer, inputs, any_in(SyncScope(number // 2 % 3), number, number == 6), precision=precision)
    assert "wavefront in a resident kernel" in titles(model)
    check(layer, model, inputs, results, precision)


@needs_compiler
@pytest.mark.parametrize("run", ["host"], indirect=True)
def test_the_mailbox_is_used_round_and_round(run):
    layer = Layer("rnn", 100)
    inputs = layer.inputs(70, 1)
    model, results = run(layer, inputs, lambda all: next(s for s in all if s.scope == SyncScope.CARD), precision="f16")
    check(layer, model, inputs, results, "f16")


@pytest.mark.parametrize(
    ("name", "scope"), [("lstm", SyncScope.BLOCK), ("minimal", SyncScope.CLUSTER), ("gru", SyncScope.CARD)]
)
def test_each_row_can_have_its_own_length(name, scope, run):
    layer, lengths = Layer(name, 100, bidirectional=True, initial=True), np.array([3, 6, 0, 1, 5], np.int32)
    x, *initial = layer.inputs(6, len(lengths))
    x[np.arange(6)[:, None] >= lengths] = np.nan
    model, (y, *finals) = run(replace(layer, lengths=True), [x, *initial, lengths], any_in(scope), precision="f16")
    for row, length in enumerate(lengths):
        alone = [x[:length, row, None], *(state[:, row, None] for state in initial)]
        expected = layer.expected(model, alone) if length else [y[:0, row, None], *alone[1:]]
        for result, wanted in zip([y[:length], *finals], expected, strict=True):
            assert_close(result[:, row, None], wanted, TOLERANCE["f16"])
        assert not y[length:, row].any()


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
    inputs, arrays = "x: f32[3, 2, 8], h: f32[1, 2, 64]", (normal(3, 2, 8) * scale, np.full((1, 2, 64), state or 0))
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
    model, first = run(layer, inputs, lambda all: next(s for s in all if s.scope == scope), precision="f16")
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
import cgraph.runtime.cuda.plans.resident as planning

each, prelude = planning.Launches.each, planning.prelude
planning.Launches.each = lambda *arguments: [(blocks - 1, words) for blocks, words in each(*arguments)]
planning.prelude = lambda more: prelude(more=more).replace("wait_until<1 << 25>", "wait_until<1 << 12>")  # for speed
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
for name, hidden, precision, scope in cases:
    kind = scope, name == "low_rank"
    planning.ranked_schedules = lambda *key: [s for s in ranked_schedules(*key) if (s.scope, s.wgmma) == kind]
    layer = Layer(name, hidden, bidirectional=True, initial=True)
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


def shape_of(name, hidden):
    return next(leaves(Layer(name, hidden).compile(precision="f16")._program, Resident)).shape


@pytest.mark.parametrize(("hidden", "scope"), [(32, SyncScope.BLOCK), (256, SyncScope.CLUSTER), (1024, SyncScope.CARD)])
def test_the_weights_decide_the_scope(hidden, scope):
    assert ranked_schedules(shape_of("lstm", hidden), 16, H100)[0].scope == scope


@pytest.mark.parametrize("device", [H100, A100, CONSUMER])
def test_schedules_keep_to_the_device(device):
    for hidden, batch in [(37, 1), (200, 3000), (512, 64)]:
        for schedule in promising_schedules(shape_of("gru", hidden), batch, device):
            rows, teams = schedule.spread(batch, device)
            assert rows <= schedule.capacity and (teams - 1) * rows < batch <= teams * rows
            assert schedule.shared_bytes <= device.shared_bytes and schedule.blocks <= device.multiprocessors
            assert device.clusters or schedule.scope != SyncScope.CLUSTER


def test_a_card_that_is_too_small_or_too_old_has_none():
    assert misfit(shape_of("lstm", 1024), A100) is None
    assert "8.0 MiB" in misfit(shape_of("lstm", 1024), CONSUMER)
    assert "sm_80" in misfit(shape_of("lstm", 8), Device(75, 40, 65536))
