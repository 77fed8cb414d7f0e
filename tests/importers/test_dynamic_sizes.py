"""Tests that a dimension which `from_torch` is asked to keep dynamic is so, or else that the import names the cause."""

import contextlib
import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import assert_close
from test_from_torch import Function, N, T, assert_agrees, randn
from torch import nn
from torch.export import Dim

import cgraph
from cgraph.compiler.importers.from_torch.regions import Region
from cgraph.compiler.importers.from_torch.samples import Points
from cgraph.compiler.ir.sizes import maximum, minimum, symbol


def imported(function, length, dim=T, **layers):
    """The model and the module for a function of an input [N, 4, T]."""
    module = Function(function, **layers).eval()
    return cgraph.from_torch(module, randn(2, 4, length), [{0: N, 2: dim}], device="cpu"), module


def line_of(function, offset):
    return f"{__file__}:{function.__code__.co_firstlineno + offset}"


def plain_numbers(x):
    t = x.shape[2]
    amounts = [int(math.ceil(t / 16)) * 16 - t, int(np.ceil(t / 4)), round(t / 3), int(float(t) / 2), len(x)]  # noqa: RUF046
    amounts += [max(t, 30, 2) - t, int(min(t / 2, 9)), np.ceil(t / 5).astype(int), divmod(t, 7)[1], math.floor(t / 6)]
    amounts += [math.ceil(100 / t)]
    chunks = [x[..., start : start + t] for start in range(0, t, t)]
    return *(F.pad(x, (0, amount)) for amount in amounts), x / math.sqrt(t), x / np.sqrt(t), *chunks


def test_arithmetic_in_plain_numbers_stays_symbolic():
    model, module = imported(plain_numbers, 40)
    for length in (70, 16, 1):
        assert_agrees(model, module, randn(3, 4, length))
    assert math.sqrt.__module__ == "math" and "int" not in globals()


def test_the_shadow_of_a_class_passes_for_it():
    def function(x):
        ramp = torch.from_numpy(np.arange(4, dtype=float).astype(int))[:, None]
        return F.pad(x * ramp, (0, int(x.shape[2] / 2))) * {int: 2, float: 3}[type(x.shape[2])]

    for each in (function, lambda x: x.to(float) * isinstance(x.shape[2], int)):
        assert_agrees(*imported(each, 10), randn(3, 4, 7))


def padded_if_needed(x, conv):
    t = x.shape[2]
    if t % 8:
        x = F.pad(x, (0, 8 - t % 8))
    y = conv(x).unflatten(2, (-1, 8)).softmax(3).flatten(2)
    return y[..., :t] if t % 8 else y


def cropped_from_the_end(x, conv):
    extra = 0 if x.shape[2] % 8 == 0 else 8 - x.shape[2] % 8
    y = conv(F.pad(x, (0, extra), "replicate")).flip(2)
    return y[..., :-extra] if extra else y


def u_net(x, conv):
    skips = []
    for _ in range(2):
        skips.append(x)
        x = F.avg_pool1d(conv(x), 2)
    for skip in reversed(skips):
        x = F.interpolate(x, scale_factor=2)
        if x.shape != skip.shape:
            x = F.interpolate(x, skip.shape[2:], mode="linear")
        x = conv(x + skip)
    return x


def at_least_30(x, conv):
    return conv(F.pad(x, (30 - x.shape[2], 0)) if x.shape[2] < 30 else x)


def joined_to_zeros(x, conv):
    if rest := x.shape[2] % 8:
        x = torch.cat([x, x.new_zeros(len(x), 4, 8 - rest)], 2)
    return conv(x).flip(2)


def halved_if_long(x, conv):
    return conv(F.max_pool1d(x, 40, 2) if x.shape[2] > 50 else x).flip(2)


def special_at_32(x, conv):
    return conv(x).tanh() if x.shape[2] == 32 else conv(x) * 2


@pytest.mark.parametrize(
    ("function", "length"),
    [
        *((padded_if_needed, length) for length in (21, 24)),
        *((function, 21) for function in (cropped_from_the_end, u_net, at_least_30, joined_to_zeros)),
        *((function, 21) for function in (halved_if_long, special_at_32)),
    ],
)
def test_one_program_serves_both_sides_of_a_branch(function, length):
    model, module = imported(function, length, conv=nn.Conv1d(4, 4, 3, padding=1))
    for other in (32, 21, 9, 70, 71):
        assert_agrees(model, module, randn(3, 4, other))
    assert ("where" in model.source) == (function is special_at_32)
    assert ("cond(" in model.source) == (function is halved_if_long)
    assert "sym_constrain_range(maximum" not in model.source, "that it is right at every size is proved"
    assert model.source.count("conv1d(") == (4 if function is u_net else 1)


