"""Each path that a cell can take on a GPU gives what NumPy does: on emulated threads, and on a card."""

import functools
import random
import re
from dataclasses import replace

import numpy as np
import pytest
from support import assert_close, normal, operations, several
from support.host_kernels import needs_compiler, run_generated
from support.random_cells import random_cell
from support.random_networks import assert_agree, lively
from support.steps import ODD, PROGRAMS, TANH

from cgraph.compiler.ir.trees import leaves
from cgraph.compiler.kernels.program import Kernel, Loop
from cgraph.compiler.kernels.resident.choice import Repertoire
from cgraph.compiler.kernels.resident.schedules import schedules
from cgraph.compiler.kernels.resident.step import Resident

gpu = pytest.mark.gpu


def on_path(program, title):
    """The program in which each layer that has a path of this title has no other."""

    def kept(kernel):
        return tuple(each for each in kernel.alternatives if each.title.startswith(title))[:1] or kernel.alternatives

    return replace(program, kernels=tuple(replace(kernel, alternatives=kept(kernel)) for kernel in program.kernels))


@pytest.fixture(params=[pytest.param("host", marks=needs_compiler), pytest.param("cuda", marks=gpu)])
def run(request, tmp_path, monkeypatch):
    """Runs a source on the path of some title, which it has to have. With a `seed`, any schedule may be taken."""

    def run(source, inputs, title, seed=None, **options):
        def pick(all):
            scope = random.Random(seed).choice(sorted({(each.scope, type(each).__name__) for each in all}))
            return random.Random(seed).choice([each for each in all if (each.scope, type(each).__name__) == scope])

        def only(cell, device, cache):
            return Repertoire([pick(schedules(cell, device))], device)

        model = lively(source, device="cpu" if request.param == "host" else "cuda", **options)
        assert f". {title}" in model.dump("kernels")
        program = on_path(model._program, title)
        if request.param == "host":
            return run_generated(model, inputs, tmp_path, program, None if seed is None else pick)
        if seed is not None:
            monkeypatch.setattr("cgraph.runtime.cuda.plans.resident.repertoire", functools.cache(only))
        model._backend._planner.program = program
        return several([model(*inputs) for _ in range(3)][-1])

    return run


@pytest.mark.parametrize("name", PROGRAMS)
def test_kernels_for_each_step(name, run):
    program = PROGRAMS[name]
    for precision, steps in [("f64", 4), ("f16", 1 + 4 * (name == "conv_gru"))]:
        results = run(program.source, inputs := program.inputs(steps, 3), "kernels for each step", precision=precision)
        assert_agree(results, program.expected(inputs), precision)


@pytest.mark.parametrize("name", [name for name, program in PROGRAMS.items() if "each step" not in program.path])
def test_faster_paths(name, run):
    program = PROGRAMS[name]
    results = run(program.source, inputs := program.inputs(5, 3), program.path, precision="f16")
    assert_agree(results, program.expected(inputs), "f16")


@pytest.mark.rounds(12)
def test_random_cells_on_every_path(round, run):
    cell, precision = random_cell(f"paths {round}"), [None, "f16"][round % 2]
    inputs, kernels = cell.inputs(4, 11), lively(cell.source, precision=precision).dump("kernels")
    for title in {*re.findall(r"\d\. (resident kernel|parallel scan|kernels for each step)", kernels)}:
        results = run(cell.source, inputs, title, round, precision=precision)
        assert_agree(results, cell.expected(inputs), precision, f"{title}: {cell.source}")


@pytest.mark.rounds(4)
def test_a_decoder_under_any_schedule(round, run):
    program = PROGRAMS["decoder"]
    results = run(program.source, inputs := program.inputs(0, 19), "resident kernel", round)
    assert_agree(results, program.expected(inputs), None)


