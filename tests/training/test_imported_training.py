"""A module that is imported trains as it did, or is refused."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import assert_close, kernels
from torch import nn
from torch.export import Dim
from torch.nn.utils import parametrizations
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from twins import lively

import cgraph

X = torch.randn(5, 4, 40, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


class Net(nn.Module):
    """`function` takes the module and then `[N, 4, T]`."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            self.register_buffer(name, part) if type(part) is torch.Tensor else setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


class KeepsItsNorm(nn.Sequential):
    def train(self, mode=True):
        super().train(mode)
        self[1].eval()
        return self


def tied():
    first, second = nn.Conv1d(4, 4, 1), nn.Conv1d(4, 4, 1)
    second.weight = first.weight
    return nn.Sequential(first, nn.Tanh(), second)


def imported(module):
    return cgraph.from_torch(module, X, [{0: Dim("N"), 2: Dim("T")}], device="cpu")


def truncated(net, x):
    h, outputs = x.new_zeros(x.shape[0], 3), []
    for t in range(x.shape[2]):
        outputs.append(h := net.cell(x[:, :, t], h.detach()))
    return torch.stack(outputs)


ALIKE = {
    "norms": lambda: nn.Sequential(
        nn.Conv1d(4, 6, 3), nn.Tanh(), nn.BatchNorm1d(6, momentum=0.3), nn.InstanceNorm1d(6, track_running_stats=True)
    ),
    "a norm that stays frozen": lambda: KeepsItsNorm(nn.Conv1d(4, 6, 3), nn.BatchNorm1d(6), nn.BatchNorm1d(6)),
    "buffers and frozen layers": lambda: Net(
        lambda net, x: net.free(net.fixed(F.conv1d(x, net.filters) * net.scale + torch.tensor([[1.0], [2]]).double())),
        filters=torch.randn(2, 4, 3),
        scale=torch.randn(2, 1),
        fixed=nn.Conv1d(2, 3, 1).requires_grad_(False),
        free=nn.Conv1d(3, 2, 1),
    ),
    "detach": lambda: Net(
        lambda net, x: (y := net.conv(x)) * (y.round() - y).detach() + y.data, conv=nn.Conv1d(4, 2, 1)
    ),
    "detach in a loop": lambda: Net(truncated, cell=nn.GRUCell(4, 3)),
    "a padding row": lambda: Net(lambda net, x: net.table((x > 0).sum(1)), table=nn.Embedding(5, 3, padding_idx=2)),
    "tied weights": tied,
    "a frozen layer under weight_norm": lambda: nn.Sequential(
        parametrizations.weight_norm(nn.Conv1d(4, 4, 1)).requires_grad_(False), nn.Conv1d(4, 2, 1)
    ),
    "attention": lambda: Net(lambda net, x: net.mha(*[x.permute(2, 0, 1)] * 3)[0], mha=nn.MultiheadAttention(4, 2)),
}


@pytest.mark.parametrize("name", ALIKE)
def test_it_trains_as_the_module_does(name):
    module = lively(ALIKE[name]().double()).train()
    ours = imported(module).to_torch()
    for each in (ours, module):
        optimiser = torch.optim.SGD([own for own in each.parameters() if own.requires_grad], 0.1)
        for step in range(2):
            optimiser.zero_grad()
            each(X[step:, :, step:]).sin().mean().backward()
            optimiser.step()
    assert len([*ours.parameters()]) == sum(each.requires_grad for each in module.parameters())
    for mode in (True, False):
        assert_close(ours.train(mode)(X).detach(), module.train(mode)(X).detach(), 1e-9)


def test_a_norm_that_was_set_aside_stays_frozen():
    module = nn.Sequential(nn.BatchNorm1d(4).eval(), nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4)).double()
    assert [*imported(module).vjp(X, training=True)[1].statistics] == ["2.running_mean", "2.running_var"]


def in_place(net, x):
    y = x * 2
    net.drop(y)
    return y


def looping(net, x):
    h, mask, outputs = x.new_zeros(x.shape[0], 4), net.drop(x.new_ones(x.shape[0], 4)), []
    for t in range(x.shape[2]):
        h = net.cell(x[:, :, t], h)
        outputs.append(h * mask if net.locked else net.drop(h))
    return torch.stack(outputs, 2)


def packed(net, x):
    lengths = (x[:, 0, 0] > -100).long() * x.shape[2]
    sequence = net.a(pack_padded_sequence(x.permute(2, 0, 1), lengths, enforce_sorted=False))[0]
    sequence = net.b(sequence._replace(data=net.drop(sequence.data)))[0]
    return pad_packed_sequence(sequence, total_length=x.shape[2])[0].permute(1, 2, 0)


