"""Tests `from_torch` on TorchScript: modules that are scripted, traced, frozen or loaded, and scripted functions."""

import inspect
import io
import math
import re
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from test_from_torch import Function, N, T, assert_agrees, randn
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from twins import lively

import cgraph
from cgraph.compiler.importers.from_torch.torchscript import operators

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated", "ignore::torch.jit.TracerWarning")


def loaded(module):
    file = io.BytesIO()
    torch.jit.save(module, file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


def imported(module, device="cpu"):
    """The model for a module of an input [N, 8, T], once it has agreed at other sizes."""
    model = cgraph.from_torch(module, randn(2, 8, 24), [{0: N, 2: T}], device=device, precision="f32")
    for batch, length in ((3, 37), (1, 10)):
        assert_agrees(model, module.eval(), randn(batch, 8, length))
    return model


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.front = nn.Sequential(nn.Conv1d(8, 6, 3, 2, bias=False), nn.BatchNorm1d(6), nn.ReLU(True), nn.Dropout())
        self.rnn, self.head = nn.LSTM(6, 4, batch_first=True, bidirectional=True), nn.Linear(8, 4)

    def forward(self, features):
        y = self.rnn(self.front(features).transpose(1, 2))[0]
        return self.head(y).reshape(y.size(0), y.size(1) * 2, -1)[:, 1:].log_softmax(-1)


ROUTES = {
    "loaded": lambda module: loaded(torch.jit.script(module.train())),
    "traced": lambda module: loaded(torch.jit.trace(module, randn(2, 8, 12), check_trace=False)),
}


@pytest.mark.parametrize("route", ROUTES)
def test_a_network_keeps_its_layers_and_names(route, device):
    module = lively(Tagger())
    model = imported(ROUTES[route](module), device)
    assert [*model.inputs] == ["features"]
    assert set(model.weights) == {name for name in module.state_dict() if "num_batches" not in name}
    assert {"conv1d", "batch_norm", "lstm", "linear"} <= set(re.findall(r"(\w+)\(", model.source))


def test_a_frozen_module():
    imported(torch.jit.freeze(torch.jit.script(lively(nn.Sequential(nn.Conv1d(8, 2, 3), nn.BatchNorm1d(2))))))


class Gain(nn.Module):
    width: torch.jit.Final[int] = 8

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(8, 1))

    def forward(self, x, power: int = 1):
        return x * self.weight**power

    @torch.jit.export
    def undo(self, x):
        return x / self.weight


