"""Compares `from_torch` with the module itself, at other sizes than the example's."""

import math
import warnings
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import EXAMPLES, assert_close, kernels, operations
from torch import nn
from torch.export import Dim
from twins import SUITE, error, lively

import cgraph

N, T = Dim("N"), Dim("T")


class Function(nn.Module):
    """A module that calls `function` on its input and its layers."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, x):
        return self.function(x, *self.children())


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def assert_agrees(model, module, *inputs, tolerance=2e-5):
    with torch.no_grad():
        expected = torch.utils._pytree.tree_leaves(module(*inputs))
    results = model(*torch.utils._pytree.tree_leaves(inputs))
    results = results if isinstance(results, tuple) else [results]
    for name, result, wanted in zip(model.outputs, results, expected, strict=True):
        assert result.dtype == wanted.dtype, name
        assert_close(result, wanted, tolerance, name)


def of_function(function, device="cpu", **layers):
    """The imported model and the module for a function of an input [N, 8, T]."""
    module = lively(Function(function, **layers))
    return cgraph.from_torch(module, randn(2, 8, 24), [{0: N, 2: T}], device=device, precision="f32"), module


@pytest.mark.parametrize("name", SUITE)
@pytest.mark.filterwarnings("error:The tensor attribute")
def test_a_twin_becomes_the_kernels_of_its_program(name, device):
    twin, (shape, _) = SUITE[name]
    module = lively(twin())
    axis = 2 if name == "enhance" else len(shape) - 1
    example, other = ([batch, *shape[1:axis], length, *shape[axis + 1 :]] for batch, length in ((1, 40), (2, 23)))
    model = cgraph.from_torch(
        module, (randn(*example),), dynamic_shapes={"x": {0: N, axis: T}}, device=device, precision="f32"
    )
    written = cgraph.compile(EXAMPLES / f"{name}.cgraph", weights=model.weights, device="cpu", precision="f32")
    assert set(model.weights) == {key for key in module.state_dict() if "num_batches" not in key}
    assert kernels(model) == kernels(written)
    steps = [
        [len(each.steps) for kernel in m._program.kernels for each in kernel.alternatives] for m in (model, written)
    ]
    assert steps[0] == steps[1]
    with torch.no_grad():
        assert error(model(randn(*other)), module(randn(*other)).double(), module(randn(*other, seed=1))) < 1e-4


def overwritten(x):
    y = x.clone()
    y[:, 1:3] = x[:, 4:6] * 2
    y[:, -1] = 0.5
    y[:, :, 1::3] += 1
    y[y > 1.5] = -1
    return y.relu_()


def pointwise(x):
    y, positive = x.flip(1), x.abs() + 0.5
    return (
        *(f(x) for f in (F.relu6, F.hardtanh, F.selu, F.mish, F.logsigmoid, F.softsign, F.hardswish, F.tanhshrink)),
        *(f(x) for f in (torch.erf, torch.sign, torch.square, torch.floor, torch.round, torch.isnan, torch.cos)),
        *(f(positive) for f in (torch.rsqrt, torch.reciprocal, torch.log10, torch.log2, torch.log1p)),
        *(F.elu(x, 0.3), F.celu(x, 2.0), F.gelu(x, approximate="tanh"), F.softplus(x, 2, 1), F.glu(x, 1)),
        *(1 - x, 2**x, x.add(y, alpha=3), x.clamp(max=0.25), x.clamp(y, positive), torch.atan2(x, y), x.lerp(y, 0.3)),
        *(x.masked_fill(y > 0, -9), torch.where((x > 0) & ~(y > 0) | (x < -1), x, 2.0), (x > y).float(), x.max(y)),
        *((x * 9).long().div(4, rounding_mode="trunc"), (x * 9).long() // -4, (x * 9).int() % 5, x.fmod(0.75)),
        *(x / x.shape[2], x * (1 / x.shape[2]), x + torch.arange(x.shape[2]), x * torch.tensor([[2.0]] * 7 + [[3.0]])),
    )


def reductions(x):
    return (
        *(x.sum(), x.mean((0, 2), True), x.amin(-1), x.max(), *x.max(2), *x.min(1, True), x.argmax(), x.argmin(1)),
        *(x.std(2), x.var(1, False, True), *torch.var_mean(x), x.logsumexp(2), x.norm(dim=1), F.normalize(x, 1.0, 2)),
        *((x > 1).any(1), (x > -2).all(), (x > 0).sum(2), x.softmax(1), x.transpose(1, 2) @ x),
        torch.einsum("nct,ndt->ncd", x, x.sin()),
        F.scaled_dot_product_attention(*[x.transpose(1, 2)] * 3, is_causal=True),
    )


def moves(x):
    n, _, t = x.shape
    places = x.argmax(2)
    return (
        *(x.view(n, 2, 4, t), x.flatten(1), x.unflatten(1, (4, 2)).permute(0, 2, 3, 1), x[:, 3], x[..., -1], x[None]),
        *(x[:, ::3, 1:-1], *x.chunk(2, 1), *x.split([3, 5], 1), x.unbind(1)[2], x.narrow(2, 1, t - 2), x.roll(2, 1)),
        *(torch.cat([x, x[:, :2].cos()], 1), torch.stack([x, -x], -1), x[:, :1].expand(-1, 5, -1), x.repeat(2, 1, 3)),
        *(
            x.repeat_interleave(2, 2),
            x[:, [4, 0, 7]],
            x.gather(2, places[..., None]),
            x[torch.arange(n), :, places[:, 0]],
        ),
        *(F.pad(x, (2, -1, 1, 0), value=3.0), F.pad(x, (0, math.ceil(t / 4)), "reflect"), F.pad(x, (1, 2), "circular")),
        *(x.unfold(2, 4, 3), x.tril(1), F.pixel_shuffle(x[..., None], 2), x.new_ones(n, t), torch.full_like(x, t)),
        overwritten(x),
    )


def resizing(x):
    image = x.unflatten(1, (2, 4))
    return (
        *(F.max_pool1d(x, 3, 2, 1, ceil_mode=True), F.avg_pool1d(x, 4, 3, 1, count_include_pad=False)),
        *(F.max_pool2d(image, (2, 3), dilation=(1, 2)), F.avg_pool2d(image, 2), F.adaptive_avg_pool1d(x, 1)),
        *(F.adaptive_avg_pool2d(image, (2, None)), F.adaptive_max_pool1d(x, 3), F.adaptive_avg_pool2d(image, (3, 5))),
        *(
            F.interpolate(x, scale_factor=2),
            F.interpolate(x, scale_factor=1 / 3),
            F.interpolate(x, scale_factor=1.5, mode="linear"),
        ),
        F.interpolate(image, (7, x.shape[2] + 3), mode="bilinear", align_corners=True),
        F.interpolate(image, scale_factor=(2, 0.5), mode="bicubic"),
        *(F.max_pool2d(image, 2, 2, 1, ceil_mode=True), x.new_ones(F.max_pool1d(x, 1, 2, ceil_mode=True).shape)),
        *(F.max_pool1d(x, x.size(2)), F.avg_pool2d(image, image.shape[2:])),
    )


@pytest.mark.parametrize("function", [pointwise, reductions, moves, resizing])
def test_functions(function, device):
    model, module = of_function(function, device)
    for batch, length in ((3, 13), (1, 30)):
        assert_agrees(model, module, randn(batch, 8, length))


def test_layers_keep_their_names(device):
    with warnings.catch_warnings(action="ignore"):
        old_weight_norm = nn.utils.weight_norm(nn.ConvTranspose1d(8, 4, 4, 2, 1), dim=1)
    layers = {
        "conv": nn.Conv1d(8, 6, 3, padding="same", groups=2, bias=False),
        "reflecting": nn.Conv1d(8, 4, 3, 2, 2, 2, padding_mode="reflect"),
        "normed": nn.utils.parametrizations.weight_norm(nn.Conv1d(8, 4, 3)),
        "old": old_weight_norm,
        "batch": nn.BatchNorm1d(8, affine=False),
        "unbatched": nn.BatchNorm1d(8, track_running_stats=False),
        "instance": nn.InstanceNorm1d(8, affine=True),
        "group": nn.GroupNorm(2, 8),
        "prelu": nn.PReLU(8),
        "dropout": nn.Dropout(),
    }
    last = {"layer": nn.LayerNorm(8, bias=False), "rms": nn.RMSNorm(8), "linear": nn.Linear(8, 3)}

    def function(x, *all):
        *first, layer, rms, linear, table, cell = all
        y = x.transpose(1, 2)
        return *(each(x) for each in first), layer(y), rms(y), linear(y), table(x.argmax(1)), *cell(x[..., 0])

    model, module = of_function(function, device, **layers, **last, table=nn.Embedding(8, 5), cell=nn.LSTMCell(8, 4))
    assert_agrees(model, module, randn(3, 8, 13))
    assert set(model.weights) - set(module.state_dict()) == {"normed.weight", "old.weight"}
    assert_agrees(
        cgraph.compile_source(model.source, weights=module.state_dict(), device="cpu"), module, randn(1, 8, 9)
    )


@pytest.mark.parametrize(
    "layer",
    [
        nn.LSTM(8, 6, 2, batch_first=True, bidirectional=True, proj_size=3, dropout=0.5),
        nn.GRU(8, 5, bias=False),
        nn.RNN(8, 5, 2, nonlinearity="relu"),
    ],
    ids=lambda layer: layer.mode,
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_a_recurrent_layer_stays_whole_and_takes_its_states(layer, device):
    def inputs(batch, length):
        passes = layer.num_layers * (2 if layer.bidirectional else 1)
        h, c = (randn(passes, batch, width, seed=width) for width in (layer.proj_size or layer.hidden_size, 6))
        x = randn(batch, length, 8) if layer.batch_first else randn(length, batch, 8)
        return (x, (h, c)) if layer.mode == "LSTM" else (x, h)

    shapes = ({0: N, 1: T}, ({1: N}, {1: N})) if layer.mode == "LSTM" else ({0: T, 1: N}, {1: N})
    model = cgraph.from_torch(lively(layer), inputs(2, 4), shapes, device=device, precision="f32")
    assert operations(model) == [layer.mode.partition("_")[0].lower()]
    assert set(model.weights) == set(layer.state_dict())
    assert_agrees(model, layer, *inputs(3, 11))
    assert_agrees(model, layer, *inputs(1, 1))


@pytest.mark.gpu
def test_a_module_on_the_gpu_in_half_precision():
    module, x = lively(SUITE["keyword"][0]()).cuda().half(), randn(3, 80, 50).cuda().half()
    model = cgraph.from_torch(module, x[:2, :, :20], [{0: N, 2: T}])
    assert model(x).is_cuda and model(x).dtype == torch.half
    assert_close(model(x).cpu(), module(x).detach().cpu(), 1e-2)


class Result(NamedTuple):
    """A result whose fields name the outputs."""

    mean: torch.Tensor
    peaks: dict


class Named(nn.Module):
    """A module with keyword and nested arguments, and a nested result."""

    def __init__(self):
        super().__init__()
        self.norm, self.dropout = nn.BatchNorm1d(3), nn.Dropout()

    def forward(self, signal, scale=2, *, extra):
        y = self.dropout(self.norm(signal)) * scale + extra["bias"]
        return Result(y.mean(2), {"high": y.amax(2), "none": None})


def test_arguments_and_results_are_named_and_the_module_is_left_as_it_was():
    module, x = Named(), randn(2, 3, 5)
    module.dropout.eval()
    examples = {"extra": {"bias": x}, "signal": x, "scale": 3}
    shapes = {"signal": {2: T}, "scale": None, "extra": {"bias": {2: T}}}
    model = cgraph.from_torch(nn.DataParallel(module), examples, shapes, device="cpu")
    assert {name: str(type) for name, type in model.inputs.items()} == dict.fromkeys(
        ["signal", "extra_bias"], "f32[2, 3, T]"
    )
    assert list(model.outputs) == ["mean", "peaks_high"]
    assert (module.training, module.norm.training, module.dropout.training) == (True, True, False)
    assert not module.norm.running_mean.any()
    signal, bias = randn(2, 3, 9), randn(2, 3, 9, seed=1)
    assert_close(model(signal, bias).mean, module.cpu().eval()(signal, 3, extra={"bias": bias}).mean.detach(), 1e-5)


def test_an_axis_that_is_not_dynamic_keeps_its_size():
    model = cgraph.from_torch(nn.Linear(4, 2), np.ones((3, 4), np.float32), device="cpu")
    with pytest.raises(cgraph.InputError, match=r"must be f32\[3, 4\]"):
        model(np.ones((5, 4)))


@pytest.mark.parametrize(
    ("function", "same", "different"),
    [
        (lambda x: x * 2 if x.shape[2] > 20 else x, (2, 8, 21), (2, 8, 20)),
        (lambda x: x * 2 if x.shape[2] % 4 == 0 else x, (2, 8, 8), (2, 8, 9)),
        (lambda x: x * 2 if x.shape[0] != 3 else x, (4, 8, 5), (3, 8, 5)),
        (lambda x: x[..., :16].sum(2) / x[..., :16].shape[2], (2, 8, 16), (2, 8, 5)),
        (lambda x: x.squeeze().mean(0), (3, 8, 5), (1, 8, 5)),
        (lambda x: (y := x.squeeze().relu()).view(y.size(0), -1), (3, 8, 5), (1, 8, 5)),
        (lambda x: x * x.squeeze(0).dim(), (3, 8, 5), (1, 8, 5)),
        (lambda x: x.tensor_split(2, 2)[1].sum(2), (3, 8, 6), (3, 8, 7)),
    ],
)
def test_a_size_at_which_the_module_would_go_another_way_is_never_run_wrongly(function, same, different):
    model, module = of_function(function)
    assert_agrees(model, module, randn(*same))
    try:
        assert_agrees(model, module, randn(*different))
    except cgraph.InputError as refused:
        assert "traced on this assumption" in str(refused) or "squeezes this axis" in str(refused)


def test_a_squeezed_batch_may_be_one_where_no_rank_matters():
    model, module = of_function(lambda x, head: head(x.mean(2, True).squeeze()).sigmoid(), head=nn.Linear(8, 3))
    assert_close(model(randn(1, 8, 5))[0], module(randn(1, 8, 5)).detach(), 1e-6)


@pytest.mark.parametrize(("precision", "tolerance"), [("f16", 4e-3), ("f64", 1e-6)])
def test_precision_reaches_past_casts_and_a_size_does_not_overflow(precision, tolerance, device):
    def function(x, conv):
        waves = torch.arange(x.shape[2]).float().sin()
        return conv(x * (x > 0).to(x.dtype)) + conv(x.sign()), conv(x + waves.to(x.dtype)), x.sum(2) / x.shape[2], waves

    module, x = lively(Function(function, conv=nn.Conv1d(2, 2, 3))), randn(1, 2, 70_000).half().float() + 0.25
    model = cgraph.from_torch(module, randn(1, 2, 9), [{2: T}], precision=precision, device=device)
    assert {type.dtype for type in model.outputs.values()} == {precision}
    assert {weight.itemsize for weight in model.weights.values()} == {int(precision[1:]) // 8}
    for result, expected in zip(model(x), module(x), strict=True):
        assert_close(result, expected.detach(), tolerance)


class Colliding(nn.Module):
    """A module whose inputs, and whose outputs, get the same name when they are flattened."""

    def forward(self, x, x_0):
        y = x[0] - x_0
        return {"y_0": y, "y": (-y,)}


def test_names_that_collide_stay_apart():
    module, inputs = Colliding(), ((randn(4, 2, 5),), randn(4, 2, 5, seed=1))
    model = cgraph.from_torch(module, inputs, device="cpu")
    assert (list(model.inputs), list(model.outputs)) == (["x_0", "x_0_2"], ["y_0", "y_0_2"])
    assert_agrees(model, module, *inputs)


def into_a_view(x):
    y = torch.zeros(2, 10)
    torch.tanh(x, out=y[:, :5])
    return y


def under_a_view(x):
    row = (y := x + 1)[0]
    torch.mul(y, 2, out=y)
    return row


class TwoMagnitudes(nn.Module):
    """A module that applies weight norm by hand: to one direction with two magnitudes, and to its input."""

    def __init__(self):
        super().__init__()
        self.w_v, self.w_g, self.other = (nn.Parameter(randn(3, width, seed=k)) for k, width in enumerate((5, 1, 1)))

    def forward(self, x):
        first, second = (F.linear(x, torch._weight_norm(self.w_v, each, 0)) for each in (self.w_g, self.other))
        return first - second, torch._weight_norm(x[0], x[1], 0)


@pytest.mark.parametrize("module", [Function(into_a_view), Function(under_a_view), TwoMagnitudes()])
def test_writes_through_out_and_weight_norm_by_hand(module):
    assert_agrees(cgraph.from_torch(module, randn(2, 5), device="cpu"), module, randn(2, 5, seed=1))


def test_large_integers_do_not_pass_through_a_narrower_type():
    def function(x):
        filled, lifted = x.masked_fill(x < 0, -1e4), F.threshold(x, 2, 0.5)
        return filled, lifted, torch.add(x, x.int(), alpha=1 << 20)

    x = torch.tensor([123456789, -5, 2])
    assert np.array_equal(cgraph.from_torch(Function(function), x, device="cpu")(x.numpy()), np.stack(function(x)))


def dropping_between_layers(x, rnn):
    return torch.gru(x[None], torch.zeros(2, 2, 3), rnn._flat_weights, True, 2, 0.5, True, False, False)[0]


class Counting(nn.Module):
    """A module whose result depends on a buffer that counts its calls."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return x * self.calls


@pytest.mark.parametrize(
    ("module", "expected"),
    [
        (Function(lambda x: x.lgamma().erfinv() + torch.i0(x)), ["`Tensor.lgamma`", "`Tensor.erfinv`", "`torch.i0`"]),
        (Function(lambda x: x if x.sum() > 0 else -x), ["cannot trace `Function`"]),
        (Function(lambda x: F.dropout(x, training=True)), ["drops elements"]),
        (Function(lambda x: x.view(torch.int32)), ["reads the bits"]),
        (Function(lambda x: setattr(x, "data", x * 2) or x + 1), ["assignment to `.data`"]),
        (Function(dropping_between_layers, rnn=nn.GRU(5, 3, 2)), ["drops elements"]),
        (Counting(), ["changes `calls`"]),
        (torch.relu, ["takes an `nn.Module`"]),
    ],
)
def test_what_cannot_be_imported_is_named(module, expected):
    with pytest.raises(cgraph.CompileError) as caught:
        cgraph.from_torch(module, randn(2, 5), device="cpu")
    assert all(text in str(caught.value) for text in expected), caught.value
