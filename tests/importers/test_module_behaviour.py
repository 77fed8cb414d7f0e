"""Tests `from_torch` on what a module can do besides arithmetic: write in place, remember, wrap and look at sizes."""

import collections
import functools
import numbers
import types
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import assert_close
from test_from_torch import Function, N, T, assert_agrees, of_function, randn
from torch import nn

import cgraph


def written_through(view):
    """Writes to a tensor and to what may be a view of it, and reads both."""

    def function(x, *layers):
        y = x * 2
        z = view(y, *layers)
        z.relu_()
        y.sub_(1)
        return y, z

    return function


def test_dropout_and_its_like_give_their_input_itself():
    views = [nn.Dropout().eval(), nn.Dropout1d().eval(), nn.AlphaDropout().eval(), nn.FeatureAlphaDropout().eval()]
    views += [lambda y: F.dropout(y, 0.0), lambda y: torch.dropout(y, 0.5, False), lambda y: y.float().cpu().type_as(y)]
    views += [lambda y: F.dropout2d(y[None], training=False), lambda y: (+y).contiguous().real.sum_to_size(y.shape)]
    views += [lambda y: torch.einsum("nct->tcn", y), lambda y: y.data, lambda y: F.pad(y, (0, 0))]
    model, module = of_function(lambda x: [written_through(view)(x) for view in views])
    assert_agrees(model, module, randn(3, 8, 5))
    body = nn.Sequential(nn.Dropout(), nn.ReLU(inplace=True))
    model = cgraph.from_torch(Function(lambda y, body: body(y) + y, body=body), torch.ones(2), device="cpu")
    assert model([-1.0, 2.0]).tolist() == [0, 4]


VIEWS = {
    "slice": lambda y: y[:, :4].contiguous(),
    "transpose": lambda y: y.transpose(1, 2).contiguous(),
    "reshape": lambda y: y.transpose(0, 1).reshape(-1, y.shape[2]),
    "twice": lambda y: y.transpose(0, 1).contiguous().transpose(1, 2).contiguous(),
    "expand": lambda y: y[:1].expand(y.shape[0], -1, -1).contiguous(),
    "channels_last": lambda y: y[:, :, None].contiguous(memory_format=torch.channels_last),
}


@pytest.mark.parametrize(("name", "batch"), [*((name, 2) for name in VIEWS), ("slice", 1)])
def test_a_copy_that_is_a_view_at_some_sizes(name, batch):
    module = Function(written_through(VIEWS[name]))
    model = cgraph.from_torch(module, randn(batch, 8, 6), [{0: N, 2: T}], device="cpu")
    for size, length in ((1, 4), (3, 1), (3, 4)):
        assert_agrees(model, module, randn(size, 8, length))


def test_a_batch_first_sequence_is_contiguous_only_alone():
    def function(x, rnn):
        y = rnn(x.transpose(1, 2))[0]
        return y.contiguous().relu_() + y

    model, module = of_function(function, rnn=nn.GRU(8, 4, batch_first=True))
    for batch in (1, 3):
        assert_agrees(model, module, randn(batch, 8, 5))


def test_a_write_that_nothing_else_sees_costs_nothing():
    model, _ = of_function(lambda x: (x * 2).transpose(1, 2).contiguous().relu_().transpose(0, 1).flatten(1).tanh_())
    assert "where" not in model.source and "sym_constrain" not in model.source


class Keeping(nn.Module):
    """A module whose `step` keeps a state in `kept`. It also stores `last`, which nothing reads."""

    def __init__(self, step, kept):
        super().__init__()
        self.step, self.kept, self.last, self.rnn = step, kept, None, nn.GRU(5, 5)

    def forward(self, x):
        self.last = x
        return self.step(self, x)


def hidden(self, x):
    y, self.kept = self.rnn(x, self.kept)
    return y


def counter(self, x):
    self.kept += 1
    return x * self.kept


def late_counter(self, x):
    self.kept.calls += 1
    return x * 2 if self.kept.calls == 1000 else x


def previous(self, x):
    y, self.kept = x + self.kept, x
    return y


def first_call(self, x):
    y, self.kept = x * 2 if self.kept else x, False
    return y


def first_values(self, x):
    return x - self.kept.setdefault("mean", x.mean())


def largest(self, x):
    self.kept = torch.maximum(self.kept, x.abs().amax())
    return x / self.kept


def first_size(self, x):
    self.kept = x.shape[0] if self.kept is None else self.kept
    return x / self.kept


def delay(self, x):
    self.kept.append(x)
    return self.kept.popleft()


