"""Recurrent layers that do not depend on one another are gathered into sections, and run side by side."""

import random

import numpy as np
import pytest
import torch
from support import TOLERANCE, assert_close, normal
from support.host_kernels import needs_compiler, run_generated

import cgraph

TWO_TOWERS = """graph g(x: f16[T, N, 160]) -> (y) {
  shared = gru(x, 160)
  a = shared |> linear(160) |> tanh |> lstm(160) |> softmax(2) |> gru(160, 2)
  b = shared |> linear(160) |> relu |> gru(160) |> layer_norm |> lstm(160, reverse=true)
  y = a + b
}"""


def lines_of_sections(model):
    program = model._program
    return [[program.kernels[group.start].lines[0] for group in section] for section in program.sections()]


def tangle(seed):
    """A program in which each of many layers reads two earlier values."""
    draw, lines = random.Random(seed), ["v0 = x * 2"]
    for k in range(1, 13):
        layer = draw.choice(["gru(8)", "lstm(8, 2)", "rnn(4, bidirectional=true)", "linear(8)", "softmax(2)"])
        lines.append(f"v{k} = (v{draw.randrange(k)} + v{draw.randrange(k) // 2}) |> {layer}")
    total = " + ".join(f"v{k}" for k in range(13))
    return "graph g(x: f32[T, N, 8]) -> (y) {\n" + "\n".join(lines) + f"\ny = {total} }}"


def test_layers_of_two_towers_are_paired():
    assert lines_of_sections(cgraph.compile_source(TWO_TOWERS, device="cpu")) == [[3, 4], [3, 4]]


def test_a_section_has_at_most_four_layers():
    source = "graph g(x: f16[T, N, 8]) -> (y) { y = cat([gru(x + k, 8) for k in 1..10], 2) }"
    assert lines_of_sections(cgraph.compile_source(source, device="cpu")) == [[1] * 4] * 2


@pytest.mark.rounds(4)
def test_no_layer_of_a_section_touches_what_another_writes(round):
    program = cgraph.compile_source(tangle(round), device="cpu")._program
    assert program.sections()
    for section in program.sections():
        branches = [program.kernels[group.start : group.stop] for group in section]
        for branch in branches:
            written = {view.buffer for kernel in branch for view in kernel.outputs}
            others = (kernel for other in branches if other is not branch for kernel in other)
            assert not written & {view.buffer for kernel in others for view in (*kernel.inputs, *kernel.outputs)}


@needs_compiler
@pytest.mark.rounds(1)
def test_the_new_order_gives_the_same_result_on_the_host(round, tmp_path):
    model, x = cgraph.compile_source(tangle(round), seed=0, device="cpu"), normal(3, 2, 8)
    assert_close(run_generated(model, [x], tmp_path)[0], model(x), TOLERANCE[None])


@pytest.mark.gpu
@pytest.mark.parametrize("source", [TWO_TOWERS, tangle(0), tangle(1)], ids=["towers", "tangle 0", "tangle 1"])
def test_a_graph_with_sections_gives_the_bits_of_its_launches_in_a_row(source):
    model = cgraph.compile_source(source, seed=0, device="cuda", deterministic=True)
    exact = cgraph.compile_source(source, weights=model.weights, device="cpu", precision="f64")
    for steps, sections in ((100, True), (5, False)):
        x = normal(steps, 3, model.inputs["x"].shape[2]).astype(np.float16)
        first, *replayed = (model(x) for _ in range(20))
        assert bool(model._backend._shapes.executable({"T": steps, "N": 3}).sections) == sections
        assert_close(first, exact(x), TOLERANCE["f16"])
        assert all(np.array_equal(first, each) for each in replayed)


@pytest.mark.gpu
def test_sections_join_a_caller_s_own_graph():
    model = cgraph.compile_source(TWO_TOWERS, seed=0, device="cuda", deterministic=True)
    x = torch.zeros(100, 3, model.inputs["x"].shape[2], dtype=torch.float16, device="cuda")
    model(x)
    for graph in (torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()):
        with torch.cuda.graph(graph):
            y = model(x) * 2
        x.normal_()
        graph.replay()
        assert torch.equal(y, model(x) * 2)
