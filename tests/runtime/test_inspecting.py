"""Dumps after each pass, fetched values, and the comparison with float64."""

import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import EXAMPLES, assert_close, normal, one_line
from support.random_networks import assert_agree, gpu_options, lively, network

import cgraph
from cgraph.compiler.ir.rewrite import rewrite
from cgraph.compiler.ops.pointwise import FORMULAS, apply
from cgraph.compiler.passes import pipeline

EXAMPLE_INPUTS = {
    "basecall": [normal(2, 1, 40)],
    "enhance": [normal(1, 1, 3, 161)],
    "keyword": [normal(2, 80, 21)],
    "ligru": [normal(2, 40, 9)],
    "lines": [normal(3, 1, 32, 40), [40, 17, 0]],
    "ocr": [normal(1, 1, 32, 12)],
    "reader": [normal(3, 1, 16, 20), [20, 9, 0]],
    "speech": [normal(1, 1, 161, 6)],
    "vad": [normal(5, 576)],
}

# Dumps


def compiled_back(model, stage):
    return cgraph.compile_source(model.dump(stage), weights=model.weights, device="cpu")


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.cgraph")), ids=lambda path: path.stem)
def test_an_example_compiles_back_to_itself_and_its_results(path):
    model, inputs = cgraph.compile(path, seed=0, device="cpu"), EXAMPLE_INPUTS[path.stem]
    for stage in ("parsed", "optimized"):
        again = compiled_back(model, stage)
        codes = [
            [line.partition("  # line")[0] for line in text.splitlines()]
            for text in (again.dump("parsed"), model.dump(stage))
        ]
        assert codes[0] == codes[1]
        np.testing.assert_equal(again(*inputs), model(*inputs))


@pytest.mark.parametrize("seed", range(12))
def test_a_random_program_compiles_back_after_every_pass(seed):
    program, marked = network(seed), seed % 3 == 0
    model = program.compile(marked, precision="f64")
    x = normal(2, program.channels, 60)
    inputs = [x, [60, 47]] if marked else [x]
    stages = model.stages[: model.stages.index("optimized") + 1]
    for stage in {model.dump(stage): stage for stage in stages}.values():
        assert_agree(compiled_back(model, stage)(*inputs), model(*inputs), "f64", stage)


@pytest.mark.parametrize("stage", ["parsed", "optimized"])
@pytest.mark.parametrize("ending", ["gru(3, reverse=true)", "gru(3, reverse=true) |> pack"])
@pytest.mark.parametrize("start", ["unpack(data, n)", "unpack(data, n, mark=false) |> with_lengths(n, 0)"])
def test_packed_data_compiles_back(start, ending, stage):
    model, inputs = one_line("data: f32[S, 4], n: i32[N]", f"{start} |> {ending}"), (normal(5, 4), [3, 2])
    np.testing.assert_equal(compiled_back(model, stage)(*inputs), model(*inputs))


def test_a_dump_escapes_what_a_terminal_would_obey():
    model = one_line("x: f32[1]", 'linear(x, 1, name="a\x1b\u2028\U000e0001é")')
    assert r'"a\x1b\u2028\U000e0001é.bias"' in model.dump()
    assert list(compiled_back(model, "parsed").weights) == list(model.weights)


def test_a_dump_stops_after_its_pass():
    model = one_line("x: f32[N, 2, T]", "x * 1 |> conv1d(2, 1) |> batch_norm")
    stages = model.stages[: model.stages.index("optimized")]
    first_without = {
        text: next(each for each in stages if text not in model.dump(each)) for text in ("x * 1", "= batch_norm(")
    }
    assert first_without == {"x * 1": "fold_constants", "= batch_norm(": "fold_batch_norms"}
    assert model.dump(stages[-1]) == model.dump("optimized")