def history(self, x):
    self.kept.append(x)
    return x * 2 if len(self.kept) > 50 else x


def by_key(self, x):
    self.kept[len(self.kept)] = x
    return x * 2 if len(self.kept) > 50 else x


def text(self, x):
    self.kept += "."
    return x * 2 if len(self.kept) > 50 else x


def in_numpy(self, x):
    self.kept += 1
    return x * float(self.kept[0] > 50)


@pytest.mark.parametrize(
    ("step", "kept"),
    [
        (hidden, None),
        (counter, 0),
        (counter, torch.zeros(())),
        (late_counter, types.SimpleNamespace(calls=0)),
        (previous, torch.zeros(5)),
        (first_call, True),
        (first_values, {}),
        (largest, torch.zeros(())),
        (first_size, None),
        (delay, collections.deque(torch.zeros(9, 2, 5))),
        (history, []),
        (by_key, {}),
        (text, ""),
        (in_numpy, np.zeros(1)),
    ],
)
def test_a_state_in_an_attribute_is_refused_by_name_and_left_as_it_was(step, kept):
    module, before = nn.Sequential(Keeping(step, kept)), repr(kept)
    with pytest.raises(cgraph.CompileError, match=r"changes `0\.kept(.|\n)*an argument of `forward`") as caught:
        cgraph.from_torch(module, randn(2, 5), [{0: N}], device="cpu")
    assert "last" not in str(caught.value)
    assert module[0].kept is kept and repr(kept) == before and module[0].last is None and module.training


CALLS = 0


def test_a_state_outside_the_module_is_refused_too():
    def function(x):
        global CALLS
        CALLS += 1
        return x * CALLS

    with pytest.raises(cgraph.CompileError, match="CALLS"):
        cgraph.from_torch(Function(function), randn(2), device="cpu")
    assert CALLS == 0
    with pytest.raises(cgraph.CompileError, match="two calls on one input differ"):
        cgraph.from_torch(Function(lambda x: x * np.random.rand()), randn(2), device="cpu")


TABLES = {}


@functools.lru_cache(maxsize=1)
def window(size):
    return torch.arange(size).cos()


class Caching(nn.Module):
    """A module with many kinds of cache and record, none of which changes a result."""

    shared = None

    def __init__(self, end):
        super().__init__()
        self.end, self.positions, self.calls, self.seen, self.mean = end, None, 0, [], 0.0
        self.scratch = torch.zeros(5)
        self.register_buffer("steps", torch.zeros(()))

    @functools.cached_property
    def ramp(self):
        return torch.arange(5) / 4

    def forward(self, x):
        if self.positions is None or len(self.positions) < x.shape[0]:
            self.positions = torch.arange(x.shape[0])[:, None]
        if Caching.shared is None:
            Caching.shared = torch.arange(5).sin()
        self.calls += 1
        self.steps += 1
        x = x + self.scratch.copy_(x[0])
        self.seen.append(x)
        self.mean = 0.9 * self.mean + 0.1 * x.mean()
        self.peak = x.amax()
        table = TABLES.setdefault("ones", torch.ones(5))
        return self.end(x * window(5) * window(1) * self.ramp * self.shared + self.positions[: x.shape[0]] + table)


@pytest.mark.filterwarnings("error:The tensor attribute")
@pytest.mark.parametrize("end", [torch.tanh, lambda y: y.lgamma(), lambda y: y if y.sum() > 0 else -y])
def test_caches_and_counters_import_and_nothing_is_left_in_them(end):
    module, x, random = Caching(end), randn(7, 5), torch.get_rng_state()
    module.register_forward_hook(lambda module, inputs, result: module.seen.append(result))
    Caching.shared, attributes = None, dict(vars(module))
    TABLES.clear()
    try:
        model = cgraph.from_torch(module, randn(2, 5), [{0: N}], device="cpu")
    except cgraph.CompileError:
        assert end is not torch.tanh
    assert vars(module) == attributes and Caching.shared is None
    assert not (module.seen or module.steps or module.scratch.any() or TABLES)
    assert "isinstance" not in globals() and torch.equal(random, torch.get_rng_state())
    assert type(window(1)) is type(module(x)) is torch.Tensor
    if end is torch.tanh:
        assert_agrees(model, module, x)


class Doubling(nn.DataParallel):
    """A wrapper with a `forward` of its own."""

    def forward(self, signal):
        return super().forward(signal) * 2


