"""A call of one operation with its meaning in PyTorch, and the means to draw such calls at random."""

import json
import random
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import nn
from twins import lively

import cgraph
from cgraph.compiler.ir.types import DType

GENERATORS = {}


class Free(int):
    """A size that the program knows only by name."""


@dataclass
class Case:
    """`call` uses the inputs `a`, `b`, ... and `reference` takes them in order. A layer is named `l`."""

    call: str
    shapes: list
    reference: object
    results: int = 1
    types: dict = field(default_factory=dict)
    positive: bool = False

    @property
    def source(self):
        shapes = [", ".join(f"S{n}" if isinstance(n, Free) else str(n) for n in shape) for shape in self.shapes]
        inputs = ", ".join(f"{name}: {self.types.get(name, 'f32')}[{shape}]" for name, shape in zip("abcd", shapes))
        outputs = ", ".join(f"y{k}" for k in range(self.results))
        return f"graph g({inputs}) -> ({outputs}) {{ {outputs} = {self.call} }}"

    def prepare(self, precision, device, seed=0):
        """The model, its inputs and the expected results. Inputs and weights are exact at every precision."""
        generator, inputs, weights = np.random.default_rng(seed), [], {}
        for name, shape in zip("abcd", self.shapes):
            values, dtype = 2 * generator.standard_normal(shape), DType(self.types.get(name, "f64"))
            values = np.abs(values) + 0.25 if self.positive else values
            values = values > 0 if dtype == "bool" else _coarse(values) if dtype.is_float else 4 * values
            inputs.append(np.asarray(values).astype(dtype.numpy))
        if isinstance(self.reference, nn.Module):
            for name, tensor in lively(self.reference.double(), seed).state_dict().items():
                weights[f"l.{name}"] = tensor.copy_(torch.from_numpy(_coarse(tensor.numpy())))
        with torch.no_grad():
            expected = self.reference(*map(torch.from_numpy, inputs))
        model = cgraph.compile_source(self.source, weights=weights, precision=precision, device=device)
        return model, inputs, [tensor.numpy() for tensor in _flatten(expected)]


def _coarse(values):
    return np.asarray(values).astype(DType.BF16.numpy).astype(np.float16).astype(np.float64)


def _flatten(results):
    return [results] if isinstance(results, torch.Tensor) else [t for part in results for t in _flatten(part)]


class Wrapped(nn.Module):
    """A layer, under its own weight names, with something done around it."""

    def __init__(self, layer, forward):
        super().__init__()
        self.layer, self.forward = layer, forward

    def state_dict(self):
        return self.layer.state_dict()


class Draw(random.Random):
    def flag(self):
        return self.random() < 0.5

    def size(self, low=1, high=7):
        size = self.randint(low, high)
        return Free(size) if self.flag() else size

    def width(self):
        """Aligned and awkward numbers of channels take different kernels."""
        return self.choice([1, 2, 3, 5, 8, 12, 16])

    def shape(self, low=1, high=4):
        return [self.choice([self.size(), self.width()]) for _ in range(self.randint(low, high))]

    def ints(self, count, low, high):
        return [self.randint(low, high) for _ in range(count)]

    def axis(self, shape):
        return self.randrange(-len(shape), len(shape))

    def broadcasting(self, count):
        shape = self.shape()
        smaller = ([1 if self.flag() else n for n in shape][self.randint(0, len(shape)) :] for _ in range(count - 1))
        return self.sample([shape, *smaller], count)


def cases(operation, count, series=""):
    return [GENERATORS[operation](Draw(f"{operation} {series} {seed}"), operation) for seed in range(count)]


def generates(*names):
    def register(function):
        GENERATORS.update(dict.fromkeys(names, function))
        return function

    return register


def ranks(name):
    return [f"{name}{axes}d" for axes in (1, 2, 3)]


def written(operation, *arguments, **keywords):
    texts = [*arguments, *(f"{key}={json.dumps(value).replace('null', 'none')}" for key, value in keywords.items())]
    return f"{operation}({', '.join(texts)})"