@torch.jit.script
def halves(x):
    return x[..., : x.size(-1) // 2]


def test_scripted_parts_of_an_ordinary_module():
    def function(x, gain):
        return gain.undo(halves(gain(x, power=3) + gain(x)).tanh()) / gain.width

    gain = torch.jit.script(lively(Gain()))
    module = Function(function, gain=gain).train()
    assert cgraph.from_torch(module, randn(1, 8, 4), device="cpu").weights.keys() == {"gain.weight"}
    assert module.gain is gain and gain.training
    imported(module)


def test_hooks_run_once():
    def before(module, inputs: tuple[Tensor]) -> tuple[Tensor]:
        return (inputs[0] + 1,)

    def after(module, inputs: tuple[Tensor], output: Tensor):
        return output * 3

    module = nn.Sequential(nn.Tanh())
    for each in (module, module[0]):
        each.register_forward_pre_hook(before), each.register_forward_hook(after)
    imported(torch.jit.script(module))


class Parts(NamedTuple):
    first: Tensor
    rest: tuple[Tensor, Tensor]


class Counter:
    def __init__(self, count: int):
        self.count = count

    def next(self):
        self.count += 1
        return self.count


def scaled(x, by: int | list[int] | None = None):
    if isinstance(by, int):
        return x * by
    if isinstance(by, list):
        return x * sum(by)
    return x


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleDict({"a') or ('": nn.Conv1d(8, 8, 1), "b": nn.PReLU()})
        self.steps, self.offset = [1, 3], torch.tensor([0.5])

    def forward(self, x):
        assert x.dim() == 3 and x.dtype in [torch.float, torch.half], f"found {x.shape}"
        batch, _, length = x.shape
        kept: dict[str, Tensor] = {}
        for name, layer in self.layers.items():
            kept[name] = x = layer(x)
        rows, counter = [x[:, 0]], Counter(-7)
        for place in range(7, 0, -2):
            if place == 5:
                continue
            rows.insert(0, x[:, place] * (counter.next() // 2 + counter.next() % 4))
        while len(rows) < 9:
            rows += [rows[-1].sin()]
            if len(rows) > max(self.steps) + 2:
                break
        with torch.no_grad():
            y = torch.stack([rows.pop()][:] + rows[1:][::2], 1) + self.offset
        y[:, 0] += torch.arange(length, dtype=y.dtype, device=y.device) / math.sqrt(length) + 2**-1
        y = F.pad(y, [0, math.ceil(length / 8) * 8 - length]).view(batch, -1, 8)
        others = torch.jit.fork(scaled, kept["b"], self.steps)
        return Parts(y, (scaled(x, 2) + scaled(x), torch.jit.wait(others)[..., : min(length, 16)].to(torch.double)))


def test_the_language():
    assert [*imported(loaded(torch.jit.script(lively(Language())))).outputs] == ["first", "rest_0", "rest_1"]


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.cell, self.rnn = nn.GroupNorm(2, 8), nn.LSTMCell(8, 3), nn.GRU(8, 3)
        self.up = nn.ConvTranspose1d(8, 8, 4, 2)

    def forward(self, x):
        y = F.interpolate(F.max_pool1d(self.norm(self.up(x)), 3), scale_factor=2.0, mode="linear")
        y = F.glu(F.pad(F.normalize(y, dim=1), [2, 1], "reflect"), 1).contiguous()
        return (
            y[:, [0, 3]].clamp(min=-0.1)[torch.tensor([0])],
            self.cell(x.mean(2))[0],
            self.rnn(x.permute(2, 0, 1))[1].squeeze(0),
        )


@pytest.mark.parametrize("route", ["loaded", "traced"])
def test_the_functions_of_torch(route):
    imported(ROUTES[route](lively(Functional())))


class Packing(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(8, 3, bidirectional=True)

    def forward(self, x, lengths):
        packed, state = self.rnn(pack_padded_sequence(x, lengths, enforce_sorted=False))
        return pad_packed_sequence(packed)[0], state


@pytest.mark.parametrize("route", ["scripted", "traced"])
def test_a_packed_sequence(route):
    module, example = lively(Packing()), (randn(5, 3, 8), torch.tensor([3, 5, 1]))
    if route == "scripted":
        model = cgraph.from_torch(torch.jit.script(module), example, [{0: T, 1: N}, {0: N}], device="cpu")
    else:  # which fixes the batch
        model = cgraph.from_torch(torch.jit.trace(module, example), example, [{0: T}, None], device="cpu")
    assert_agrees(model, module, randn(9, 3, 8), torch.tensor([4, 8, 2]))


def test_attention_is_not_fused():
    module = torch.jit.script(lively(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)))
    assert_agrees(cgraph.from_torch(module, randn(2, 3, 4), device="cpu"), module, randn(2, 3, 4, seed=1))


class Branching(nn.Module):
    def forward(self, x):
        return x + 1 if x.size(2) > 5 else x.cos()


def test_a_branch_on_a_size_is_followed_both_ways():
    model = imported(torch.jit.script(Branching()))
    for length in (5, 6):
        assert_agrees(model, Branching(), randn(1, 8, length))


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.step, self.state = nn.GRUCell(8, 8), torch.zeros(1, 8)

    def forward(self, x):
        self.state = self.step(x, self.state)
        return self.state


def test_a_state_is_refused_and_the_child_that_takes_it_imports():
    module = loaded(torch.jit.script(Remembering()))
    with pytest.raises(cgraph.CompileError, match=r"(?s)changes `state`.*child"):
        cgraph.from_torch(module, randn(1, 8), device="cpu")
    assert not module.state.any()
    model = cgraph.from_torch(module.step, (randn(2, 8), randn(2, 8)), {"input": {0: N}, "hx": {0: N}}, device="cpu")
    assert_agrees(model, module.step, randn(3, 8), randn(3, 8, seed=1))


class Inverting(nn.Module):
    def forward(self, x):
        y = x + 1
        return torch.linalg.inv(y)


@pytest.mark.parametrize("route", ["loaded", "traced"])
def test_a_refusal_has_the_line_that_was_scripted(route):
    module = nn.Sequential(Inverting())
    module = loaded(torch.jit.script(module) if route == "loaded" else torch.jit.trace(module, randn(3, 3)))
    line = inspect.getsourcelines(Inverting.forward)[1] + 2
    with pytest.raises(cgraph.CompileError, match=rf"test_torchscript\.py:{line}\b"):
        cgraph.from_torch(module, randn(3, 3), device="cpu")


class Ignoring(nn.Module):
    def forward(self, x):
        return self.doubled(x) + 1

    @torch.jit.ignore
    def doubled(self, x: Tensor) -> Tensor:
        return 2 * x


def test_an_ignored_method_is_refused_with_a_way_out_that_works():
    with pytest.raises(cgraph.CompileError, match=r"(?s)jit\.ignore.*test_torchscript\.py.*help: import the module as"):
        imported(torch.jit.script(Ignoring()))
    imported(Ignoring())


class IgnoringLoud(Ignoring):
    def forward(self, x):
        return self.doubled(x) if bool(x.sum() > 1e6) else x + 1


def test_a_branch_to_an_ignored_method_is_not_dropped_as_an_assertion():
    with pytest.raises(cgraph.CompileError, match="branches on a tensor's values"):
        cgraph.from_torch(torch.jit.script(IgnoringLoud()), randn(2, 3), device="cpu")


class IgnoringMany(Ignoring):
    def forward(self, x):
        return self.doubled(x) if x.size(0) > 5 else x + 1


def test_sizes_that_lead_to_an_ignored_method_are_refused_at_import():
    module = torch.jit.script(IgnoringMany())
    with pytest.raises(cgraph.CompileError, match=r"(?s)jit\.ignore.*N = 6"):
        cgraph.from_torch(module, randn(2, 3), [{0: N}], device="cpu")
    model = cgraph.from_torch(module, randn(2, 3), [{0: torch.export.Dim("N", max=5)}], device="cpu")
    assert_agrees(model, module, randn(5, 3))


def test_the_program_is_compared_with_torchscript_itself():
    wrong = mock.patch.dict(operators.SPELLINGS, {"floordiv/2": "{0} // {1} - 1"})
    with wrong, pytest.raises(cgraph.CompileError, match="gives another `output`"):
        imported(Function(halves))
    with wrong, pytest.raises(cgraph.CompileError, match="gives another `output`"):
        imported(torch.jit.script(Halving()))


class Halving(nn.Module):
    def forward(self, x):
        return halves(x)
