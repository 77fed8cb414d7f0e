"""Grouped convolutions and products, by depthwise and tiled kernels: on the host, and on a GPU."""

import numpy as np
import pytest
from support import TOLERANCE, assert_close, kernels, normal, one_line, with_given_weights
from support.case_drawing import cases
from support.host_kernels import needs_compiler, run_generated, stream_generated
from support.random_cases import PRODUCTS

NHWC, NLC = "permute(x, [0, 3, 1, 2])", "permute(x, [0, 2, 1])"
PRECISIONS = ["f16", None, "bf16"]
DEPTHWISE = {
    "dilated": ("N, L, 7, 16", f"conv2d({NHWC}, 16, 3, padding=1, dilation=[5, 1], groups=16) |> leaky_relu"),
    "channels first": ("N, 24, L", "conv1d(x, 24, 11, padding=5, groups=24) + x"),
    "long": ("N, L, 8", f'conv1d({NLC}, 8, 75, padding="causal", groups=8) |> silu'),
    "strided": ("N, 6, L, 8", f'conv2d({NHWC}, 8, [3, 5], 2, "same", groups=8, padding_mode="reflect")'),
    "dilated beyond the end": ("N, L, 8", f'conv1d({NLC}, 8, 3, 2, "same", 64, groups=8)'),
    "two filters each": ("N, L, 12", f'conv1d({NLC}, 24, 4, 3, 2, 2, groups=12, padding_mode="circular") > 100'),
    "three filters each": ("N, L, 6", f"conv1d({NLC}, 9, 2, groups=3)"),
    "many filters each": ("N, L, 5, 2", f"conv2d({NHWC}, 32, 3, padding=1, groups=2) |> relu"),
    "pairs": ("N, L, 16", f"conv1d({NLC}, 16, 3, groups=8)"),
    "volumes": ("N, 4, L, 4, 5", "conv3d(x, 4, [2, 3, 2], padding=1, groups=4)"),
    "transposed": ("N, L, 4, 8", f"conv_transpose2d({NHWC}, 8, 3, [1, 2], 1, [0, 1], groups=8, dilation=[2, 1])"),
    "phases without taps": ("N, 6, L", "conv_transpose1d(x, 4, 2, 4, groups=2, dilation=3) |> tanh"),
    "one long filter": ("N, 1, L", 'conv1d(x, 1, 112, padding="same")'),
    "a cat": ("N, L, 8", f"cat([{NLC}, exp({NLC}), slice({NLC}, 1, 4)], 1) |> conv1d(20, 3, groups=20)"),
}


@pytest.fixture(params=[pytest.param("host", marks=needs_compiler), pytest.param("cuda", marks=pytest.mark.gpu)])
def where(request):
    return request.param


def run(where, folder, x, *program, **options):
    model = one_line(*program, device="cpu" if where == "host" else where, **options)
    return run_generated(model, [x], folder, best=True)[0] if where == "host" else model(x)


def first_choices(model):
    return [kernel.alternatives[0].title for kernel in model._program.kernels]


def drawn(sizes):
    return normal(*({"N": 2, "L": 23}.get(size) or int(size) for size in sizes.split(", ")))


