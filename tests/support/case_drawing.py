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
    """`call` uses the inputs `a`, `b`, ... and `reference` takes them in order. A layer is named `l`.

    Its weights are the reference's, unless it has `weights`. `definitions` is source text that the call needs.
    """

    call: str
    shapes: list
    reference: object
    results: int = 1
    types: dict = field(default_factory=dict)
    positive: bool = False
    weights: dict = field(default_factory=dict)
    definitions: str = ""

    @property
    def operands(self):
        """The name, element type and shape of each."""
        return [(name, self.types.get(name, "f32"), shape) for name, shape in zip("abcd", self.shapes)]

    @property
    def source(self):
        inputs = ", ".join(f"{name}: {type_text(dtype, shape)}" for name, dtype, shape in self.operands)
        outputs = ", ".join(f"y{k}" for k in range(self.results))
        return f"{self.definitions}graph g({inputs}) -> ({outputs}) {{ {outputs} = {self.call} }}"

    def prepare(self, precision, device, seed=0):
        """The model, its inputs and the expected results. Inputs and weights are exact at every precision."""
        generator, weights = np.random.default_rng(seed), self.draw_weights("l", seed)
        inputs = [draw_array(generator, dtype, shape, self.positive) for _, dtype, shape in self.operands]
        model = cgraph.compile_source(self.source, weights=weights, precision=precision, device=device)
        return model, inputs, [tensor.numpy() for tensor in self.expected(map(torch.from_numpy, inputs))]

    def draw_weights(self, layer, seed):
        """The reference keeps them."""
        own = lively(self.reference.double(), seed).state_dict() if isinstance(self.reference, nn.Module) else {}
        drawn = {name: each.copy_(torch.from_numpy(_coarse(each.numpy()))) for name, each in own.items()}
        return {f"{layer}.{name}": tensor for name, tensor in (drawn | self.weights).items()}

    def parameters(self, layer):
        """The reference's own tensors that training would change, by their names in the program."""
        owner = self.reference.layer if isinstance(self.reference, Wrapped) else self.reference
        own = dict(owner.named_parameters()) if isinstance(owner, nn.Module) else {}
        return {f"{layer}.{name}": tensor.requires_grad_() for name, tensor in (own | self.weights).items()}

    @torch.no_grad()
    def expected(self, tensors):
        return self.tracked(tensors)

    def tracked(self, tensors):
        """The results, through which PyTorch can differentiate."""
        return _flatten(self.reference(*tensors))


def type_text(dtype, shape):
    return f"{dtype}[{', '.join(f'S{n}' if isinstance(n, Free) else str(n) for n in shape)}]"


def draw_array(generator, dtype, shape, positive=False):
    """Floats come as f64."""
    values, dtype = 2 * generator.standard_normal(shape), DType(dtype)
    values = np.abs(values) + 0.25 if positive else values
    if dtype.is_float:
        return _coarse(values)
    return np.asarray(values > 0 if dtype == "bool" else 4 * values).astype(dtype.numpy)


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

    def operand(self, shape):
        """That of the main operand. Within a program, it is that of some earlier result of the same rank."""
        return shape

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
