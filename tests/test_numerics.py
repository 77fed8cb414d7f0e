"""NaN, infinity, accumulation and the corners that PyTorch cannot be asked about directly."""

import numpy as np
import pytest
import torch
from case_drawing import Draw, cases
from host_kernels import needs_compiler, run_generated
from random_cases import PRODUCTS, UNARY
from support import TOLERANCE, assert_close, normal, one_line

import cgraph

TAILS = [case.call.replace("(a", "(c") for name in UNARY for case in cases(name, 3)]
TAILS = [*dict.fromkeys(TAILS), "clamp(c, 0, 20)", "c + r", "relu(c + r)", "r - c", "c * r", "c / 3", "2 / (1 + c * c)"]
TAILS += ["1 - c", "c ** 2", "where(c > r, c, c * 2)", "maximum(c, c * 0.5)", "minimum(1, c)", "batch_norm(relu(c))"]
TAILS += ["prelu(c, 16)", "clamp(c, -0.5, 0.5)", "c * mean(r)"]
NOT_IN_CUDNN = ("log1p", "expm1", "sin", "cos", "floor", "ceil", "round")
IDENTITY = np.eye(16).reshape(16, 16, 1, 1)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["f16", None])
@pytest.mark.parametrize("tail", TAILS)
@pytest.mark.parametrize(("algorithm", "form"), [("gemm", "cuDNN conv_fprop, fused"), ("auto", "tiled kernel")])
def test_tail_is_fused_and_keeps_nan(tail, precision, algorithm, form):
    source = f"""graph g(x: f32[2, 16, 5, 9], r: f32[2, 16, 5, 9]) -> (y) {{
        c = conv2d(x, 16, 1, init=xavier_normal, algorithm="{algorithm}")
        y = {tail}
    }}"""
    model = cgraph.compile_source(source, device="cuda", precision=precision)
    weights = {**model.weights, "conv2d_0.weight": IDENTITY, "conv2d_0.bias": np.arange(16) / 8 - 1.0625}
    model = cgraph.compile_source(source, weights=weights, device="cuda", precision=precision)
    reference = cgraph.compile_source(source, weights=model.weights, device="cpu", precision="f64")
    x, r = (np.round(16 * normal(2, 16, 5, 9, seed=seed)) / 8 for seed in (0, 1))
    x[0, 3, 2, 2] = np.nan
    assert_close(model(x, r), reference(x, r), TOLERANCE[precision])
    form = form.removesuffix(", fused") if tail.startswith(NOT_IN_CUDNN) else form
    assert f"runs as    {form}" in model.explain(), model.explain()


