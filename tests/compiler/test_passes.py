"""Optimisation and lowering decisions."""

import json
import random

import networkx as nx
import numpy as np
import pytest
from support import EXAMPLES, assert_close, kernels, normal, one_line, operations
from support.host_kernels import needs_compiler, run_generated

import cgraph
from cgraph.compiler.ir.rewrite import rewrite
from cgraph.compiler.kernels.program import Kernel
from cgraph.compiler.passes import pipeline
from cgraph.runtime.constants import fold_weights
from cgraph.runtime.cpu import NumpyBackend
from cgraph.runtime.cuda.arena import place

INPUT = "x: f64[N, 4, T]"


def lively(source):
    model = cgraph.compile_source(source, seed=0, device="cpu")
    weights = {name: normal(*array.shape, seed=k) / 2 for k, (name, array) in enumerate(model.weights.items())}
    weights |= {name: 0.5 + np.abs(array) for name, array in weights.items() if array.ndim == 1}
    return cgraph.compile_source(source, weights=weights, device="cpu")


def unoptimised(model, x):
    backend = NumpyBackend(model._parsed, fold_weights(model._parsed, model.weights))
    return backend.run([x], model._bind((x.shape,)))[0]


STEPS = "x |> permute([2, 0, 1])"
FEATURES = "x |> reshape([N, 1, 4, 6]) |> conv2d(3, 2) |> tanh"
IMAGE = f'{FEATURES} |> rearrange("n c f t -> t n (c f)")'
BODIES = [
    ("y = x |> conv1d(6, 3, groups=2) |> batch_norm |> relu", ["conv1d+relu", "output"]),
    ("y = x |> conv1d(6, 3, bias=false) |> batch_norm(affine=false) |> batch_norm", ["conv1d", "output"]),
    (
        "y = x |> conv_transpose1d(6, 3, 2, groups=2) |> slice(2, 1) |> batch_norm |> elu",
        ["conv_transpose1d+elu", "output"],
    ),
    ("y = x |> permute([2, 0, 1]) |> linear(5) |> batch_norm(dim=-1) |> permute([1, 0, 2])", ["linear"]),
    ("y = x |> conv1d(4, 3) |> relu |> batch_norm", ["conv1d+relu+mul+add", "output"]),
    ("c = conv1d(x, 4, 1) y = batch_norm(c) * c", ["conv1d+mul+add+mul", "output"]),
    (
        "a = x |> conv1d(4, 1) |> relu b = x |> conv1d(4, 1) |> tanh y = a + b",
        ["conv1d+tanh", "conv1d+relu+add", "output"],
    ),
    ("c = conv1d(x, 4, 1) y = relu(c) + flip(c, 2)", ["conv1d", "relu+add"]),
    ("y = x |> relu |> conv1d(4, 1) |> add(x)", ["relu", "conv1d+add", "output"]),
    ("y = exp(x - amax(x, 1, true)) |> pad([1, 1]) |> relu", ["amax", "sub+exp+pad+relu"]),
    ("y = x * 3 + flip(x, 1) |> layer_norm([4, T], affine=false) |> tanh", ["mul+add", "layer_norm+tanh"]),
    ("y = x / 2 |> softmax(1) |> log |> mean(2)", ["div", "softmax+log", "mean"]),
    ("y = sum(x > 0, 1) + amax(abs(x), 1)", ["abs+amax", "gt+cast+sum+cast+add"]),
    ("y = x |> tanh |> avg_pool1d(5, 1)", ["tanh", "avg_pool1d"]),
    ("a = exp(x) y = max_pool1d(a, 1) + a", ["exp", "max_pool1d+add"]),
    ("a, b = chunk(x, 2, 1) y = sqrt(a * a + b * b)", ["mul+mul+add+sqrt"]),
    ("dead = lstm(permute(x, [2, 0, 1]), 3) y = tanh(x) + tanh(x)", ["tanh+add"]),
    ("weight w: f64[4] y = x * unsqueeze(exp(w) + 1, 1)", ["mul"]),
    (
        "y = x * 1 - 0 |> slice(2) |> pad([0, 0]) |> flip(1) |> flip(1) |> permute([1, 0, 2]) |> permute([1, 0, 2])",
        [],
    ),
    ("y = 1 / (x * 0.0) - 1 / (x * -0.0)", ["mul+div+mul+div+sub"]),
    # What PyTorch's modules force on a network costs nothing.
    ("y = x |> conv1d(4, 3, padding=2) |> batch_norm |> slice(2, 1, -1) |> elu", ["conv1d+elu", "output"]),
    ('y = x |> conv1d(4, 3, 2, [[3, 4]], padding_mode="reflect") |> slice(2, 1, -1) |> elu', ["conv1d+elu", "output"]),
    ("y = x |> conv1d(4, 3, padding=1) |> slice(2, 2) |> elu", ["conv1d", "elu"]),
    (f"y = {STEPS} |> linear(5) |> permute([0, 2, 1]) |> batch_norm |> permute([2, 0, 1])", ["linear"]),
    (f"y = {STEPS} |> tanh |> reshape([-1, 4]) |> batch_norm |> reshape([T, N, 4])", ["tanh+mul+add"]),
    (f"a, h = {STEPS} |> flip(0) |> gru(3) y = (a |> flip(0) |> flip(2)) + h", ["gru", "add"]),
    (f"y = {FEATURES} |> reshape([N, 9, 5]) |> permute([2, 0, 1]) |> linear(3)", ["conv2d+tanh", "reshape", "linear"]),
    (f'y = {FEATURES} |> rearrange("n c f t -> n f (c t)") |> permute([1, 0, 2]) |> gru(2)', ["conv2d+tanh", "gru"]),
    # Features are put in the order in which a convolution writes them.
    (f"y = {IMAGE} |> linear(3)", ["conv2d+tanh", "reshape", "linear"]),
    (f"y = {IMAGE} |> lstm(3, 2, bidirectional=true, proj_size=2)", ["conv2d+tanh", "reshape", "lstm", "lstm"]),
    (f'y = {FEATURES} |> rearrange("n c f t -> n f (c t)") |> linear(2)', ["conv2d+tanh", "linear"]),
    (f"y = {FEATURES} |> max_pool2d([2, 1]) |> reshape([N, -1]) |> linear(2)", ["conv2d+tanh", "max_pool2d", "linear"]),
    (f"a = {FEATURES} |> reshape([N, -1]) y = linear(a, 2) * sum(a)", ["conv2d+tanh", "reshape", "sum", "linear+mul"]),
    # A linear layer folds into the next, unless it is a bottleneck.
    (f"y = {STEPS} |> linear(9) |> linear(7, bias=false) |> linear(5)", ["linear", "output"]),
    (f"y = {STEPS} |> linear(1) |> linear(9)", ["linear", "linear", "output"]),
    (f"y = {STEPS} |> linear(6) |> gru(3, bidirectional=true)", ["gru"]),
    (f"y = {STEPS} |> linear(6, bias=false) |> rnn(3, bias=false)", ["rnn"]),
    (f"y = {STEPS} |> linear(6) |> rnn(3, bias=false)", ["linear", "rnn"]),
    (f"a = {STEPS} |> linear(6) y = linear(a, 6) + a", ["linear", "linear+add", "output"]),
]


