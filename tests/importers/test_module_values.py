"""Tests `from_torch` on modules that read tensors' values or work in narrow integers, and what its refusals say."""

import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from test_from_torch import Function, N, assert_agrees, randn
from torch import nn

import cgraph


def line_of(function, offset):
    return f"{__file__}:{function.__code__.co_firstlineno + offset}"


class Configured(nn.Module):
    """A module that takes its settings from tensors."""

    def __init__(self):
        super().__init__()
        self.register_buffer("on", torch.tensor(True))
        self.register_buffer("parts", torch.tensor([2, 3]))
        self.scale, self.plain = nn.Parameter(torch.tensor(1.5)), torch.tensor([0.0, 4.0])

    def forward(self, x):
        first, second = x.split(self.parts.tolist(), 1)
        marks = torch.zeros(3)
        marks[1:].add_(self.plain)
        if self.on and marks.sum() > 3 and not torch.equal(self.plain, marks[:2]):
            first = first * self.scale.item() + float(self.plain.numpy().sum())
        return first, second[:, : self.parts[0]], x.mean(torch.arange(1, x.dim()).tolist()), x / x.abs().max().item()


def test_a_constant_may_be_read():
    module = Configured()
    assert_agrees(cgraph.from_torch(module, randn(2, 5), [{0: N}], device="cpu"), module, randn(3, 5, seed=1))


def asserting(x):
    assert (x.abs() < 99).all(), f"found {x.max():.2f}"
    if torch.isnan(x).any() or x.min().item() < -99:
        raise ValueError(f"found {x.min().item():.2f}")
    for column in x.unbind(1):
        torch._assert(column.sum() < 99, "too large")
    assert not torch.allclose(x, x + 1)
    return x * 2


def test_an_assertion_on_values_passes():
    module = Function(asserting)
    assert_agrees(cgraph.from_torch(module, randn(2, 2), [{0: N}], device="cpu"), module, randn(3, 2, seed=1))


def test_a_test_that_only_leads_to_a_message_passes(capfd):
    def function(x):
        if torch.min(x) < -99 or x.max() > 99:
            print(f"found {x.min():.2f}")
        if not x.isfinite().all():
            warnings.warn("not finite", stacklevel=1)
        return x / max(x.abs().max(), 1e-3), x * min(x.sum(), 0.5)

    model = cgraph.from_torch(Function(function), randn(2, 2), [{0: N}], device="cpu")
    for scale in (1, -1, 1e-5):
        assert_agrees(model, Function(function), randn(3, 2) * scale)
    assert not capfd.readouterr().out


def asserting_a_size(x):
    y = x * 2
    if y.max() > 99:
        assert len(x) == 1
        return x
    return y


def branching(x):
    assert x.sum() < 99
    return x if x.sum() > 0 else -x


def branching_on_a_write(x):
    (marks := torch.zeros(2))[:1].add_(x[0, 0])
    return x if marks.sum() > 0 else -x


def branching_by_chance(x):
    y = x * 2
    return y if torch.rand(()) < 2 else x


def catching(x):
    try:
        assert x.max().item() < 99
    except AssertionError:
        return -x
    return x


def counting(x):
    y = x * 2
    return [y + k for k in range((x > 0).sum())]


def in_numpy(x):
    y = x * 2
    return torch.from_numpy(np.tanh(y.numpy()))


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        *((each, "branches on a tensor's values") for each in (branching, branching_on_a_write, branching_by_chance)),
        *((each, "branches on a tensor's values") for each in (catching, asserting_a_size)),
        (counting, "depends on a tensor's values"),
        (in_numpy, "numpy"),
    ],
)
def test_a_failed_trace_gives_its_line_and_a_way_out_and_no_more(function, cause, capfd):
    with pytest.raises(cgraph.CompileError, match=cause) as caught:
        cgraph.from_torch(Function(function), randn(2, 5), [{0: N}], device="cpu")
    assert line_of(function, 2) in str(caught.value) and "help" in str(caught.value)
    assert len(str(caught.value).splitlines()) == 3 and not capfd.readouterr().err


def unsupported(x, pool):
    y = torch.special.multigammaln(x.abs() + 2, 2)
    return pool(y[None, None]), y.digamma(), y[y > 0]


def test_a_refusal_names_the_call_that_the_user_wrote():
    with pytest.raises(cgraph.CompileError) as caught:
        cgraph.from_torch(Function(unsupported, pool=nn.FractionalMaxPool2d(2, 3)), randn(6, 6), device="cpu")
    message = str(caught.value)
    assert f"`torch.special.multigammaln` is not supported; at `{line_of(unsupported, 1)}`" in message
    assert f"`nn.FractionalMaxPool2d` is not supported; at `{line_of(unsupported, 2)} in pool`" in message
    assert "`Tensor.digamma`" in message and "lgamma" not in message and "help" in message


def integers(x):
    y = x.flip(0)
    arithmetic = x + y, x - y, x * y, -x, x.abs(), x * 3 + 100, x // 7, x % 5, x**2, x + torch.tensor(300), x + len(x)
    comparisons = x > 100, x == -1, x < 300, x + y < x, torch.maximum(x, y), x.clamp(3, 90), x.argmax()
    casts = x / 255, x.float() - 128, x.sum(), x.to(torch.int8), (x.int() * 300).short(), (x.abs() % 50 * 1.5).byte()
    return *arithmetic, *comparisons, *casts, F.pad(x, (1, 1), value=7), x.sum(dtype=x.dtype), x[::2]


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16])
def test_narrow_integers_wrap_around_as_in_pytorch(dtype, device):
    limits = torch.iinfo(dtype)
    model = cgraph.from_torch(
        Function(integers), torch.arange(5, dtype=dtype), [{0: N}], device=device, precision="f32"
    )
    x = torch.tensor([limits.min, limits.max, 0, 1, 44, 100, 101, limits.max - 20, limits.min + 3], dtype=dtype)
    for number, (result, expected) in enumerate(zip(model(x.numpy()), integers(x), strict=True)):
        np.testing.assert_allclose(result, expected, rtol=1e-6, err_msg=str(number))


def test_pixels_are_only_converted():
    module = Function(lambda x, conv: conv(x.permute(0, 3, 1, 2).contiguous().float() / 255), conv=nn.Conv2d(3, 2, 1))
    x = torch.arange(48, dtype=torch.uint8).view(1, 4, 4, 3) * 5
    model = cgraph.from_torch(module, x, device="cpu")
    assert_agrees(model, module, 255 - x)
    assert "%" not in model.source


@pytest.mark.filterwarnings("ignore:indexing with dtype torch.uint8")
@pytest.mark.parametrize(
    "function", [lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"), lambda x: x.index_put((x % 2,), x.max())]
)
def test_what_pytorch_does_otherwise_for_bytes_is_refused(function):
    with pytest.raises(cgraph.CompileError):
        cgraph.from_torch(Function(function), torch.arange(4, dtype=torch.uint8).view(1, 1, 2, 2), device="cpu")


@pytest.mark.gpu
def test_bytes_on_the_gpu():
    x = torch.arange(250, 256, dtype=torch.uint8).cuda()
    assert cgraph.from_torch(Function(lambda x: x + 3), x)(x).tolist() == [253, 254, 255, 0, 1, 2]