@pytest.mark.parametrize("precision", ["f16", "bf16", None])
@pytest.mark.parametrize("operation", PRODUCTS)
def test_tails_with_operands_of_every_shape(operation, precision, product_device):
    """cuDNN has accepted such graphs and then computed them wrongly."""
    draw = Draw(f"{operation} {precision}")
    for case in cases(operation, 6, f"tails {precision}"):
        plain, inputs, (product,) = case.prepare(precision, "cpu")
        whole = list(plain.outputs["y0"].shape)
        channel = 1 if "conv" in operation else len(whole) - 1
        kept = draw.choice([range(9), range(9), [channel], [], draw.sample(range(len(whole)), len(whole) // 2)])
        shape = [size if axis in kept else 1 for axis, size in enumerate(whole)]
        other = np.round(4 * normal(*(size if axis in kept else 1 for axis, size in enumerate(product.shape)))) / 4
        tail, expected = draw.choice(
            [
                ("relu(p + r)", np.maximum(product + other, 0)),
                ("silu(p) * r", product / (1 + np.exp(-product)) * other),
                ("r - clamp(p, -3, 4)", other - np.clip(product, -3, 4)),
            ]
        )
        source = case.source.replace(") -> (y0) { y0 =", f", r: f32{shape}) -> (y) {{ p =").replace(
            " }", f" y = {tail} }}"
        )
        model = cgraph.compile_source(source, weights=plain.weights, precision=precision, device=product_device)
        assert_close(model(*inputs, other), expected, 3 * TOLERANCE[precision], source)


@pytest.mark.parametrize("precision", ["f16", None])
@pytest.mark.parametrize(
    "tail", ["relu", "softplus", "elu", "leaky_relu", "tanh", "sigmoid", "clamp(-1, 2)", "clamp(1)"]
)
def test_infinity_passes_through_a_tail(tail, precision, product_device):
    call, x = f"x |> conv1d(8, 1, init=ones) |> {tail}", np.tile([np.inf, -np.inf], (1, 8, 4))
    result = one_line("x: f32[1, 8, 8]", call, precision=precision, device=product_device)(x)
    assert_close(result, one_line("x: f64[1, 8, 8]", call)(x), 1e-3)


@pytest.mark.parametrize("precision", ["f16", "bf16", "f32", None])
@pytest.mark.parametrize(
    "call",
    [
        *(f"{name}(x)" for name in UNARY),
        *("clamp(x, 0, 1)", "maximum(x, 0)", "minimum(0, x)", "max_pool1d(x, 2)", "amax(x, dim=1)", "softmax(x, 2)"),
        *("lstm(x, 8)", "lstm(x, 8, clip=0.5)", "gru(x, 8)", "rnn(x, 8)", 'rnn(x, 8, nonlinearity="relu")'),
        *(
            'rnn(x, 512, nonlinearity="relu")',
            "lstm(x, 256)",
            "gru(x, 256)",
            "relu(linear(x, 8))",
            "relu(conv1d(x, 8, 3))",
            "layer_norm(x)",
        ),
    ],
)
def test_nan_goes_where_it_goes_in_float64(call, precision, device):
    x = np.abs(normal(6, 4, 8)) + 0.5
    x[2, 1, 3] = np.nan
    model = one_line("x: f32[6, 4, 8]", call, device=device, precision=precision)
    expected = np.isnan(one_line("x: f64[6, 4, 8]", call)(x))
    assert 0 < expected.sum() < expected.size
    assert np.array_equal(np.isnan(model(x)), expected)


@pytest.mark.parametrize("precision", ["f16", "bf16"])
@pytest.mark.parametrize(
    "call",
    [
        "conv1d(x, 8, 1, bias=false, init=ones)",
        "conv_transpose1d(x, 8, 1, bias=false, init=ones)",
        "x |> permute([0, 2, 1]) |> linear(8, bias=false, init=ones)",
        "sum(x, dim=1)",
    ],
)
def test_half_sums_accumulate_in_f32(call, precision, product_device):
    # Adding ones in f16 sticks at 2048.
    assert (
        one_line("x: f32[1, 8192, 8]", call, precision=precision, device=product_device)(np.ones((1, 8192, 8))) == 8192
    ).all()


@pytest.mark.parametrize("precision", ["f64", "f32", "f16", "bf16"])
@pytest.mark.parametrize("projection", [0, 5])
def test_clip_bounds_the_cell_state_before_the_output(projection, precision, device):
    call = f'lstm(x, 8, clip=0.25, proj_size={projection}, bias=false, c=c0, name="l", init=normal(0, 0.5))'
    source = f"graph g(x: f32[9, 3, 4], c0: f32[1, 3, 8]) -> (y, c) {{ y, _, c = {call} }}"
    model, x = cgraph.compile_source(source, precision=precision, device=device), normal(9, 3, 4).astype(np.float16)
    c0 = np.round(normal(1, 3, 8))
    w = {name.split("_")[1]: torch.from_numpy(array.astype(np.float64)) for name, array in model.weights.items()}
    h, c, outputs = torch.zeros(3, projection or 8).double(), torch.from_numpy(c0[0]).double().clamp(-0.25, 0.25), []
    for step in torch.from_numpy(x).double():
        i, f, g, o = (step @ w["ih"].T + h @ w["hh"].T).chunk(4, 1)
        c = (f.sigmoid() * c + i.sigmoid() * g.tanh()).clamp(-0.25, 0.25)
        h = o.sigmoid() * c.tanh()
        outputs.append(h := h @ w["hr"].T if projection else h)
    assert c.abs().max() == 0.25
    for result, expected in zip(model(x, c0), (torch.stack(outputs), c[None])):
        assert_close(result, expected, 2 * TOLERANCE[precision])


def test_gelu_is_accurate_far_out(device):
    x = np.linspace(-30, 10, 401)
    expected = x * torch.special.erfc(torch.from_numpy(-x / 2**0.5)).numpy() / 2
    np.testing.assert_allclose(one_line("x: f64[N]", "gelu(x)", device=device)(x), expected, rtol=1e-11)


def test_an_explicit_cast_rounds_even_when_fused(device):
    model = one_line("x: f32[1]", "cast(cast(x * 2, f16), f32) * 2", device=device)
    assert model([1 + 2**-12]) == [4]


def test_integer_division_follows_python(device):
    model = one_line("a: i32[N], b: i32[N]", "cat([a // b, a % b, a ** b])", device=device)
    assert model([7, -7, -1, 5], [-2, 2, -3, 0]).reshape(3, 4).tolist() == [
        [-4, -4, 0, 0],
        [-1, 1, -1, 0],
        [0, 49, -1, 1],
    ]


@pytest.mark.parametrize(
    "call",
    [
        "relu(conv1d(x, 4, 3))",
        "conv_transpose1d(x, 4, 3)",
        "gru(x, 4, batch_first=true)",
        "linear(x, 4)",
        "softmax(x, 0)",
    ],
)
def test_an_empty_batch_gives_an_empty_result(call, device):
    model = one_line("x: f32[N, 3, 5]", call, device=device)
    assert model(normal(0, 3, 5)).shape == (0, *model(normal(2, 3, 5)).shape[1:])


@pytest.mark.parametrize("call", ["sum(x, dim=1)", "matmul(x, permute(x, [1, 0]))", "pad(x, [1, 1])"])
def test_nothing_sums_to_zero(call, device):
    y = one_line("x: f32[3, K]", call, device=device)(normal(3, 0))
    assert y.size and not y.any()


@pytest.mark.gpu
@pytest.mark.parametrize("product", ["linear(256)", "linear(256, bias=false)", "conv1d(256, 1, bias=false)"])
@pytest.mark.parametrize("tail", ["relu", "clamp(-1, 1)", "clamp(0, 1)", "gelu", "hardswish", "softplus", "elu(0.5)"])
@pytest.mark.usefixtures("without_tiled")
def test_tails_at_a_size_that_takes_the_fastest_engines(product, tail):
    call, x = f"x |> {product} |> {tail}", 3 * normal(64, 256, 256).astype(np.float16)
    model = one_line("x: f16[N, 256, 256]", call, device="cuda")
    assert_close(model(x), one_line("x: f32[64, 256, 256]", call, weights=model.weights)(x), TOLERANCE["f16"])


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["f16", "bf16", None])
@pytest.mark.parametrize("product", ["linear(64)", "linear(64, bias=false)", "conv1d(64, 1)", "conv1d(64, 3)"])
@pytest.mark.usefixtures("without_tiled")
def test_relu_keeps_nan_whichever_engine_runs_it(product, precision):
    call = f"x |> {product} |> relu"
    model = one_line("x: f32[N, 64, 64]", call, precision=precision, device="cuda")
    for batch in (1, 7, 300):
        x = normal(batch, 64, 64)
        x[0, 5, 9] = np.nan
        assert np.array_equal(np.isnan(model(x)), np.isnan(one_line("x: f32[N, 64, 64]", call)(x)))


@pytest.mark.parametrize("call", ["softmax(x * 0.3, 1)", "exp(log_softmax(x * 0.3, 1))"])
def test_a_scaled_row_that_is_all_masked_is_uniform(call, device):
    x = np.repeat(np.float32([[-1e10], [-1e30], [np.finfo(np.float32).min]]), 8, axis=1)
    assert_close(one_line("x: f32[3, 8]", call, device=device)(x), np.full((3, 8), 1 / 8), 1e-6)


@pytest.mark.parametrize(("scale", "x"), [(1e-4, 1e4), (300, 1e-3)])
def test_two_linear_layers_keep_the_range_of_f16(scale, x, device):
    weights = dict.fromkeys(["linear_0.weight", "linear_1.weight"], scale * np.eye(8))
    model = one_line("x: f16[2, 8]", "x |> linear(8, false) |> linear(8, false)", weights=weights, device=device)
    assert_close(model(np.full((2, 8), x)), np.full((2, 8), x * scale**2), TOLERANCE["f16"])


@pytest.mark.parametrize("precision", ["f16", "bf16"])
def test_a_half_equals_the_number_that_it_was_given(precision, device):
    call = "stack([x == 0.1, x >= 0.1, x <= 0.1, x != -10001, x < 1e-10])"
    model = one_line("x: f32[3]", call, precision=precision, device=device)
    assert model([0.1, -10001, 0]).tolist() == [[1, 0, 0], [1, 0, 0], [1, 1, 1], [1, 0, 1], [0, 1, 1]]


@needs_compiler
@pytest.mark.parametrize("precision", ["f16", "bf16"])
def test_so_does_one_that_is_never_stored(precision, product_device, tmp_path):
    call = "linear(x, 8, bias=false, init=ones) |> clamp(max=0.1) |> eq(0.1) |> where(1, x)"
    model = one_line("x: f32[2, 8]", call, precision=precision, device=product_device)
    x = np.array([[2] * 8, [-2] * 8], model.inputs["x"].dtype.numpy)
    for result in [model(x), *(run_generated(model, [x], tmp_path) if product_device == "cpu" else ())]:
        assert result[:, 0].tolist() == [1, -2]


@pytest.mark.parametrize(("weight", "gain", "variance", "x"), [(256, 1, 0, 2**-7), (2**-10, 2**-10, 4096, 2**15)])
def test_a_batch_norm_is_not_folded_out_of_the_range_of_f16(weight, gain, variance, x, device):
    weights = {
        "a.weight": [[weight]],
        "b.weight": [gain],
        "b.running_var": [variance],
        "b.running_mean": [0],
        "b.bias": [0],
    }
    call = 'linear(x, 1, bias=false, name="a") |> batch_norm(name="b")'
    model = one_line("x: f16[1, 1]", call, weights=weights, device=device)
    assert_close(model([[x]]), [[x * weight * gain / (variance + 1e-5) ** 0.5]], TOLERANCE["f16"])
