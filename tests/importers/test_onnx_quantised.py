"""Models that ONNX Runtime has quantised, against ONNX Runtime."""

import logging

import numpy as np
import onnx
import pytest
import torch
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType
from support import normal, operations
from support.onnx_models import OneNode, assert_same, by_runtime, exported, imported, parsed
from torch import nn
from twins import lively


class Reader(nn.Module):
    """It has every layer for which the quantiser has an operator."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv1d(4, 8, 3, padding=1), nn.Conv1d(8, 8, 3, padding=1, groups=2)
        self.rnn, self.frames, self.whole = nn.LSTM(16, 6, bidirectional=True), nn.Linear(12, 5), nn.Linear(8, 5)

    def forward(self, x):
        a = nn.functional.max_pool1d(self.first(x).relu(), 2)
        b = nn.functional.leaky_relu(self.second(a)) + a
        c = torch.cat([b * a.sigmoid(), nn.functional.avg_pool1d(b, 3, 1, 1)], 1)
        pooled = nn.functional.adaptive_avg_pool1d(b, 1).flatten(1)
        return self.frames(self.rnn(c.permute(2, 0, 1))[0]), self.whole(pooled).softmax(1)


class Samples(quantization.CalibrationDataReader):
    def __init__(self):
        self._left = iter(range(4))

    def get_next(self):
        return next(({"x0": normal(2, 4, 20, seed=seed)} for seed in self._left), None)


def quantised(form, per_channel, signed, folder):
    original = exported(lively(Reader(), 0), [torch.ones(2, 4, 20)], [{0: "N", 2: "T"}])
    kind, path = QuantType.QInt8 if signed else QuantType.QUInt8, folder / "quantised.onnx"
    # With all 8 bits in the weights, ONNX Runtime's own sums saturate on a processor that lacks VNNI.
    options = {"per_channel": per_channel, "weight_type": kind, "reduce_range": True}
    logging.disable(logging.WARNING)
    try:
        if form == "dynamic":
            quantization.quantize_dynamic(original, path, **options)
        else:
            quantization.quantize_static(original, path, Samples(), QuantFormat[form], activation_type=kind, **options)
    finally:
        logging.disable(logging.NOTSET)
    return onnx.load(path)


@pytest.mark.parametrize(("per_channel", "signed"), [(False, False), (True, True)])
@pytest.mark.parametrize("form", ["dynamic", "QDQ", "QOperator"])
def test_a_quantised_model_is_within_a_step(form, per_channel, signed, device, tmp_path):
    original = quantised(form, per_channel, signed, tmp_path)
    # In f16, and after an LSTM whose state ONNX Runtime rounds, some roundings on the way go the other way.
    for precision, most in (("f32", 3 if form == "dynamic" else 1), ("f16", 10)):
        model = imported(original, device=device, precision=precision)
        layers = [name for name in operations(model) if name in ("conv1d", "lstm", "linear", "matmul")]
        assert sorted(layers) == ["conv1d", "conv1d", "linear", "linear", "lstm"]
        assert all(each.dtype == precision for each in model.outputs.values())
        for x in (normal(3, 4, 31, seed=7), normal(1, 4, 8, seed=8)):
            for result, expected in zip(model(x), by_runtime(original, x), strict=True):
                steps = abs(result - expected) / (abs(expected).max() / 120)  # 255 steps span both signs
                assert steps.max() <= most and steps.mean() < most / 4


def integers(dtype, *shape, seed=0):
    return np.random.default_rng(seed).integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def test_a_long_sum_of_integers_is_exact_in_f32_and_does_not_overflow_f16(device):
    a, b = np.full((2, 256), 255, np.uint8), np.abs(integers(np.uint8, 256, 3))
    node = OneNode("MatMulInteger", [a, b, np.uint8(3), np.uint8([0, 7, 200])], {})
    assert_same(imported(node.model, device=device)(a), node.expected(), 0)
    assert_same(imported(node.model, device=device, precision="f16")(a), node.expected(), 2e-3)


@pytest.mark.parametrize("size", [1e-4, 1, 3e3])
@pytest.mark.parametrize("kind", ["DynamicQuantizeMatMul", "MatMulIntegerToFloat"])
def test_the_products_that_onnx_runtime_fuses(kind, size, device):
    b, scales, zeros = integers(np.uint8, 16, 3), np.float32([0.01, 0.002, 0.003]), np.uint8([120, 128, 131])
    inputs = [normal(2, 5, 16) * np.float32(size), b, scales, zeros, normal(3) * np.float32(size)]
    if kind == "MatMulIntegerToFloat":
        inputs = [integers(np.uint8, 2, 5, 16), b, np.float32(size / 64), scales, np.uint8(99), *inputs[3:]]
    model = OneNode(kind, inputs, {"domain": "com.microsoft"}).model
    model.opset_import.add(domain="com.microsoft", version=1)
    for precision, tolerance in (("f32", 1e-5), ("f16", 1e-2)):
        result = imported(model, device=device, precision=precision)(inputs[0])
        assert_same(result, by_runtime(model, inputs[0]), tolerance)


@pytest.mark.parametrize("directions", [1, 2])
def test_one_step_of_a_dynamic_lstm_is_exact(directions, device):
    w, r = (integers(np.int8, directions, size, 24, seed=size) // 2 for size in (4, 6))
    h, c = (normal(directions, 3, 6, seed=seed) for seed in (1, 2))
    grids = [np.full(directions, 0.01, np.float32), np.zeros(directions, np.int8)] * 2
    options = {"domain": "com.microsoft", "hidden_size": 6, "direction": ("forward", "bidirectional")[directions - 1]}
    node = OneNode(
        "DynamicQuantizeLSTM", [normal(1, 3, 4), w, r, None, None, h, c, None, *grids], options, 19, 3, (0, 5, 6)
    )
    model = node.model
    model.opset_import.add(domain="com.microsoft", version=1)
    for precision, tolerance in (("f32", 2e-5), ("f16", 2e-2)):
        results = imported(model, device=device, precision=precision)(*node.arrays)
        assert_same(results, by_runtime(model, *node.arrays), tolerance)


def test_a_squeezed_batch_of_one_can_be_quantised():
    text = """g (float[N, 1] x) => (float[A] y) {
        s = Squeeze(x) q = QuantizeLinear(s, scale, zero) y = DequantizeLinear(q, scale, zero)
    }"""
    model = imported(parsed(text, scale=np.float32(0.5), zero=np.uint8(0)))
    assert model([[1.1]]).tolist() == [1.0]


def test_each_row_of_a_derived_model_has_its_own_range(device, tmp_path):
    model = imported(quantised("dynamic", False, False, tmp_path), device=device)
    x, lengths = normal(3, 4, 20) * np.float32([1, 50, np.nan])[:, None, None], [14, 20, 6]
    assert_same(model.batched()(x[:, None])[1][0], [model(x[:1])[1]], 1e-2)
    x[0, :, 14:] = 1e3
    assert_same(model.with_lengths("T", batch="N")(x, lengths)[1][:1], [model(x[:1, :, :14])[1]], 1e-2)