def layers(net, x):
    return net.rnn(x.permute(2, 0, 1))[0].permute(1, 2, 0)


DROPPING = {
    "elements": lambda p: nn.Sequential(nn.Conv1d(4, 4, 1), nn.Dropout(p), nn.ReLU(inplace=True), nn.Conv1d(4, 4, 1)),
    "channels": lambda p: nn.Dropout1d(p),
    "twice": lambda p: Net(lambda net, x: F.dropout(x, p, net.training) - F.dropout(x, p, net.training) / 2),
    "in place": lambda p: Net(in_place, drop=nn.Dropout(p, inplace=True)),
    "at each step": lambda p: Net(looping, cell=nn.GRUCell(4, 4), drop=nn.Dropout(p), locked=False),
    "locked": lambda p: Net(looping, cell=nn.GRUCell(4, 4), drop=nn.Dropout(p), locked=True),
    "between layers": lambda p: Net(layers, rnn=nn.LSTM(4, 4, 2, dropout=p)),
    "packed": lambda p: Net(packed, a=nn.GRU(4, 4), b=nn.GRU(4, 4), drop=nn.Dropout(p)),
}


@pytest.mark.parametrize("name", DROPPING)
def test_dropout_is_as_strong_as_the_module_s_and_costs_inference_nothing(name):
    module, without = (lively(DROPPING[name](p).double()).train() for p in (0.4, 0))
    model, x = imported(module), X.repeat(200, 1, 1)
    assert name == "locked" or kernels(model) == kernels(imported(without))

    @torch.no_grad()
    def moments(each):
        torch.manual_seed(0)
        change = each.train()(x) - each.eval()(x)
        return torch.stack([change.square().mean(), change.mean(2).square().mean()])

    assert torch.allclose(moments(model.to_torch()), moments(module), 0.15)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x * 1)
    backward = staticmethod(lambda context, g: -g)


def without_gradients(net, x):
    with torch.no_grad():
        return net.conv(x)


def talking(net, x):
    if net.training:
        raise SystemExit("an import ran what only training should")
    return net.conv(x)


def straight_through(net, x):
    y = net.conv(x)
    y.data.round_()
    return y


def by_steps(net, x):
    y, outputs = net.conv(x), []
    for t in range(y.shape[2]):
        outputs.append(net.norm(y[:, :, t]))
    return torch.stack(outputs)


def ghost(net, x):
    return F.batch_norm(net.conv(x), net.norm.running_mean[:], net.norm.running_var[:], training=net.training)


REFUSED = [
    ("another path", True, talking),
    ("another path", True, lambda net, x: [y := net.conv(x), y.softmax(1)][not net.training]),
    ("another path", True, lambda net, x: F.dropout(net.conv(x), 0.5, net.training and net.conv.bias is None)),
    ("another path", True, lambda net, x: F.alpha_dropout(net.conv(x), 0.5, net.training)),
    ("off even in training", True, lambda net, x: F.dropout(net.conv(x), 0.5, False)),
    ("a write in place", True, lambda net, x: F.dropout(y := net.conv(x), 0.5, net.training).relu_() + y),
    ("a batch norm at each step", True, by_steps),
    ("not buffers of their own", True, ghost),
    ("reads a norm's running", True, lambda net, x: net.norm(net.conv(x)) + net.norm.running_mean[0]),
    ("only to move its statistics", True, lambda net, x: (net.norm(y := net.conv(x)), y)[1]),
    ("under `no_grad`", False, without_gradients),
    ("`autograd.Function`", False, lambda net, x: Reversed.apply(net.conv(x))),
    ("through `.data`", False, straight_through),
    ("`detach_` changes", False, lambda net, x: net.conv(x).detach_() * net.conv(x)),
    ("`item` changes", False, lambda net, x: net.conv(x) * net.conv.bias[0].item()),
]


@pytest.mark.parametrize(("cause", "is_differentiable", "function"), REFUSED)
def test_a_module_that_trains_in_another_way_is_for_inference_only(cause, is_differentiable, function):
    module = Net(function, conv=nn.Conv1d(4, 2, 1), norm=nn.BatchNorm1d(2)).double()
    before, model = copy.deepcopy(module.state_dict()), imported(module)
    assert module.training and all(torch.equal(each, before[name]) for name, each in module.state_dict().items())
    with torch.no_grad():
        assert_close(model.to_torch().eval()(X), module.eval()(X), 1e-12)
    with pytest.raises(cgraph.CompileError, match=f"cannot be trained: .*{cause}"):
        model.to_torch()(X)
    if is_differentiable:
        model.vjp(X)
    else:
        with pytest.raises(cgraph.CompileError, match="cannot be differentiated"):
            model.vjp(X)
