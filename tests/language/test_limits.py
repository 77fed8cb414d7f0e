"""A program beyond a limit is refused with its name, and one within them all compiles."""

import inspect
import re
import subprocess
import sys
import threading

import pytest
import scaling
from scaling import doubling, graph
from support import EXAMPLES, operations

import cgraph
from cgraph.compiler.checker.budget import Budget
from cgraph.compiler.checker.unroll_estimate import UnrollEstimate
from cgraph.compiler.ir import sizes
from cgraph.compiler.passes.pipeline import PIPELINE
from cgraph.grammar import limits

STEPS = "more than 1,000,000 steps"


def compiled(source):
    return cgraph.compile_source(source, seed=0, device="cpu")


def refusal(source):
    with pytest.raises(cgraph.CompileError) as caught:
        compiled(source)
    (found,) = (each for each in caught.value.diagnostics if each.code == "E0108")
    return found


def nested_blocks(depth):
    blocks = "".join(f"block b{k + 1}(x) -> (y) {{ y = x |> b{k} }}\n" for k in range(depth))
    return "block b0(x) -> (y) { y = relu(x) }\n" + blocks + graph(f"y = b{depth}(x)")


VAST = {
    "a billion turns": "at most 65536 steps",
    "a billion turns, nested": STEPS,
    "a billion turns, computed": STEPS,
    "60 doubling blocks": STEPS,
    "9 ** 9 ** 9": "too large",
    "60 doubling lists": "more than 10,000,000 items",
    "60 squared sizes": "65,536 products",
    "a 40 TB layer": "is over 128 GiB",
    "40 TB in 1,000 layers": "the model's weights are over 256 GiB",
}
REPEAT = "block r(x, n = 1000) -> (y) { m = n - 1 y = x |> for i in 0..m { relu } }\n"