@pytest.mark.parametrize(("number", "name"), list(enumerate(DEPTHWISE)), ids=list(DEPTHWISE))
def test_depthwise(number, name, where, tmp_path):
    sizes, expression = DEPTHWISE[name]
    x, program = drawn(sizes), (f"x: f32[{sizes}]", expression)
    x.flat[[0, x.size // 3]], x.flat[-1] = np.nan, np.inf
    expected = one_line(*program, precision="f64")(x)
    for precision in [PRECISIONS[number % 3]] if where == "host" else PRECISIONS:
        assert "depthwise kernel" in first_choices(one_line(*program, precision=precision))
        result = run(where, tmp_path, x, *program, precision=precision)
        assert_close(result, expected, TOLERANCE[precision], str(precision))


@pytest.mark.parametrize(
    ("sizes", "expression", "declarations", "title"),
    [
        (*DEPTHWISE["strided"], "", "depthwise kernel"),
        (*DEPTHWISE["transposed"], "", "depthwise kernel"),
        (*DEPTHWISE["phases without taps"], "", "depthwise kernel"),
        ("N, 3, L, 16", "matmul(x, w)", "weight w: f32[3, 16, 20] ", "tiled kernel"),
    ],
)
def test_weights_that_are_inputs_keep_the_kernel(sizes, expression, declarations, title, where, tmp_path):
    x, model = drawn(sizes), one_line(f"x: f32[{sizes}]", expression, declarations)
    given, weights = with_given_weights(model, device="cpu" if where == "host" else where)
    assert title in first_choices(given)
    result = run_generated(given, [x, *weights], tmp_path, best=True)[0] if where == "host" else given(x, *weights)
    assert_close(result, model(x), TOLERANCE[None])


@pytest.mark.rounds(1)
@pytest.mark.parametrize("operation", [name for name in PRODUCTS if name.startswith("conv")])
def test_random_attributes(operation, round, where, tmp_path):
    candidates = cases(operation, 40, f"depthwise {round}")
    narrow = (case for case in candidates if "depthwise kernel" in first_choices(case.prepare("f16", "cpu")[0]))
    for precision, case in zip(["f16", "f64"], narrow):
        model, inputs, (expected,) = case.prepare(precision, "cpu" if where == "host" else where)
        result = run_generated(model, inputs, tmp_path, best=True)[0] if where == "host" else model(*inputs)
        assert_close(result, expected, TOLERANCE[precision], f"{precision}: {case.source}")


@pytest.mark.parametrize("groups", [16, 2])
def test_a_stream_reads_its_delay_buffer_in_place(groups, where, tmp_path):
    program = "x: f32[2, 16, T]", f'conv1d(x, 16, 3, padding="causal", dilation=2, groups={groups})'
    model, x = one_line(*program, device="cpu" if where == "host" else where), normal(2, 16, 12)
    stream = stream_generated(model, "T", tmp_path, best=True) if where == "host" else model.stream("T")
    pieces = [stream.push(chunk) for chunk in np.split(x, [1, 8], 2)]
    assert_close(np.concatenate(pieces, 2), one_line(*program, precision="f64")(x), TOLERANCE[None])
    lowered = model._backends.lowered(stream._streamer.push_graph.graph)
    assert lowered.kernels[0].operations == ("splice", "conv1d")


@pytest.mark.parametrize(
    ("sizes", "expression", "precision"),
    [
        ("N, L, 3, 16", 'einsum("ntgi,gio->ntgo", [x, w]) |> reshape([N, L, 60])', "f16"),
        ("N, 3, L, 16", "matmul(x, w) + slice(x, 3, 0, 1) |> tanh", None),
        ("L, 16", "matmul(x, w) |> relu", "bf16"),
    ],
)
def test_a_stack_of_weights_is_a_grouped_linear_layer(sizes, expression, precision, where, tmp_path):
    x, program = drawn(sizes), (f"x: f32[{sizes}]", expression, "weight w: f32[3, 16, 20] ")
    model = one_line(*program, precision=precision)
    assert first_choices(model) == ["tiled kernel"]
    result = run(where, tmp_path, x, *program, precision=precision)
    assert_close(result, one_line(*program, precision="f64")(x), TOLERANCE[precision])


def test_options_keep_cudnn_first():
    for option, options in [(', algorithm="gemm"', {}), ("", {"kernels": "cudnn"})]:
        model = one_line("x: f16[N, 8, T]", f"conv1d(x, 8, 3, groups=8{option})", **options)
        assert first_choices(model)[0].startswith("cuDNN")


def test_tiny_matrices_are_left_to_a_thread_each():
    model = one_line("x: f16[N, 2, 5]", "matmul(x, permute(x, [0, 2, 1]))")
    assert (kernels(model), first_choices(model)) == (["matmul"], ["generated"])