@pytest.mark.parametrize(("body", "expected"), BODIES)
def test_optimisation_keeps_the_meaning_and_gives_these_kernels(body, expected, device):
    model, x = lively(f"graph g({INPUT}) -> (y) {{ {body} }}"), normal(2, 4, 6)
    assert kernels(model) == expected
    assert "batch_norm" not in operations(model)
    on_device = cgraph.compile_source(model.source, weights=model.weights, device=device)
    assert_close(on_device(x), unoptimised(model, x), 1e-12)


@pytest.mark.parametrize(
    ("body", "layers"),
    [
        ("y = s |> lstm(3) |> lstm(3, 2) |> lstm(3)", 1),
        ("y = s |> gru(3, reverse=true, bias=false) |> gru(3, reverse=true, bias=false)", 1),
        ("y = s |> gru(3) |> gru(3, reverse=true) |> gru(4, reverse=true) |> lstm(4, reverse=true)", 4),
        ('y = s |> rnn(3) |> rnn(3, nonlinearity="relu") |> rnn(3, bias=false, nonlinearity="relu")', 3),
        ("y = s |> flip(0) |> lstm(3) |> flip(0) |> lstm(3, reverse=true)", 1),
        ("y = s |> flip(0) |> gru(3, bidirectional=true) |> flip(1) |> gru(3, 2, batch_first=true)", 2),
        ("a = gru(s, 3) y = gru(a, 3) + a", 2),
        ("a, h = gru(s, 3) y = gru(a, 3) + h", 2),
        ("_, y = s |> gru(3) |> gru(3)", 2),
        ("_, h = gru(s, 3) y = gru(h, 3)", 2),
        ("h = slice(s, 0, 0, 1) y = s |> gru(4, h=h) |> gru(4, h=h)", 2),
    ],
)
def test_like_recurrent_layers_become_one_call(body, layers):
    model, x = lively(f"graph g({INPUT}) -> (y) {{ s = {STEPS} {body} }}"), normal(2, 4, 6)
    assert sum(op in ("lstm", "gru", "rnn") for op in operations(model)) == layers
    again = cgraph.compile_source(model.dump("optimized"), weights=model.weights, device="cpu")
    assert_close([model(x), again(x)], [unoptimised(model, x)] * 2, 1e-12)