def test_a_convolutional_cell_takes_two_kernels_a_step_and_none_for_its_input():
    model = PROGRAMS["conv_gru"].compile(precision="f16")
    (loop,) = leaves(model._program, Loop)
    assert len(loop.body) == 2 and sum("conv2d" in kernel.operations for kernel in loop.body) == 2
    assert "avg_pool2d" in operations(model)  # it is sunk
    assert "each step: conv2d; copy_kernel; T times" in model.dump("kernels")


HEADS = """cell c(x) -> (y) {{
  state h: [{heads}, 32]  state c: [{heads}, 32]
  weight r_hh: f32[{heads}, 64, 32]  weight shift: f32[{heads}, 1]
  inputs = x |> linear({heads} * 64) |> rearrange("n (h k) -> n h k", h={heads})
  f, g = chunk(inputs + 8 * einsum("nhd,hkd->nhk", [h, r_hh]), 2, dim=-1)
  c = exp(logsigmoid(f + shift)) * c + tanh(g) * unsqueeze(sigmoid(linear(x, 1)), 2)
  h = {h}  y = h
}}
graph g(x: f32[T, N, 8], n: i32[N], c: f32[2, N, {heads}, 32]) -> (y, h, c) {{
  y, h, c = c(x, c=c, lengths=n, bidirectional=true)
}}"""


@pytest.mark.parametrize(
    ("heads", "h", "teams"), [(3, "tanh(c)", 3), (8, "tanh(c)", 4), (2, "layer_norm(c, [2, 32])", 1)]
)
@pytest.mark.rounds(2)
def test_heads_that_never_meet_have_teams_of_their_own(heads, h, teams, round, run):
    source = HEADS.format(heads=heads, h=h)
    inputs = [normal(5, 7, 8), np.array([5, 0, 2, 5, 1, 3, 4], np.int32), normal(2, 7, heads, 32)]
    assert next(leaves(lively(source, precision="f16")._program, Resident)).shape.directions == 2 * teams
    results = run(source, inputs, "resident kernel", round, precision="f16")
    assert_agree(results, lively(source, precision="f64")(*inputs), "f16")


SEVERAL = """cell c(x) -> (h, gates, first) {{
  state h: [48]
  gates = linear(x, 96) + linear(h, 96, bias=false)
  keep, new = chunk(gates, 2, dim=-1)
  first = slice(keep, 1, 0, 8)
  h = sigmoid(keep) * h + tanh(new{})
}}
graph g(x: f32[T, N, 8], n: i32[N]) -> (h, gates, first) {{ h, gates, first, _ = c(x, {}) }}"""
SUMS = " + mean(keep, 1, true) - mean(gates * gates, 1, true) / 4 + sum(first, 1, true) / 8"


@pytest.mark.parametrize("options", ["lengths=n, bidirectional=true", "reverse=true"])
@pytest.mark.rounds(6)
def test_each_output_is_written_where_it_belongs(options, round, run):
    source, inputs = SEVERAL.format("", options), [normal(4, 19, 8), np.arange(19, dtype=np.int32) % 5]
    (kernel,) = lively(source, precision="f16")._program.kernels[-1:]
    assert isinstance(kernel.alternatives[0].steps[-1], Resident)
    results = run(source, inputs, "resident kernel", round, precision="f16")
    assert_agree(results, lively(source, precision="f64")(*inputs), "f16")


@pytest.mark.rounds(4)
def test_sums_of_one_stage_travel_in_pairs(round, run):
    source, inputs = SEVERAL.format(SUMS, "lengths=n"), [normal(4, 7, 8), np.arange(7, dtype=np.int32) % 5]
    assert next(leaves(lively(source, precision="f16")._program, Resident)).shape.statistics == 2
    results = run(source, inputs, "resident kernel", round, precision="f16")
    assert_agree(results, lively(source, precision="f64")(*inputs), "f16")


