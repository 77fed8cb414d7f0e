"""`torch.compile(module, backend="cgraph")` gives what the module gives, and says what it has taken."""

import copy
import logging

import pytest
import torch
import torch.nn.functional as F
from support import assert_close
from torch import nn
from twins import lively

import cgraph


@pytest.fixture(autouse=True)
def log(caplog):
    torch.compiler.reset()
    caplog.set_level(logging.INFO, "cgraph")
    return caplog


def taken(log):
    return [each.getMessage() for each in log.records if each.name == "cgraph" and each.levelno == logging.INFO]


def left(log):
    return [each.getMessage() for each in log.records if each.name == "cgraph" and each.levelno == logging.WARNING]


class Net(nn.Module):
    def __init__(self, middle=lambda net, x: x, p=0.0):
        super().__init__()
        self.conv, self.norm, self.drop = nn.Conv1d(4, 8, 3, bias=False), nn.BatchNorm1d(8), nn.Dropout(p)
        self.rnn, self.head, self.middle = nn.LSTM(8, 8, 2, dropout=p), nn.Linear(8, 5), middle
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        x = self.middle(self, self.drop(F.relu(self.norm(self.conv(x)))))
        return self.head(self.rnn(x.permute(2, 0, 1))[0]).transpose(0, 1)


def batch(step, device="cpu"):
    generator = torch.Generator().manual_seed(step)
    return torch.randn(3 + step, 4, 9 + step, generator=generator, dtype=torch.float64).to(device)


def train_both(module, steps, device="cpu", **options):
    """Trains it compiled and as it is, and holds the first to the second."""
    module = lively(module.double()).to(device).train()
    twin = copy.deepcopy(module)
    compiled = torch.compile(module, backend="cgraph", **options)
    for each in (compiled, twin):
        optimiser = torch.optim.SGD(each.parameters(), 0.1)
        for step in steps:
            optimiser.zero_grad()
            each(batch(step, device)).sin().mean().backward()
            optimiser.step()
    for name, tensor in twin.state_dict().items():
        assert_close(module.state_dict()[name].cpu(), tensor.cpu(), 1e-9, name)
    return compiled, twin


@pytest.mark.parametrize(("dynamic", "imports"), [(None, 2), (True, 1)])
def test_it_trains_and_infers_whole_at_any_size(dynamic, imports, log, device):
    """By default, Dynamo captures one graph for the first size, and one for any."""
    compiled, twin = train_both(Net(), range(4), device, fullgraph=True, dynamic=dynamic)
    assert len(taken(log)) == imports
    assert all("lstm" in each and "conv1d" in each for each in taken(log)) and not left(log)
    with torch.inference_mode():
        ours, theirs = (each.eval()(batch(5, device)) for each in (compiled, twin))
    assert_close(ours.cpu(), theirs.cpu(), 1e-9)
    assert ours.stride() == theirs.stride() and len(taken(log)) == imports + 1 and not left(log)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * 1

    @staticmethod
    def backward(context, g):
        return -g


def frozen(net, x):
    with torch.no_grad():
        scale = x.abs().mean()
    return x / scale


def counting(net, x):
    net.seen += x.detach().mean()
    return x


def through_a_view(net, x):
    x = x * 1
    x[:, :2].lgamma_().clamp_(max=3)
    return x


MIDDLES = {
    "an operator that it lacks": (lambda net, x: torch.digamma(x + 1), "digamma"),
    "a gradient of its own": (lambda net, x: Reversed.apply(x), "autograd_function_apply"),
    "no_grad": (frozen, None),
    "a buffer that changes": (counting, "writes to a tensor"),
    "a write through a view": (lambda net, x: through_a_view(net, x + 0.5), "lgamma"),
    "another path in training": (lambda net, x: x * 2 if net.training else x, None),
}


@pytest.mark.parametrize("name", MIDDLES)
def test_what_it_cannot_take_stays_in_pytorch(name, log):
    middle, word = MIDDLES[name]
    train_both(Net(middle), [0, 0])
    assert "conv1d" in taken(log)[0] and "lstm" in taken(log)[-1]
    assert any(word in each and "test_torch_compile.py:" in each for each in left(log)) if word else not left(log)


def test_dropout_follows_the_module_s_mode(log):
    module = lively(Net(p=0.5).double())
    compiled, x = torch.compile(module, backend="cgraph"), batch(0)
    module.train().norm.eval()
    assert not torch.equal(compiled(x), compiled(x))
    assert_close(compiled.eval()(x).detach(), module(x).detach(), 1e-9)
    assert ["dropout" in each for each in taken(log)] == [True, False] and not left(log)


@pytest.mark.parametrize("how", ["autocast", "option"])
def test_it_takes_a_precision_and_gives_pytorch_s_types(how, log, device):
    module, x = lively(Net()).to(device).train(), batch(0, device).float()
    compiled = torch.compile(module, backend="cgraph", options={"precision": "bf16"} if how == "option" else None)
    with torch.autocast(device, torch.bfloat16, enabled=how == "autocast"):
        ours, dtype = compiled(x), module(x).dtype
    ours.sum().backward()
    assert ours.dtype == dtype and torch.equal(ours, ours.bfloat16().to(dtype)) and len(taken(log)) == 1
    assert_close(ours.detach().float().cpu(), module(x).detach().cpu(), 8e-2)
    assert all(each.grad.dtype == torch.float32 for each in module.parameters())


@pytest.mark.parametrize(
    ("options", "complaint"), [({"precison": "f16"}, "precision"), ({"seed": 0}, "from the module")]
)
def test_wrong_options_are_refused(options, complaint):
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=complaint) as raised:
        torch.compile(nn.Linear(2, 2), backend="cgraph", options=options)(torch.ones(2))
    assert isinstance(raised.value.inner_exception, cgraph.CompileError)


@pytest.mark.parametrize("how", ["autocast", "half"])
def test_what_is_f32_in_pytorch_stays_f32(how, log, device):
    layer, x = nn.Linear(8, 8).to(device), torch.full((500, 8), 300.0, device=device)
    if how == "half":
        layer, x = layer.half(), x.half()

    def loss(x):
        return layer(x).float().square().sum()

    with torch.autocast(device, torch.float16, enabled=how == "autocast"):
        ours, theirs = torch.compile(loss, backend="cgraph")(x), loss(x)
    assert theirs > 1e5 and torch.allclose(ours, theirs, 1e-2) and "sum" in taken(log)[0]


def test_a_compiled_function_may_call_backward():
    layer, x = nn.Linear(2, 1), torch.ones(3, 2)
    torch.compile(lambda: layer(x).sum().backward(), backend="cgraph")()
    assert layer.weight.grad.tolist() == [[3, 3]]


def test_a_write_after_a_dropout_leaves_its_input_alone():
    def block(x):
        h = F.linear(x, weight)
        return h + F.linear(F.dropout(h, 0.5).relu_(), weight) * 0

    weight, x = nn.Parameter(torch.eye(4)), -torch.ones(9, 4)
    assert torch.equal(torch.compile(block, backend="cgraph")(x), x)


def test_other_back_ends_still_see_no_recurrent_layer():
    graphs, module = [], Net().double()
    torch.compile(module, backend="cgraph")(batch(0))
    torch.compile(module, backend=lambda graph, examples: graphs.append(graph.code) or graph)(batch(0))
    assert graphs and not any("lstm" in each for each in graphs) and not torch._dynamo.config.allow_rnn