@pytest.mark.parametrize(
    ("source", "text"),
    [
        *(pytest.param(source, VAST[name], id=name) for name, source in scaling.REFUSALS.items()),
        (graph("y = x |> for i in 0..500 { for j in 0..500 { relu } }"), STEPS),
        (graph("y = x |> for i in 0..60000 { for j in 0..i { relu } }"), STEPS),
        (graph("y = x |> for i in 0..size(x, 1) { for j in 0..1000 { for k in 0..1000 { relu } } }"), STEPS),
        (REPEAT + graph("y = x |> for i in 0..1000 { r }"), STEPS),
        (REPEAT + graph("y = x |> for i in 0..100 { r(60000) }"), STEPS),
        (graph("y = cat([cat([relu(x) if i else x for j in 0..1000]) for i in 0..1000])"), STEPS),
        (doubling(60).replace("b60(x) -> (y) {", "b60(x) -> (y) { z = rleu(x)"), STEPS),
        (graph("y = x a = [[0] * 60000 for i in 0..60000]"), "10,000,000 items"),
        (graph('y = x a = ["a" * 60000 for i in 0..60000]'), "10,000,000 items"),
        (graph('y = x a = "a" * 60000 b = "{a}{a}"'), "at most 65536 items"),
        (graph("y = x a = 1" + " a = [a]" * 65), "nested more than 64 deep"),
        (graph("y = x a = T" + " a = a // N + 1" * 65), "64 levels"),
        (graph("y = x |> for i in 0..30 { slice(2, -(T // 2), -1) }"), "65,536 characters"),
        (graph("y = x a = T * 2 ** 62 * 2"), "64 bits"),
        (graph("y = x |> for i in 0..3 { interpolate(scale_factor=2 ** 30) }"), "64 bits"),
        (graph("y = reshape(x, [2 ** 62] * 300 + [-1])"), "at most 32 axes"),
        (graph("y = full([T] * 60000, 1)"), "at most 32 axes"),
        (graph(f"weight y: f32[{'2 ** 62, ' * 32}]"), "128 GiB"),
        (graph(f"y = x * {'1' * 401}"), "400 digits"),
        (graph("y = x |> permute([2, 0, 1]) |> gru(1, 1025)"), "at most 1024 layers"),
        (graph("y = chunk(x, 4097, 2)"), "at most 4096 pieces"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_vast_program_is_refused_before_it_is_built(source, text, monkeypatch):
    monkeypatch.setattr(limits, "OPERATIONS", 100)
    monkeypatch.setattr("cgraph.compiler.ir.initializers.Initializer.draw", None)
    assert text in refusal(source).message


@pytest.mark.parametrize(
    "body",
    [
        "y = x |> for i in 0..9 { for j in i..9 { relu } }",
        "y = x |> for i in 0..9 { r(9 if i == 0 else 0) |> r(i) }",
        "y = cat([r(x, 3) + i if i % 2 else (r(x) if N < 0 else x) for i in 0..9])",
        "y = x |> for i in 0..size(x, 1) { mul(0 and [j for j in 0..999]) |> for i in 5..0 { r } }",
        "n = 999 y = x |> for n in 0..4 { r(n) }",
    ],
)
def test_counting_ahead_refuses_nothing_that_would_fit(body, monkeypatch):
    source, spent, close = REPEAT + graph(body), [], Budget.close
    monkeypatch.setattr(Budget, "close", lambda budget: (spent.append(budget.steps), close(budget)))
    compiled(source)
    monkeypatch.setattr(limits, "STEPS", spent[0])
    compiled(source)
    monkeypatch.setattr(limits, "STEPS", spent[0] - 1)
    assert "steps" in refusal(source).message


@pytest.mark.parametrize("stage", ["gru(8, num_layers=30)", "c(num_layers=30)"])
def test_operations_are_counted_within_calls_and_cells(stage, monkeypatch):
    monkeypatch.setattr(limits, "OPERATIONS", 100)
    cell = "cell c(x) -> (h) { state h: [8] h = tanh(x + h) }\n"
    assert "more than 100 operations" in refusal(cell + graph(f"y = x |> permute([2, 0, 1]) |> {stage}")).message


def test_a_long_source_is_refused_unread(tmp_path):
    assert "more than 10,000,000 characters" in refusal(graph("y = x").ljust(10_000_001)).message
    with (path := tmp_path / "vast.cgraph").open("wb") as file:
        file.truncate(50_000_000)
    with pytest.raises(cgraph.CompileError, match=r"vast\.cgraph` has more than 10,000,000 characters"):
        cgraph.compile(path)


@pytest.mark.parametrize(
    "nested",
    [
        lambda depth: graph("y = " + "-" * depth + "x"),
        lambda depth: graph("y = " + "sqrt(" * (depth - 1) + "1" + ")" * (depth - 1) + " * x"),
        lambda depth: graph("y = x |> " + "for i in 0..1 { " * (depth - 1) + "relu" + " }" * (depth - 1)),
        lambda depth: nested_blocks(depth - 2),
    ],
    ids=["signs", "calls", "loops", "blocks"],
)
def test_nesting_is_limited_whatever_the_callers_stack(nested):
    usual, threads = sys.getrecursionlimit(), threading.active_count()
    compiled(graph("y = x"))
    sys.setrecursionlimit(len(inspect.stack(0)) + 300)
    try:
        assert compiled(nested(500)).outputs
        assert "more than 500 levels" in refusal(nested(501)).message
    finally:
        sys.setrecursionlimit(usual)
    assert threading.active_count() <= threads


def test_a_thread_that_outlives_the_main_one_can_compile_and_run(device):
    script = f"""import cgraph, threading
def serve():
    threading.main_thread().join()
    print(cgraph.compile_source({nested_blocks(50)!r}, seed=0, device={device!r})([[[-1.0, 2.0]] * 8]).sum())
threading.Thread(target=serve).start()"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "16.0\n"


def test_nested_blocks_are_counted_ahead_once(monkeypatch):
    counted, check = [], UnrollEstimate.check_block
    monkeypatch.setattr(UnrollEstimate, "check_block", lambda *given: counted.append(given) or check(*given))
    compiled(nested_blocks(30))
    assert len(counted) == 1


def test_a_chain_of_operators_is_not_nested():
    assert compiled("graph g(x: f32[]) -> (y) { y = x * (" + " + ".join("1" * 1500) + ") }")(1) == 1500


def test_only_the_first_mistakes_are_reported_and_briefly():
    with pytest.raises(cgraph.CompileError) as caught:
        compiled(graph("a = [[1] * 300] * 300" + "\ny = x + a" * 200))
    assert len(caught.value.diagnostics) == 100
    assert len(caught.value.diagnostics[0].message) < 400


def test_a_proof_with_too_many_cases_is_given_up():
    T = sizes.symbol("T")
    few, many = (count * T - sum(sizes.maximum(T - k, 0) for k in range(1, count + 1)) for count in (4, 60))
    assert sizes.nonnegative(few) and not sizes.nonnegative(many)


def test_remembered_sums_keep_their_own_padding():
    assert [sizes.padded(sizes.symbol("n[n]", bound) + 1) for bound in (5, 7)] == [6, 8]


def test_a_pass_with_nothing_to_do_copies_nothing():
    parsed = compiled(graph("y = x |> conv1d(8, 3) |> relu"))._parsed
    assert all(run(parsed) is parsed for run in PIPELINE)


def test_layers_stack_only_up_to_the_limit(monkeypatch):
    source = scaling.SHAPES["recurrent stack"](5)
    whole = compiled(source)
    monkeypatch.setattr(limits, "LAYERS", 2)
    parts, x = compiled(source), [[[1.0, 2.0]] * 8]
    assert [operations(each).count("gru") for each in (whole, parts)] == [1, 3]
    assert (whole(x) == parts(x)).all()


@pytest.mark.parametrize("shape", scaling.SHAPES)
def test_the_benchmarks_programs_compile(shape):
    assert compiled(scaling.SHAPES[shape](10)).outputs


def test_the_manual_states_each_limit():
    table = (EXAMPLES.parent / "docs" / "language.md").read_text("utf-8").partition("## Limits")[2]
    numbers = re.findall(r"(\d[\d,]*)( GiB)?", table)
    stated = {int(digits.replace(",", "")) * (1 << 30 if unit else 1) for digits, unit in numbers}
    assert {value for name, value in vars(limits).items() if name.isupper()} <= stated