def test_dumps_and_pictures_are_the_same_in_every_process():
    script = """import sys, cgraph
for path in sys.argv[1:]:
    model = cgraph.compile(path, device="cpu", precision="f16")
    print(model.draw("dot"), *map(model.dump, ["parsed", "merge_moves", "optimized", "kernels", "cudnn", "cuda"]))"""
    command = [sys.executable, "-c", script, *(EXAMPLES / f"{name}.cgraph" for name in ("lines", "ligru", "vad"))]
    first, second = (subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": seed}) for seed in "12")
    assert first == second


# Fetching

NAMED = """block unit(x) -> (y) { inner = x + 1  y = inner * 2 }
cell gated(x) -> (h) { state h: [2]  unused = x * 9  keep = x + h  h = keep * 2 }
graph g(x: f32[T, 1, 2]) -> (y) {
  x = x * 10
  a = x |> unit(name="first") |> unit
  dead = a - 1
  y = a |> linear(2, init=ones, name="mix") |> batch_norm(dim=2, eps=3.0) |> gated(name="rnn")
}"""


def test_every_named_value_can_be_fetched(device):
    model, x = cgraph.compile_source(NAMED, seed=0, device=device, precision="f32"), np.array([[[1.0, 2]], [[0, 0]]])
    expected = {
        **{"x:0": [1, 2, 0, 0], "x:1": [10, 20, 0, 0], "x": [10, 20, 0, 0]},
        **{"first.inner": [11, 21, 1, 1], "first.y": [22, 42, 2, 2], "first": [22, 42, 2, 2]},
        **{"unit.inner": [23, 43, 3, 3], "dead": [45, 85, 5, 5]},
        **{name: [46, 86, 6, 6] for name in ("unit.y", "unit", "a")},
        **{"mix": [133, 133, 13, 13], "batch_norm_0": [66.5, 66.5, 6.5, 6.5], "rnn.keep": [66.5, 66.5, 139.5, 139.5]},
        **{name: [133, 133, 279, 279] for name in ("rnn.h", "rnn", "y")},
    }
    assert model.values.keys() == expected.keys()
    in_order = ["x:0", "x", "first.inner", "first", "unit.inner", "dead", "mix", "rnn.keep", "y"]
    assert [name for name in model.values if name in in_order] == in_order
    assert {name: array.ravel().tolist() for name, array in model.fetch(model.values, x).items()} == expected
    assert model.fetch("mix", x=torch.tensor(x)).tolist() == [[[133, 133]], [[13, 13]]]
    assert model.fetch(["y"], x)["y"].tolist() == model(x).tolist()


def test_a_fetched_value_keeps_its_rows_apart(device):
    source = """cell c(x) -> (h) { state h: [2]  sum = x + h  h = sum / 2 }
    graph g(x: f32[T, N, 2], n: i32[N]) -> (y) { a = with_lengths(x, n, 0) + 1  y = c(a, reverse=true) }"""
    found = cgraph.compile_source(source, device=device).fetch(["a", "c_0.sum"], np.ones((2, 2, 2)), [2, 1])
    assert [each[..., 0].tolist() for each in found.values()] == [[[2, 2], [2, 0]], [[3, 2], [2, 0]]]


@pytest.mark.parametrize(("names", "text"), [("mixx", "did you mean `mix`"), ([], "a list of names"), (3, "a name")])
def test_a_wrong_name_is_refused(names, text):
    with pytest.raises(cgraph.InputError, match=text):
        cgraph.compile_source(NAMED, seed=0, device="cpu").fetch(names, np.ones((2, 1, 2)))


# Comparing

CHAIN = """graph g(x: f32[N, 8, T]) -> (y) {
  a = x |> conv1d(8, 3) |> softmax(1)
  b = a |> softsign |> sum(1)
  y = b |> softmax(1)
}"""


@pytest.mark.parametrize("precision", ["f64", "f32", None, "f16", "bf16"])
def test_a_right_run_agrees(precision, device):
    comparison = lively(CHAIN, precision=precision, device=device).compare(normal(2, 8, 30))
    assert comparison.agrees and comparison.stray is None and comparison.endswith("No kernel strays.\n"), comparison
    assert {line for kernel in comparison.kernels for line in kernel.lines} == {2, 3, 4}
    assert precision == "f64" or comparison.kernels[0].own > 1e-9


@pytest.mark.parametrize("precision", ["f32", "f16"])
def test_a_wrong_kernel_is_named_and_those_after_it_are_not(precision, device, monkeypatch):
    def halved_unless_f64(input):
        return input / (1 + abs(input)) / (1 if input.dtype == np.float64 else 2)

    wrong = replace(FORMULAS["softsign"], cuda="{input} / (2 + 2 * {input})", numpy=halved_unless_f64, cudnn=None)
    monkeypatch.setitem(FORMULAS, "softsign", wrong)
    comparison = lively(CHAIN, precision=precision, device=device).compare(normal(2, 8, 30))
    assert not comparison.agrees and "softsign" in comparison.stray.operations and 3 in comparison.stray.lines
    assert comparison.stray.own == pytest.approx(0.5, abs=0.01)
    assert [kernel for kernel in comparison.kernels if kernel.own > kernel.bound] == [comparison.stray]
    assert "b = a |> softsign" in comparison


def test_rounding_that_grows_is_told_from_a_fault(device):
    source = "graph g(x: f16[N, 64]) -> (a, y) {\n a = softmax(x, 1)\n y = softmax(sin(cast(a, f32) * 1e5), 1) }"
    comparison = cgraph.compile_source(source, seed=0, device=device).compare(normal(2, 64))
    assert comparison.stray.lines == (3,) and "It is right for its inputs" in comparison, comparison


def test_rounding_that_reaches_no_output_is_no_fault():
    assert one_line("x: f32[N, 3]", "logsumexp(x, 1)").compare([[25.0, 5, 0]]).agrees


def test_a_wrong_pass_shows_in_the_outputs(monkeypatch):
    def tanh_for_relu(graph):
        return rewrite(
            graph, lambda builder, op, node: apply(builder, "tanh", *op.operands) if op.name == "relu" else None
        )

    monkeypatch.setattr(pipeline, "PIPELINE", (tanh_for_relu,))
    comparison = one_line("x: f32[N]", "relu(x)").compare([2.0, -1])
    assert not comparison.agrees and comparison.stray is None and "`y` does from the program as written" in comparison


@pytest.mark.parametrize("x", [[], [np.nan, np.inf, 0, 1]], ids=["empty", "not finite"])
def test_odd_values_agree(x, device):
    source = "graph g(x: f32[N]) -> (y, k, same) { y = log(x) k = x > 0 same = x }"
    assert cgraph.compile_source(source, seed=0, device=device).compare(x).agrees


@pytest.mark.gpu
@pytest.mark.parametrize("name", EXAMPLE_INPUTS)
def test_no_kernel_of_an_example_strays(name):
    source = (EXAMPLES / f"{name}.cgraph").read_text()
    weights = lively(source).weights
    for precision in ("f16", None):
        model = cgraph.compile_source(source, weights=weights, precision=precision, device="cuda")
        before, comparison = model(*EXAMPLE_INPUTS[name]), model.compare(*EXAMPLE_INPUTS[name])
        assert comparison.agrees, comparison
        assert len(comparison.kernels) >= len(model._program.groups()) - 1
        assert_close(model(*EXAMPLE_INPUTS[name])[0], before[0], 1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(15))
def test_no_kernel_of_a_random_program_strays(seed):
    program, marked = network(seed), seed % 3 == 0
    model = program.compile(marked, **gpu_options(seed))
    x = normal(2, program.channels, 60)
    comparison = model.compare(x, [60, 47]) if marked else model.compare(x)
    assert comparison.agrees, f"{model.source}\n{comparison}"