@pytest.mark.rounds(3)
def test_the_place_of_the_largest_is_the_first_and_a_nan_is_largest(round, run):
    source = """cell c(x) -> (k) { state h: [100]  k = argmax(x + h, 1)  h = h * cast(unsqueeze(k, 1) > 0, f32) }
    graph g(x: f32[T, N, 100]) -> (k, h) { k, h = c(x) }"""
    x = np.zeros((1, 6, 100), np.float32)
    x[0, 0, [70, 99]], x[0, 1], x[0, 2, [3, 64]] = 1, -np.inf, np.inf
    x[0, 3, [2, 9, 98]], x[0, 4, [0, 5]] = (np.inf, np.nan, np.nan), (np.nan, np.inf)
    assert run(source, [x], "resident kernel", round, precision="f16")[0].tolist() == [[70, 0, 3, 9, 0, 0]]


LINEAR = """cell c(x) -> (y) {{ state h: [8]  {} }}
graph g(x: f32[T, N, 8], n: i32[N], h: f32[{}, N, 8]) -> (y, h) {{ y, h = c(x, h=h{}) }}"""


@pytest.mark.parametrize(
    ("body", "options", "steps"),
    [
        ("h = sigmoid(x) * h + x  y = tanh(h)", ", bidirectional=true, lengths=n", 1100),
        ("h = where(x > 0, h, -h / 2 - linear(x, 8))  y = h", ", reverse=true", 37),
        ("y = h  h = x - h * 0.5", "", 1),
        ("h = x  y = h", ", lengths=n", 20_000),
    ],
)
def test_a_linear_recurrence_runs_as_a_parallel_scan(body, options, steps, run):
    directions = 1 + ("bidirectional" in options)
    source = LINEAR.format(body, directions, options)
    inputs = [normal(steps, 3, 8), np.array([steps, 0, steps // 3], np.int32), normal(directions, 3, 8)]
    assert_agree(run(source, inputs, "parallel scan", precision="f32"), lively(source, precision="f64")(*inputs), "f32")


@pytest.mark.parametrize("precision", ["f32", "f16"])
def test_a_running_mean_is_scanned_after_its_count(precision, run):
    program = PROGRAMS["running"]
    results = run(program.source, inputs := program.inputs(600, 2), "parallel scan", precision=precision)
    assert_agree(results, program.expected(inputs), precision)


def test_a_parallel_scan_keeps_a_nan_and_makes_none(run):
    x = np.zeros((3000, 1, 8), np.float32)
    x[-2, 0, 0], x[5, 0, 1] = 1, np.nan
    inputs = [x, np.zeros(1, np.int32), x[:1]]
    for factor in (3, 0.25):  # their powers overflow, and vanish
        y, _ = run(LINEAR.format(f"h = {factor} * h + x  y = h", 1, ""), inputs, "parallel scan", precision="f32")
        assert y[-1, 0, 0] == factor and np.isnan(y[5:, 0, 1]).all() and not y[..., 2:].any()


@pytest.mark.parametrize(
    "body",
    ["h = h * h + x", "h = tanh(h) + x", "h = x / h", "h = where(x > 0, x, h)", "h = linear(h, 8)", "h = flip(h, 1)"],
)
def test_no_other_recurrence_is_taken_for_linear(body):
    assert "parallel scan" not in lively(LINEAR.format(f"{body}  y = h", 1, "")).dump("kernels")


def test_cells_in_a_row_run_as_a_wavefront(run):
    other = "cell d(x) -> (y) { state h: [16]  h = tanh(x * 0.5 + linear(h, 16, name='wh'))  y = h * x }\n"
    body = "y, h = x |> d(lengths=n) |> c(lengths=n) |> d(lengths=n, h=first)"
    source = f"{TANH}{other}graph g(x: f32[T, N, 16], n: i32[N], first: f32[1, N, 16]) -> (y, h) {{ {body} }}"
    inputs = [normal(6, 3, 16), np.array([6, 0, 2], np.int32), normal(1, 3, 16)]
    assert_agree(run(source, inputs, "wavefront", precision="f16"), lively(source, precision="f64")(*inputs), "f16")
    assert sum(isinstance(each, Kernel) for each in lively(source)._program.kernels) == 1


def test_a_quotient_that_is_whole_is_exact_in_a_resident_kernel(run):
    source = """cell c(a, b) -> (y) { state h: [8]  y = floor((a + h) / b)  h = h * tanh(h) }
    graph g(a: f32[T, N, 8], b: f32[T, N, 8]) -> (y) { y = c(a, b) }"""
    quotients, b = np.random.default_rng(0).integers(1, 45, (2, 2, 100, 8)).astype(np.float32)
    a = quotients * b
    a[0, 0, :4], b[0, 0, :4], quotients[0, 0, :4] = (0, 3, np.inf, 0), (3, 0, 2, 0), (0, np.inf, np.inf, np.nan)
    assert np.array_equal(run(source, [a, b], "resident kernel", precision="f16")[0], quotients, equal_nan=True)


@needs_compiler
@pytest.mark.parametrize("gates", ["r, z", "z, r"])
def test_a_reset_gate_joins_its_tiled_kernel(gates, tmp_path):
    source, inputs = PROGRAMS["conv_gru"].source.replace("r, z", gates), PROGRAMS["conv_gru"].inputs(3, 2)
    model = lively(source, precision="f16")
    assert len(next(leaves(model._program, Loop)).body) == 2
    assert_agree(run_generated(model, inputs, tmp_path, best=True), lively(source, precision="f64")(*inputs), "f16")


@pytest.mark.parametrize("layers", ["c(x, num_layers=3)", "c(d(x))"])
def test_a_wavefront_whose_last_cell_has_no_state(layers, run):
    source = f"""cell c(x) -> (y) {{ y = 2 * x }}  cell d(x) -> (h) {{ state h: [8]  h = tanh(x + linear(h, 8)) }}
    graph g(x: f32[T, N, 8]) -> (y) {{ y = {layers} }}"""
    inputs = [normal(4, 2, 8)]
    assert_agree(run(source, inputs, "wavefront", precision="f16"), lively(source, precision="f64")(*inputs), "f16")


def test_a_parallel_scan_does_not_bias_a_slow_state(run):
    inputs = [np.ones((160_000, 1, 8), np.float32), np.zeros(1, np.int32), np.zeros((1, 1, 8), np.float32)]
    _, h = run(LINEAR.format("h = h + 0.00001 * (x - h)  y = h", 1, ""), inputs, "parallel scan", precision="f32")
    assert_close(h, np.full_like(h, 1 - (1 - 1e-5) ** 160_000), 1e-5)


def test_gates_that_are_cut_after_their_activation_are_scanned(run):
    body = "f, z = chunk(sigmoid(linear(x, 16) * sum(x, 1, keepdim=true)), 2, dim=-1)  h = f * h + (1 - f) * z  y = h"
    source, inputs = LINEAR.format(body, 1, ""), [normal(40, 2, 8), np.zeros(2, np.int32), normal(1, 2, 8)]
    assert_agree(run(source, inputs, "parallel scan", precision="f32"), lively(source, precision="f64")(*inputs), "f32")


@pytest.mark.parametrize(
    "step",
    [
        "h + permute(matmul(w, permute(x, [1, 0])), [1, 0])",
        "x + permute(matmul(w, permute(h, [1, 0])), [1, 0])",
        "h + x + sum(gru(b, 4), 0)",
        "mean(stack([h, x], 0), 0)",
    ],
)
def test_odd_steps_lower_and_pool(step, run):
    source, x = ODD.format(f"state h: [4]  h = tanh({step})"), normal(3, 2, 4)
    model = lively(source, precision="f32")
    assert_agree(run(source, [x], "kernels for each step"), model(x), None)
    assert_agree(model.with_lengths("T", batch="N")(x, [3, 3]).y, model(x), "f32")
    pool = model.pool("T", capacity=2)
    assert_agree(pool.push([pool.open(), pool.open()], x)[0], model(x), "f32")