@pytest.mark.parametrize("name", ["speech", "basecall", "keyword"])
def test_nothing_is_copied_between_the_layers(name):
    def copies(steps):
        for step in steps:
            yield from (
                copies(step.alternatives[0].steps) if isinstance(step, Kernel) else [step.summary == "copy_kernel"]
            )

    program = cgraph.compile(EXAMPLES / f"{name}.cgraph", precision="f16", device="cpu")._program
    assert not any(copies(program.kernels[name == "keyword" :]))  # cuDNN would need that one's input transposed


STAGES = [
    "relu",
    "tanh",
    "conv1d(4, 3, padding=1)",
    "conv_transpose1d(4, 2, 2)",
    "batch_norm",
    "flip(2)",
    "flip([0, 1])",
]
STAGES += ["slice(2, 1)", "slice(2, step=2)", "pad([3, 1])", "max_pool1d(2, 1, 1)", "softmax(1)", "group_norm(2)"]
STAGES += [
    "permute([2, 0, 1]) |> linear(4) |> permute([1, 2, 0])",
    "cat_twice",
    "gated",
    "mul(0.5)",
    "shuffle",
    "centred",
]
BLOCKS = """
block cat_twice(x) -> (y) { y = cat([x, relu(x)], 2) }
block gated(x) -> (y) { y = x * sigmoid(conv1d(x, 4, 1)) + x }
block shuffle(x) -> (y) { y = rearrange(x, "n (a b) t -> n (b a) t", a=2) }
block centred(x) -> (y) { y = x - mean(x, 2, true) }
"""


def random_chain(seed):
    stages = " |> ".join(random.Random(seed).choices(STAGES, k=6))
    return lively(f"{BLOCKS} graph g({INPUT}) -> (y) {{ y = x |> {stages} }}"), normal(2, 4, 33, seed=seed)


@needs_compiler
@pytest.mark.parametrize("seed", range(25))
def test_random_chains_on_the_host(seed, tmp_path):
    model, x = random_chain(seed)
    for result in (model(x), run_generated(model, [x], tmp_path)[0]):
        assert_close(result, unoptimised(model, x), 1e-10, model.source)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(25))
def test_random_chains_on_the_gpu(seed):
    model, x = random_chain(seed)
    on_gpu = cgraph.compile_source(model.source, weights=model.weights, device="cuda")
    assert_close(on_gpu(x), unoptimised(model, x), 1e-10, model.source)


def test_a_pass_that_breaks_the_ir_is_named(monkeypatch):
    def skip_slices(graph):
        return rewrite(graph, lambda builder, op, node: op.input if op.name == "slice" else None)

    monkeypatch.setattr(pipeline, "PIPELINE", (skip_slices,))
    with pytest.raises(AssertionError, match=r"`skip_slices`.*`relu`"):
        one_line(INPUT, "x |> slice(1, 1) |> relu")


def cudnn_calls(call, **options):
    graphs = json.loads(one_line("x: f32[N, 8, 9, 9]", call, **options).dump("cudnn", N=2))
    return [[operation["kind"] for operation in graph["operations"]] for graph in graphs]


def test_epilogues_join_the_cudnn_graph_except_at_cliffs():
    assert cudnn_calls("x |> conv2d(8, 3) |> relu") == [["conv_fprop", "add", "relu"]]
    assert cudnn_calls("x |> linear(8) |> tanh", precision="f16") == [["matmul", "add", "tanh"]]
    assert cudnn_calls("x |> conv_transpose2d(8, 3) |> tanh") == [["conv_dgrad", "add", "tanh"]]
    assert cudnn_calls("x |> conv2d(8, 3, groups=8) |> tanh") == [["conv_fprop", "add", "tanh"]]
    assert cudnn_calls("x |> conv2d(8, 3, groups=8) |> relu") == [["conv_fprop"]]
    assert cudnn_calls("x |> conv2d(8, 3) |> relu", precision="f32") == [["conv_fprop"]]
    assert cudnn_calls("x |> conv2d(8, 23, padding=11) |> tanh") == [["conv_fprop"]]
    assert cudnn_calls("x |> conv_transpose2d(8, 3, 2) |> relu") == [["conv_dgrad"]]