@pytest.mark.gpu
def test_a_parallel_module_on_the_gpu_takes_an_example_from_the_host():
    module, x = nn.DataParallel(nn.Sequential(nn.Conv1d(8, 8, 3), nn.Dropout()).cuda()), randn(3, 8, 20)
    model = cgraph.from_torch(module, x[:2], [{0: N}], precision="f32")
    assert_close(model(x), module.eval()(x).detach().cpu(), 4e-3)


@pytest.mark.parametrize(
    "wrap", [nn.DataParallel, Doubling, torch.compile, lambda inner: torch.compile(nn.DataParallel(inner))]
)
def test_hooks_and_forwards_of_wrappers_apply(wrap):
    inner, x = nn.Linear(5, 3), randn(4, 5)
    inner.register_forward_hook(lambda module, inputs, result: result.tanh())
    expected = (inner(x + 1) * (2 if wrap is Doubling else 1) - 3).detach()
    wrapper = wrap(inner)
    wrapper.register_forward_pre_hook(lambda module, inputs: inputs[0] + 1)
    wrapper.register_forward_hook(lambda module, inputs, result: result - 3)
    model = cgraph.from_torch(wrapper, randn(2, 5), [{0: N}], device="cpu")
    assert set(model.weights) == {"weight", "bias"}
    assert_close(model(x), expected, 1e-5)
    assert_close(cgraph.from_torch(nn.Sequential(wrapper), x, device="cpu")(x), expected, 1e-5)


def test_a_size_looks_like_the_integer_that_it_is_in_a_call():
    def function(x):
        n = x.shape[0]
        tests = isinstance(n, int), isinstance(n, numbers.Integral), type(n) is int, not isinstance(n, torch.SymInt)
        tests += isinstance(n / 2, float), isinstance(n > 1, bool), isinstance(type(n), type)
        return [x * 2 if test else x for test in tests]

    model, module = of_function(function)
    assert_agrees(model, module, randn(3, 8, 5))
    model, module = of_function(lambda x: x * 2 if isinstance(x.shape[2], int) and x.shape[2] > 99 else x)
    assert_agrees(model, module, randn(1, 8, 100))
    model, module = of_function(
        lambda x: x * (window(t) if isinstance(t := x.shape[2], int) else torch.arange(t).cos())
    )
    assert_agrees(model, module, randn(3, 8, 5))


@pytest.mark.parametrize(
    "test", [lambda n: str(n).isdigit(), lambda n: (n > 2) is True, lambda n: torch.compiler.is_exporting()]
)
def test_a_trace_that_differs_from_the_module_is_refused(test):
    with pytest.raises(cgraph.CompileError, match="its trace gives another `output`"):
        cgraph.from_torch(Function(lambda x: x * 2 if test(x.shape[0]) else x), torch.zeros(2, 3), [{0: N}])


def test_a_result_that_rounding_decides_is_not_refused():
    def function(x, norm):
        rest = norm(x).sum(1)
        return rest, rest.sign(), rest.argmax()

    model = cgraph.from_torch(Function(function, norm=nn.LayerNorm(50)), randn(9, 50), device="cpu")
    assert model(randn(9, 50))[0].abs().max() < 1e-4


class Merging(nn.Linear):
    """Adds an adapter to its weight while it is evaluated, as LoRA does."""

    def train(self, mode=True):
        if mode != self.training:
            self.weight.data += -1 if mode else 1
        return super().train(mode)


def test_what_evaluation_mode_does_to_the_weights_is_imported_and_then_undone():
    module, x = Merging(5, 3), randn(2, 5)
    before, model = module.weight.clone(), cgraph.from_torch(module, x, device="cpu")
    assert module.training and torch.equal(module.weight, before)
    assert_agrees(model, module.eval(), x)


def test_a_module_is_compared_however_large_its_example(monkeypatch):
    monkeypatch.setattr("cgraph.compiler.importers.from_torch.agreement._MOST_WORK", 0)
    module = Function(lambda x, layer: layer(x) + torch.compiler.is_exporting(), layer=nn.Linear(3, 3))
    with pytest.raises(cgraph.CompileError, match="its trace gives another `output`"):
        cgraph.from_torch(module, randn(2, 3), device="cpu")


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_weight_that_each_call_works_out_costs_few_calls(monkeypatch):
    module, convolve = nn.utils.weight_norm(nn.Conv1d(8, 8, 1)), mock.Mock(wraps=F.conv1d)
    monkeypatch.setattr(F, "conv1d", convolve)
    cgraph.from_torch(module, randn(2, 8, 5), [{0: N, 2: T}], device="cpu")
    assert convolve.call_count <= 17
