"""No converter loses range or precision on the way to its result, or ignores what an attribute means."""

import contextlib
import itertools

import numpy as np
import pytest
import torch
from support import assert_close, several
from support.onnx_models import OneNode, assert_same, imported, parsed
from test_from_torch import Function
from torch import nn

import cgraph

f16, f32 = np.float16, np.float32
STATISTICS = [f32([1, 1]), f32([0, 0]), f32([0, 0]), f32([9e4, 9e4])]


def result_of(node, folder, device="cpu"):
    return imported(node.model, folder, precision=None, device=device)(*node.arrays)


@pytest.mark.parametrize(
    ("node", "expected"),
    [
        (OneNode("BatchNormalization", [f16([[300, -600]]), *STATISTICS], {}), f16([[1, -2]])),
        (OneNode("BatchNormalization", [f16([300, -600]), *STATISTICS], {}), f16([1, -2])),
        (
            OneNode("BatchNormalization", [f32([[300, -600]]), *map(f16, STATISTICS[:3]), f16([1, 4])], {}),
            f32([[300, -300]]),
        ),
        (OneNode("Gemm", [f16([[1e-3]]), f16([[100]])], {"alpha": 1000.0}), f16([[100]])),
        (OneNode("Gemm", [f16([[6e4]]), f16([[1e-4]])], {"alpha": 1e-4}), f16([[6e-4]])),
        (OneNode("Gemm", [f16([[-300]]), f16([[200]]), f16([100])], {"beta": 1000.0}), f16([[4e4]])),
        (OneNode("RMSNormalization", [f32([1e6, -1e6]), f16([2, 3])], {}, 23), f16([2, -3])),
        (OneNode("RMSNormalization", [f32([1e6, -1e6]), f16([2])], {}, 23), f16([2, -2])),
        (OneNode("RMSNormalization", [f32([1e30, -1e30]), f32([2, 3])], {"stash_type": 11}, 23), f32([2, -3])),
        (OneNode("LayerNormalization", [f32([1e30, -1e30]), f32([2, 3])], {"stash_type": 11}), f32([2, -3])),
        (OneNode("LpNormalization", [f16([6e4] * 4)], {}), f16([0.5] * 4)),
        (OneNode("Mean", [f16([6e4]), f16([6e4])], {}), f16([6e4])),
        (OneNode("Sum", [f16([6e4]), f16([6e4]), f16([-6e4])], {}), f16([6e4])),
        (OneNode("ReduceProd", [f16([1e3, 1e3, 1e-3])], {}), f16([1e3])),
        (OneNode("ReduceSumSquare", [f16([1e-4] * 10_000)], {}), f16([1e-4])),
        (OneNode("Celu", [f16([-1e-3])], {"alpha": 1e5}, 28), f16([-1e-3])),
        (OneNode("Resize", [f16([-6e4, 6e4]), f32([2])], {"mode": "linear"}, 10), f16([-6e4, 0, 6e4, 6e4])),
        (OneNode("Clip", [f32([np.inf, -1])], {"min": 0.0}, 6), f32([np.finfo(f32).max, 0])),
        (OneNode("Dropout", [f32([2])], {"is_test": 1}, 6), f32([2])),
        (OneNode("BatchNormalization", [f32([[300, -600]]), *STATISTICS], {"is_test": 1}, 6), f32([[1, -2]])),
        (OneNode("BatchNormalization", [f32([[[300, -600]]]), *STATISTICS], {"spatial": 0}, 7), f32([[[1, -2]]])),
    ],
    ids=lambda each: getattr(each, "kind", ""),
)
def test_an_onnx_node_keeps_its_range(node, expected, device, tmp_path):
    np.testing.assert_allclose(result_of(node, tmp_path, device), expected, rtol=2e-3, strict=True)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_integers_divide_exactly_to_the_ends_of_their_range(dtype, device, tmp_path):
    least, most = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    tops, bottoms = [least, least + 1, -7, -6, 0, 7, most], [3, -3, least, most]
    for divisors, fed in ((bottoms, (0, 1)), ([3, most], (0,)), ([-3], (0,)), ([least], (0,))):
        inputs = [dtype(tops)[:, None], dtype(divisors)]
        quotients = [[abs(a) // abs(b) * (-1 if a * b < 0 else 1) for b in divisors] for a in tops]
        remainders = [[a - q * b for q, b in zip(row, divisors)] for a, row in zip(tops, quotients)]
        assert result_of(OneNode("Div", inputs, {}, fed=fed), tmp_path, device).tolist() == quotients
        assert result_of(OneNode("Mod", inputs, {"fmod": 1}, fed=fed), tmp_path, device).tolist() == remainders
    bounds = least + 1, most, most // 2
    assert result_of(OneNode("Range", [*map(dtype, bounds)], {}, fed=()), tmp_path).tolist() == [*range(*bounds)]


def test_integer_powers_are_exact(tmp_path):
    assert result_of(OneNode("Pow", [np.int64([2**31 + 1]), f32(2)], {}), tmp_path).item() == (2**31 + 1) ** 2
    assert result_of(OneNode("Pow", [np.int32([0, 1]), np.int64(2**32)], {}), tmp_path).tolist() == [0, 1]


def test_a_factor_of_a_product_survives_the_option_precision(tmp_path):
    node = OneNode("Gemm", [f32([[1e-3]]), f32([[100]])], {"alpha": 1000.0})
    assert_close(imported(node.model, tmp_path, precision="f16")(*node.arrays), [[100]], 2e-3)


@pytest.mark.parametrize(
    ("node", "reason"),
    [
        (OneNode("BatchNormalization", [f32([[1, 2]]), *STATISTICS], {"is_test": 0}, 6), "training mode"),
        (OneNode("BatchNormalization", [f32([[1, 2]]), *STATISTICS], {}, 6), "training mode"),
        (OneNode("Dropout", [f32([1])], {}, 6), "training mode"),
        (
            OneNode("MaxPool", [f32([[range(8)]])], {"kernel_shape": [1], "strides": [4], "auto_pad": "SAME_UPPER"}),
            "runtimes disagree",
        ),
        (
            OneNode(
                "MaxPool",
                [f32([[range(7)]])],
                {"kernel_shape": [2], "strides": [2], "auto_pad": "VALID", "ceil_mode": 1},
            ),
            "runtimes disagree",
        ),
    ],
)
def test_attributes_that_ask_for_something_else_are_refused(node, reason, tmp_path):
    with pytest.raises(cgraph.CompileError, match=reason):
        result_of(node, tmp_path)


@pytest.mark.parametrize(
    ("kind", "auto_pad"), [*itertools.product(["AveragePool", "Conv"], ["SAME_UPPER", "SAME_LOWER"])]
)
def test_same_windows_with_gaps_agree_with_onnx_runtime_or_are_refused(kind, auto_pad, tmp_path):
    attributes = {"kernel_shape": [2], "strides": [7], "auto_pad": auto_pad}
    filters = [f32([[[1, 2]]])] if kind == "Conv" else []
    nodes = [OneNode(kind, [f32([[range(n)]]), *filters], attributes, dynamic={(0, 2): "T"}) for n in range(8, 15)]
    model, agreed = imported(nodes[0].model, tmp_path), 0
    for node in nodes:
        with contextlib.suppress(cgraph.InputError):
            assert_same(model(*node.arrays), node.expected())
            agreed += 1
    assert agreed >= 3


def test_halves_from_pytorch_keep_their_range(device):
    def function(x, norm):
        ones = torch.ones_like(x)
        return (
            norm(x),
            (x * 100).repeat(1, 64).std(1),
            torch.add(ones * -6e4, ones * 100, alpha=1000),
            torch.addmm(x[:, :1], x * 100, x.T * 1e-2, alpha=1e-3),
            torch.addmm(x[:, :1], x * 1e-4, x.T * 10, alpha=100),
        )

    module, x = Function(function, norm=nn.BatchNorm1d(2)).eval(), torch.tensor([[300, -600]]).half()
    module.norm.running_var.fill_(9e4)
    results = cgraph.from_torch(module, x, device=device)(x)
    for result, expected in zip(results, module(x.float()), strict=True):
        assert result.dtype == torch.half
        assert_close(result, expected.detach(), 2e-3)


def test_integers_from_pytorch_are_exact(device):
    module = Function(lambda x: (x.div(3, rounding_mode="trunc"), x.fmod(3), (x[1:] + 0.0).log2().floor().int()))
    x = torch.tensor([-(2**31), 2**13, 2**15, 2**26], dtype=torch.int32)
    for result, expected in zip(several(cgraph.from_torch(module, x, device=device)(x)), module(x), strict=True):
        assert result.tolist() == expected.tolist()


def test_a_variance_survives_the_option_precision(device):
    norm, x = nn.BatchNorm1d(1), torch.tensor([[300.0], [-600.0]])
    norm.running_var.fill_(9e4)
    for module in (norm, nn.Sequential(norm)):  # the first declares its weights, and the second has a named layer
        assert_close(cgraph.from_torch(module, x, precision="f16", device=device)(x), [[1], [-2]], 2e-3)


@pytest.mark.parametrize(
    "function",
    [
        lambda i: nn.functional.one_hot(i, 3),
        lambda i: torch.arange(3).gather(0, i),
        lambda i: torch.arange(3).index_select(0, i),
    ],
)
def test_an_index_that_pytorch_refuses_is_refused(function, device):
    model = cgraph.from_torch(Function(function), torch.tensor([0, 1]), device=device)
    assert torch.equal(model(torch.tensor([2, 0])), function(torch.tensor([2, 0])))
    for index in (3, -1):
        with pytest.raises(cgraph.InputError, match=f"from 0 to 2, found {index}"):
            model([0, index])


def test_a_bad_index_in_the_branch_not_taken_is_no_error(device, tmp_path):
    text = """g (float[2] x, int64[2] i, bool c) => (float[2] y) {
        y = If(c) <then_branch = a () => (float[2] p) { p = Gather(x, i) },
                   else_branch = b () => (float[2] q) { q = Neg(x) }>
    }"""
    model = imported(parsed(text), tmp_path, device=device)
    assert model([3, 4], [0, 9], False).tolist() == [-3, -4] and model([3, 4], [1, 0], True).tolist() == [4, 3]
    with pytest.raises(cgraph.InputError, match="found 9"):
        model([3, 4], [0, 9], True)


def test_what_is_imported_as_a_convolution_but_is_none_keeps_the_digits_of_f32(device, tmp_path):
    sine, window = f32(np.sin(np.arange(2048) / 3))[None, :, None], f32(np.hanning(256))
    text = "g (float[1, 2048, 1] x) => (float[1, 15, 129, 2] y) { y = STFT(x, hop, window) }"
    stft = parsed(text, hop=np.int64(128), window=window)
    pool = OneNode("AveragePool", [f32(100 + sine[None, :, :, 0])], {"kernel_shape": [3], "dilations": [2]}, 19)
    for onnx_model, x in [(stft, sine), (pool.model, pool.arrays[0])]:
        model = imported(onnx_model, tmp_path, precision=None, device=device)
        assert not any(kernel.rounds_factors for kernel in model._program.kernels)
        assert_close(model(x), imported(onnx_model, tmp_path, precision="f64")(x), 1e-6)