@pytest.mark.usefixtures("without_tiled")
def test_convolutions_are_channels_last_and_transposes_are_strides():
    model = one_line(
        "x: f16[N, 9, 8]", 'x |> rearrange("n t c -> n c t") |> conv1d(16, 1) |> rearrange("n c t -> n t c")'
    )
    (graph,) = json.loads(model.dump("cudnn", N=2))
    assert graph["inputs"][0] == {"id": 0, "type": "f16", "dim": [2, 8, 1, 9], "stride": [72, 1, 72, 8]}
    assert "cuDNN conv_fprop, fused: conv_fprop > add\n" in model.explain() and kernels(model) == ["conv1d"]


def test_no_name_from_the_program_reaches_cuda():
    source = 'graph evil_g(evil_x: f32[evil_N, 4]) -> (evil_y) { evil_y = linear(evil_x, 2, name="evil */") }'
    text = cgraph.compile_source(source, device="cpu").dump("cuda")
    assert "__global__" in text and "evil" not in text


def test_the_ir_is_a_networkx_graph():
    ir = cgraph.compile(EXAMPLES / "keyword.cgraph", device="cpu").ir
    assert isinstance(ir, nx.MultiDiGraph) and nx.is_directed_acyclic_graph(ir)
    (gru,) = (name for name, op in ir.nodes(data="op") if op == "gru")
    assert (str(ir.nodes[gru]["type"]), ir.nodes[gru]["line"]) == ("f32[(T + 1) // 2, N, 128]", 7)
    assert sorted(operand for _, _, operand in ir.in_edges(gru, data="operand")) == list(range(9))


def test_a_node_has_its_arguments_its_results_and_its_layers():
    ir = cgraph.compile_source(
        """graph g(x: f32[N, 3, T]) -> (y, c) {
          v = x |> conv1d(4, 3, dilation=2, name="front") |> batch_norm(name="norm") |> softplus
          y, _, c = lstm(permute(v, [2, 0, 1]), 5, name="rnn")
        }""",
        device="cpu",
    ).ir
    nodes = {node["op"]: node for _, node in ir.nodes(data=True)}
    conv, softplus, lstm = nodes["conv1d"], nodes["softplus"], nodes["lstm"]
    assert conv["arguments"].items() >= {"input": "x", "stride": (1,), "dilation": (2,), "groups": 1}.items()
    assert (conv["layer"], conv["layers"]) == ("front", ("front", "norm"))
    assert softplus["arguments"] == {"input": conv["results"][0], "beta": 1, "threshold": 20}
    assert (softplus["layer"], lstm["layer"], lstm["arguments"]["bidirectional"]) == (None, "rnn", False)
    assert [*map(str, lstm["types"])] == ["f32[T - 4, N, 5]", "f32[1, N, 5]", "f32[1, N, 5]"]
    assert ir.graph["outputs"]["c"] == (lstm["results"][0], 2)


def test_a_layer_keeps_its_name_whatever_weights_it_is_given():
    ir = cgraph.compile_source(
        """graph g(x: f32[N, 4, T], given: f32[4, 4, 1]) -> (y) {
          weight tied: f32[4, 4, 1]
          y = x |> for i in 0..2 { conv1d(weight=tied, bias=false, name="c{i}") |> relu }
                |> conv1d(weight=given, bias=false, name="last") |> permute([0, 2, 1]) |> layer_norm
        }""",
        device="cpu",
    ).ir
    convolutions = [node for _, node in ir.nodes(data=True) if node["op"] == "conv1d"]
    assert [(node["layer"], node["layers"]) for node in convolutions] == [(n, (n,)) for n in ("c0", "c1", "last")]
    assert not any("affine" in arguments for _, arguments in ir.nodes(data="arguments"))


@pytest.mark.parametrize("seed", range(20))
def test_the_arena_never_overlaps_living_buffers(seed):
    draw = random.Random(seed)
    steps = [draw.sample(range(k, k + 5), 3) for k in range(40)]
    sizes = {key: draw.randrange(5000) for key in range(45)}
    offsets, total = place(steps, sizes)
    for time in range(len(steps)):
        alive = set().union(*steps[: time + 1]) & set().union(*steps[time:])
        extents = sorted((offsets[key], offsets[key] + sizes[key]) for key in alive)
        assert all(a[1] <= b[0] for a, b in zip(extents, [*extents[1:], (total,)]))
    assert total < sum(sizes.values()) / 3


def test_dead_code_stays_if_it_measures_a_dimension_that_is_used():
    source = "graph g(x: f32[T, N], n: i32[N]) -> (y) { a = pack(x, n) b = unpack(a, n) y = full([%s], 2.0) }"
    model = cgraph.compile_source(source % "size(a, 0)", device="cpu")
    again = cgraph.compile_source(model.dump("optimized"), device="cpu")
    assert again(np.ones((3, 2)), [3, 1]).tolist() == [2] * 4 and "unpack" not in operations(model)
    assert "pack" not in operations(cgraph.compile_source(source % "N", device="cpu"))
