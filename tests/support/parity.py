"""Takes a snippet of PyTorch by all three routes: `from_torch`, and a file from each of PyTorch's ONNX exporters.

A snippet is a function of one tensor [N, 8, T]. A module in `snippets/` adds its own with `snippet` or `snippets`.
"""

import contextlib
import importlib
import io
import logging
import pkgutil
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from torch.export import Dim
from torch.utils._pytree import tree_leaves
from twins import lively

import cgraph
from cgraph.compiler.importers.from_torch.ties import StableOrder
from support import assert_close, several
from support.onnx_models import by_runtime, exported

ROUTES = ["from_torch", "legacy", "dynamo"]
SNIPPETS = {}
TRACED, OTHERS = (2, 8, 24), [(3, 8, 13), (1, 8, 37)]
_TOLERANCE = 3e-5


class ExporterFault(Exception):
    """An exporter failed, or wrote a file on which ONNX Runtime does not give PyTorch's results."""


@dataclass(frozen=True)
class Snippet:
    """`function` takes the input, and then a layer from each of `makers`. A link of a `chain` keeps the shape."""

    function: object
    makers: tuple = ()
    chains: bool = False

    def module(self):
        return lively(_Module(self.function, [make() for make in self.makers])).eval()


class _Module(nn.Module):
    def __init__(self, function, layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return tuple(tree_leaves(self.function(x, *self.layers)))


def snippet(*makers, chains=False):
    def register(function):
        snippets(*makers, chains=chains, **{function.__name__: function})
        return function

    return register


def snippets(*makers, chains=False, **functions):
    assert not functions.keys() & SNIPPETS.keys()
    SNIPPETS.update({name: Snippet(function, makers, chains) for name, function in functions.items()})


def load_snippets():
    package = importlib.import_module("support.snippets")
    for module in pkgutil.iter_modules(package.__path__, "support.snippets."):
        importlib.import_module(module.name)
    return SNIPPETS


def chain(names):
    """Those snippets one after another."""
    links = [SNIPPETS[name] for name in names]

    def function(x, *layers):
        supply = iter(layers)
        for link in links:
            x = link.function(x, *(next(supply) for _ in link.makers))
        return x

    return Snippet(function, tuple(make for link in links for make in link.makers))


@torch.no_grad()
def is_steady(snippet):
    """Whether a change in the last digits of the input leaves the results alone, which a step near an element won't."""
    module = snippet.module()
    for x in map(_input, (TRACED, *OTHERS)):
        (y,), noise = module(x.clone()), x.flip(1, 2).sign() * 3e-6
        if not all(((module(x + change)[0] - y).abs() <= 1e-4 * y.abs().max()).all() for change in (noise, -noise)):
            return False
    return True


def check(snippet, route, device="cpu"):
    """Holds the imported model to PyTorch, at every size unless the exporter's file is wrong there. Gives the model."""
    module, options = snippet.module(), {"device": device, "precision": "f32"}
    example, *others = (_input(shape) for shape in (TRACED, *OTHERS))
    with torch.no_grad(), StableOrder():
        trials = [(x.numpy(), [each.numpy() for each in module(x.clone())]) for x in (example, *others)]
    if route == "from_torch":
        model, is_frozen = cgraph.from_torch(module, example, [{0: Dim("N"), 2: Dim("T")}], **options), False
    else:
        file = _exported(module, example, route)
        agreed = [_runtime_agrees(file, x, expected) for x, expected in trials]
        if not agreed[0]:
            raise ExporterFault("ONNX Runtime does not give PyTorch's results on the file")
        model, is_frozen = cgraph.compile(file, **options), not all(agreed)
    for x, expected in trials[: 1 if is_frozen else None]:
        _compare(several(model(x)), expected, f"{route} at {x.shape}:\n{model.source}")
    if is_frozen:
        raise ExporterFault("ONNX Runtime gives PyTorch's results only at the traced size, as cgraph does")
    return model


def _input(shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def _compare(results, expected, context=""):
    for result, wanted in zip(results, expected, strict=True):
        assert result.dtype == wanted.dtype, context
        assert_close(result, wanted, _TOLERANCE if wanted.dtype.kind == "f" else 0, context)


def _exported(module, example, route):
    axes = {0: Dim.DYNAMIC, 2: Dim.DYNAMIC} if route == "dynamo" else {0: "N", 2: "T"}
    logging.disable(logging.CRITICAL)
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            return exported(module, [example.clone()], [axes], route == "dynamo")
    except Exception as error:
        raise ExporterFault(f"the exporter fails: {str(error.__cause__ or error)[:150]}") from error
    finally:
        logging.disable(logging.NOTSET)


def _runtime_agrees(file, x, expected):
    try:
        _compare([*map(np.asarray, by_runtime(file, x))], expected)
    except Exception:  # ONNX Runtime has many kinds, with no base of their own
        return False
    return True