@pytest.mark.parametrize("axis", [0, 2])
def test_paths_below_the_example_are_served_and_stream(axis):
    def function(x, conv):
        return conv(x).tanh() if x.shape[axis] < (10 if axis else 2) else conv(x)

    model, module = imported(function, 40, conv=nn.Conv1d(4, 4, 3))
    for x in (randn(2, 4, 9), randn(1, 4, 10)):
        assert_agrees(model, module, x)
        stream = model.stream("T")
        assert_close(torch.cat([*map(stream.push, x.split(4, 2)), stream.flush()], 2), module(x).detach(), 1e-5)


def test_a_least_size_asks_for_the_paths_below_the_example_however_many():
    def function(x):
        return x * sum(1 for bound in range(2, 7) if x.shape[2] > bound)

    assert_agrees(*imported(function, 40, Dim("T", min=1)), randn(1, 4, 4))
    with pytest.raises(cgraph.InputError, match="traced on this assumption"):
        imported(function, 40)[0](randn(1, 4, 4))


def rare_size(x):
    t = x.shape[2]
    return F.pad(x, (0, min(t // 5000, 6) - min(t // 5000, 4) + 1 if t % 5000 == 0 else 1))


def rare_path(x):
    t = x.shape[2]
    return x * (1 if t % 5000 else 2 if t % 7 else 3)


@pytest.mark.parametrize("function", [rare_size, rare_path])
def test_sizes_that_no_sample_reached_are_right_or_refused(function):
    model, module = imported(function, 40)
    for length in (5000, 10_000, 35_001):
        assert_agrees(model, module, randn(1, 4, length))
    with contextlib.suppress(cgraph.InputError):
        assert_agrees(model, module, randn(1, 4, 35_000))


def test_a_region_is_empty_just_if_no_value_lies_in_it():
    draws, t = random.Random(0), symbol("T")

    def size(depth):
        if not depth:
            return draws.randint(-3, 3) * t + draws.randint(-40, 40)
        a, b, divisor = size(depth - 1), size(depth - 1), draws.randint(2, 7)
        return draws.choice([a + b, a // divisor, a % divisor - 1, minimum(a, b), maximum(a, b)])

    points = Points({"T": np.arange(50_000)})
    for _ in range(150):
        slacks = [size(2), size(2), t - draws.choice([0, 300])]
        assert Region().where(*slacks).is_empty != points.holding(slacks).any(), slacks


def test_a_choice_of_paths_is_resolved_within_a_region():
    t = symbol("T")
    flag = minimum(maximum(t - 6, 0), 1)
    size = t * flag + minimum(t + 6, 13) * (1 - flag)
    assert Region().where(t - 7).implies(t - size) and Region().where(6 - t).implies(size - t - 6)
    assert not Region().where(t - 6).implies(t - size)


def test_no_region_in_two_dimensions_is_wrongly_proved_empty():
    draws, names = random.Random(0), (symbol("H"), symbol("W"))
    points = Points(dict(zip("HW", np.mgrid[:60, :60].reshape(2, -1))))

    def size(depth):
        if not depth:
            x, divisor = draws.choice(names), draws.choice([1, 2, 4])
            return draws.choice([x // divisor, -(x % divisor), x % divisor - 1, 3 - x // divisor])
        a, b = size(depth - 1), size(depth - 1)
        return draws.choice([a, a - b, a * b - 1, -a * b, minimum(a, b), maximum(a, b)])

    sets = [[size(depth) for depth in (0, 1, 1, 2)] for _ in range(150)]
    empty = [slacks for slacks in sets if Region().where(*slacks).is_empty]
    assert len(empty) > 25 and not any(points.holding(slacks).any() for slacks in empty)


def test_an_exception_that_the_module_catches_is_a_branch():
    def function(x):
        try:
            return x.unflatten(2, (-1, 8)).sum(3)
        except RuntimeError:
            return x

    model, module = imported(function, 21)
    for length in (16, 17):
        assert_agrees(model, module, randn(3, 4, length))


def test_a_branch_that_only_two_large_sizes_reach():
    def function(x):
        if x.shape[0] > 300:
            return x * 3 if x.shape[2] > 700 else x * 2
        return x

    model, module = imported(function, 10)
    for batch, length in ((1, 800), (301, 5), (301, 701)):
        assert_agrees(model, module, randn(batch, 4, length))


def test_shapes_that_differ_are_one_path_whichever_axis_does(monkeypatch):
    def function(x):
        y = F.interpolate(F.max_pool2d(x, 2), scale_factor=2)
        if y.shape[2:] != x.size()[2:]:
            y = F.interpolate(y, x.shape[2:])
        return x + y

    monkeypatch.setattr("cgraph.compiler.importers.from_torch.paths._MOST_PATHS", 2)
    model = cgraph.from_torch(Function(function), randn(1, 2, 8, 6), [{2: N, 3: T}], device="cpu")
    assert "sym_constrain_range(maximum" not in model.source
    for height, width in ((4, 4), (5, 4), (4, 7), (9, 3)):
        assert_agrees(model, Function(function), randn(1, 2, height, width))


class Matching(nn.Module):
    """Cuts two signals to one length, if they differ."""

    def forward(self, x, y):
        if x.shape[1] != y.shape[1]:
            x, y = x[:, : y.shape[1]], y[:, : x.shape[1]]
        return x * y


def test_two_dimensions_stay_apart_though_the_example_has_them_equal():
    model = cgraph.from_torch(Matching(), (randn(2, 9), randn(2, 9)), [{1: T}, {1: Dim("U")}], device="cpu")
    for first, second in ((5, 5), (4, 7), (8, 3)):
        assert_agrees(model, Matching(), randn(2, first), randn(2, second, seed=1))


def test_a_size_in_f32_is_refused_just_where_it_may_be_rounded_wrongly():
    def function(x):
        return x[..., : torch.ceil(torch.as_tensor(160 * x.shape[2] / 441)).long()]

    model, module = imported(function, 100)
    for length in (441, 442, 441_000, 441_001):
        assert_agrees(model, module, torch.ones(1, 4, length))
    assert function(torch.ones(1, 1, 441_328)).shape[2] != math.ceil(160 * 441_328 / 441)
    with pytest.raises(cgraph.InputError, match="f32 may round"):
        model(torch.ones(1, 4, 441_328))


def test_a_size_in_f32_is_refused_where_it_has_too_many_digits():
    def function(x):
        return x[..., : torch.ceil(torch.as_tensor(x.shape[2]) / 4).long()]

    model, module = imported(function, 100)
    for length in (101, 1 << 24, (1 << 24) + 4):
        assert_agrees(model, module, torch.ones(1, 1, 1).expand(1, 4, length))
    x = torch.ones(1, 1, 1).expand(1, 4, (1 << 24) + 1)
    assert function(x).shape[2] == 1 << 22
    with pytest.raises(cgraph.InputError, match="f32 may round"):
        model(x)


def looping(x):
    y = x * 2
    return sum(y[..., k] for k in range(x.shape[2] // 10))


def shortening(x):
    y = x * 2
    return y.mean(2) if x.shape[2] > 50 else y


def each_step(x):
    y = x * 2
    return torch.stack([step.sum() for step in y.unbind(2)])


def pooling(x):
    y = x * 2
    return F.max_pool1d(y, x.shape[2] // 8).relu_()


def of_one_width(x):
    y = x * 2
    return y @ torch.ones(24, 3)


@pytest.mark.parametrize("function", [looping, shortening, each_step, pooling, of_one_width])
def test_the_line_that_fixes_a_dimension_is_named(function):
    with pytest.raises(cgraph.CompileError, match="with `T` dynamic") as caught:
        imported(function, 24)
    assert line_of(function, 2) in str(caught.value) and "help" in str(caught.value)


@pytest.mark.parametrize(
    ("function", "dim", "good", "bad"),
    [
        (shortening, Dim("T", max=50), 50, 51),
        (looping, Dim("T", min=20, max=29), 29, 30),
        (looping, Dim.AUTO, 29, 30),
        (lambda x: x.mean(2) if x.shape[2] % 8 else x, 8 * Dim("K"), 40, 41),
        (lambda x: x if x.shape[2] > 10 else x.mean(2), T, 11, 10),
        (lambda x: x.chunk(3, 2)[0], T, 7, 4),
    ],
)
def test_a_call_checks_a_lower_bound_and_what_was_not_asked_for(function, dim, good, bad):
    model, module = imported(function, 24, dim)
    assert_agrees(model, module, randn(1, 4, good))
    with pytest.raises(cgraph.InputError, match="traced on this assumption"):
        model(randn(1, 4, bad))


def test_a_call_checks_what_the_module_refuses_itself():
    def function(x):
        assert x.shape[2] % 4 == 0
        if x.shape[2] > 100:
            raise ValueError("too long")
        return F.pad(x, (0, 4)) if x.shape[2] % 8 else x

    model, module = imported(function, 24)
    for length in (4, 96, 100):
        assert_agrees(model, module, randn(1, 4, length))
    for length in (22, 104):
        with pytest.raises(cgraph.InputError, match="traced on this assumption"):
            model(randn(1, 4, length))


class Framing(nn.Module):
    """Pads to whole frames, by an amount that it works out in tensors."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(4, 4, 8, 4)
        self.register_buffer("stride", torch.tensor(4), persistent=False)
        self.register_buffer("overlap", torch.tensor(4))

    def forward(self, x):
        frames = torch.ceil(x.shape[2] / self.stride).to(torch.int64)
        frames += 1
        extra = frames * self.stride - torch.tensor(x.shape)[2]
        if x.shape[2] <= max(self.overlap, extra):
            x = F.pad(x, (0, 9))
        y = self.conv(F.pad(x, (self.overlap, extra), "reflect"))
        return y[..., : frames - 1], y.new_zeros(int(frames), extra.item())


def test_sizes_that_pass_through_tensors():
    module = Framing()
    model = cgraph.from_torch(module, randn(2, 4, 21), [{0: N, 2: T}], device="cpu")
    for length in (8, 33, 50):
        assert_agrees(model, module, randn(3, 4, length))
