"""Small inputs on which other runtimes have gone wrong."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import TOLERANCE, assert_close, normal, one_line
from torch import nn
from twins import lively

import cgraph


def tensors(model, *names):
    return [torch.from_numpy(model.weights[f"l.{name}"].astype(np.float64)) for name in names or ("weight", "bias")]


def exact(array):
    return torch.from_numpy(array).double()


def test_padding_at_corners_and_edges(device):
    model = one_line("x: f32[1, 1, 8, 8]", "conv2d(x, 1, 3, padding=1, bias=false, init=ones)", device=device)
    y = model(np.ones((1, 1, 8, 8), np.float32))[0, 0]
    counts = np.array([2, 3, 3, 3, 3, 3, 3, 2])
    assert np.array_equal(y, np.outer(counts, counts))
    assert y.sum() == 484


def test_output_padding_holds_data(device):
    call = "conv_transpose1d(x, 1, 3, stride=2, padding=1, output_padding=1, bias=false, init=ones)"
    assert one_line("x: f32[1, 1, 3]", call, device=device)([[[1, 2, 3]]]).tolist() == [[[1, 3, 2, 5, 3, 3]]]


def test_depthwise_transposed_with_output_padding(device):
    call = 'conv_transpose2d(x, 64, [1, 3], stride=[1, 2], padding=[0, 1], output_padding=[0, 1], groups=64, name="l")'
    model, x = one_line("x: f32[1, 64, T, 4]", call, device=device), normal(1, 64, 5, 4)
    assert str(model.outputs["y"]) == "f32[1, 64, T, 8]"
    expected, stream = F.conv_transpose2d(exact(x), *tensors(model), (1, 2), (0, 1), (0, 1), 64), model.stream("T")
    assert_close(model(x), expected, TOLERANCE[None])
    pieces = [*map(stream.push, np.split(x, 5, 2)), stream.flush()]
    assert [piece.shape for piece in pieces] == [(1, 64, 1, 8)] * 5 + [(1, 64, 0, 8)]
    assert_close(np.concatenate(pieces, 2), expected, TOLERANCE[None])


@pytest.mark.parametrize(("size", "before", "after"), [(224, 2, 3), (225, 3, 3)])
def test_strided_same_puts_odd_padding_after(size, before, after, device):
    model = one_line("x: f32[1, 3, T]", 'conv1d(x, 4, 7, stride=2, padding="same", name="l")', device=device)
    x = normal(1, 3, size)
    assert model(x).shape[2] == -(-size // 2)
    assert_close(model(x), F.conv1d(F.pad(exact(x), (before, after)), *tensors(model), 2), TOLERANCE[None])


def test_padding_before_but_not_after(device):
    call = 'conv2d(x, 64, 3, stride=2, padding=[[1, 0], [1, 0]], name="l")'
    model, x = one_line("x: f32[1, 32, 416, 416]", call, device=device), normal(1, 32, 416, 416)
    assert model.outputs["y"].shape == (1, 64, 208, 208)
    assert_close(model(x), F.conv2d(F.pad(exact(x), (1, 0, 1, 0)), *tensors(model), 2), TOLERANCE[None])


def test_large_odd_batch_in_half(device):
    model, x = one_line("x: f16[N, 8, 8]", 'conv1d(x, 8, 3, name="l")', device=device), normal(1251, 8, 8)
    y = model(x)
    assert_close(y[:1], model(x[:1]), 1e-3)
    assert_close(y, F.conv1d(exact(x), *tensors(model)), TOLERANCE["f16"])


@pytest.mark.gpu
def test_large_row_major_images():
    model = one_line("x: f32[256, 3, 224, 224]", 'x |> conv2d(32, 5, name="l") |> relu', device="cuda")
    x = np.tile(normal(2, 3, 224, 224), (128, 1, 1, 1))
    assert_close(model(x)[[0, -1]], F.conv2d(exact(x[:2]), *tensors(model)).relu(), TOLERANCE[None])


ALONE_AND_FUSED = ["softplus(x)", "x |> conv1d(8, 1, bias=false, init=constant(0.125)) |> softplus"]


@pytest.mark.parametrize("call", ALONE_AND_FUSED)
def test_softplus_of_large_halves(call, device):
    y = one_line("x: f16[1, 8, 6]", call, device=device)(np.tile([5.0, 10, 11, 12, 88, 1000], (1, 8, 1)))
    assert y[0, 0].tolist() == np.float16([5.008, 10, 11, 12, 88, 1000]).tolist()


@pytest.mark.parametrize("precision", [None, "f32"])
@pytest.mark.parametrize("call", ALONE_AND_FUSED)
def test_softplus_in_both_tails(call, precision, device):
    x = np.arange(-80, 100, 0.25)
    y = one_line("x: f32[1, 8, T]", call, device=device, precision=precision)(np.tile(x, (1, 8, 1)))[0, 0]
    assert y[x == -20] == pytest.approx(2.06e-9, rel=1e-3, abs=0)
    np.testing.assert_allclose(y, np.logaddexp(x, 0), rtol=2e-4)


@pytest.mark.parametrize(
    ("shape", "call", "weight"),
    [([2, 64, 8, 8], "conv2d(x, 64, 1,", [64, 64, 1, 1]), ([128, 64], "linear(x, 64,", [64, 64])],
)
def test_strict_f32_keeps_every_bit(shape, call, weight, device):
    weights, x = {"l.weight": np.eye(64).reshape(weight)}, np.full(shape, 1 + 2**-12, np.float32)
    model = one_line(f"x: f32{shape}", f'{call} bias=false, name="l")', weights=weights, precision="f32", device=device)
    assert np.array_equal(model(x), x)


def run_lstm(layer, options, x, **compile_options):
    source = f'graph g(x: f32[T, N, {x.shape[2]}]) -> (y, h, c) {{ y, h, c = lstm(x, {options}, name="l") }}'
    weights = {f"l.{name}": tensor for name, tensor in lively(layer).state_dict().items()}
    results = cgraph.compile_source(source, weights=weights, precision="f32", **compile_options)(x)
    with torch.no_grad():
        y, (h, c) = layer(torch.from_numpy(x))
    for result, expected in zip(results, (y, h, c)):
        assert_close(result, expected, 1e-4)
    return results


@pytest.mark.gpu
def test_more_steps_than_cudnn_takes():
    run_lstm(nn.LSTM(4, 128, 3), "128, num_layers=3", normal(65536, 2, 4), device="cuda")


@pytest.mark.gpu
def test_more_steps_than_cudnn_takes_in_both_directions():
    run_lstm(nn.LSTM(3, 5, bidirectional=True), "5, bidirectional=true", normal(131100, 1, 3), device="cuda")


@pytest.mark.parametrize("directions", [1, 2])
def test_projection_sets_the_width(directions, device):
    layer = nn.LSTM(320, 1024, proj_size=320, bidirectional=directions == 2)
    y, h, c = run_lstm(
        layer, f"1024, proj_size=320, bidirectional={directions} == 2", normal(4, 150, 320), device=device
    )
    assert (y.shape[2], h.shape[2], c.shape[2]) == (320 * directions, 320, 1024)
