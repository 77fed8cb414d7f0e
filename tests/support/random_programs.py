"""Random programs over all the operations.

Hypothesis draws a seed, and a byte for each step, so it can shrink a program that fails by leaving steps out. A step is
a random case, whose operands are earlier results where they can be.
"""

import copy
import math
import warnings

import numpy as np
import torch
import torch.nn.functional as F
from hypothesis import strategies as st

from cgraph.compiler.checker.program import check
from cgraph.compiler.lengths.leaks import expect_no_leaks
from cgraph.compiler.library import OPERATIONS
from cgraph.grammar.diagnostics import Mistake
from cgraph.grammar.text import Source
from support.case_drawing import GENERATORS, Case, Draw, Free, draw_array
from support.cells import CELLS, Layer
from support.noisy_program import Program, Unfit, asking_pytorch
from support.random_cases import UNARY

# A precision, the coarsest rounding under it, and the types that floats are declared in.
_SETTINGS = [(precision, precision, ["f32"]) for precision in ("f64", "f64", "f32", None, "f16", "f16", "bf16")]
_SETTINGS += [(None, "f16", ["f16", "f32", "f64"]), (None, "bf16", ["bf16", "f16", "f32"])]
_ATTEMPTS, _PRIMES = 6, [11, 13, 17, 31, 67, 131]

_FAMILIES = {name: operation.family for name, operation in sorted(OPERATIONS.items())} | {"cell": "Recurrent"}
_EXACT = {name for name, family in _FAMILIES.items() if family in ("Shape", "Sequences")} - {"interpolate"}
_EXACT |= {"relu", "abs", "neg", "minimum", "maximum", "clamp", "where", "floor", "ceil", "round", "cast", "amax"}
_EXACT |= {"embedding", "max_pool1d", "max_pool2d", "max_pool3d", "take_along_dim", "index_select", "index_copy"}
_EXACT |= {"scatter", "sort", "argsort", "topk", "cummax"}
_MARKING = ("with_lengths", "unpack")  # what follows a mark is left to `random_networks`

# Passes and fusion look for a few operations side by side, which a draw from all of them would seldom give.
_LAYERS = ["conv1d", "conv2d", "conv_transpose1d", "linear", "linear", "batch_norm", "batch_norm", "again"]
_MOVES = ["permute", "reshape", "rearrange", "flip", "slice", "slice", "cat", "pad", "expand", "chunk"]
_THEMES = [
    *[[*_FAMILIES, "again"]] * 3,
    [*(name for name, family in _FAMILIES.items() if family != "Pointwise"), "add", "mul", "relu", "where"],
    [*_LAYERS * 3, *_MOVES, "conv3d", "conv_transpose2d", "matmul", "max_pool1d", "relu", "tanh", "add", "mul"],
    [*_LAYERS * 4, *UNARY, *["add", "sub", "mul", "div", "maximum", "where", "prelu", "cast", "glu"] * 2],
    [*["lstm", "gru", "rnn", "linear", "again", "flip"] * 2, "cell", "conv1d", "permute", "rearrange", "add"],
    [*_MOVES * 2, "unsqueeze", "select", "stack", "add", "sum", "softmax", "max_pool1d", "matmul", "linear", "conv1d"],
]


def programs():
    return st.builds(build, st.integers(0, 1 << 64), st.binary(min_size=2, max_size=12))


def build(seed, steps):
    """An operation of "again" repeats the one before: on its result, for like layers in a row, or on its operand."""
    d = Draw(seed)
    theme, (precision, rounding, floats) = d.choice(_THEMES), d.choice(_SETTINGS)
    program, last = Program(precision, rounding), None
    for byte in steps:
        operation = Draw(f"{seed} {byte}").choice(theme)
        for attempt in range(_ATTEMPTS):
            step = _Step(copy.copy(program), floats, operation, f"{seed} {byte} {attempt}", last)
            try:
                with warnings.catch_warnings(action="ignore"):
                    step.take(fresh=attempt == _ATTEMPTS - 1)
            except Unfit:
                continue
            program, last = step.program, step
            break
    return program if last else build(seed + 1, steps)


class _Step(Draw):
    """Draws a case around the tensor that it has been `offered`."""

    def __init__(self, program, floats, operation, seed, last):
        super().__init__(seed)
        self.program, self._floats, self._shaped = program, floats, False
        usable = [tensor for tensor in program.tensors if not tensor.value.double().isinf().any()]
        self.offered = self.choice([usable[-1]] * 3 + [self.choice(usable)]) if usable else None
        self._usable, self.operation, self.case_seed = usable, operation, self.random()
        if operation == "again":
            self.operation, self.case_seed = (last.operation, last.case_seed) if last else ("linear", 0)
            self.offered = self.choice([self.offered, self.offered, last and last.offered])

    def take(self, fresh):
        self.offered = None if fresh else self.offered
        rest = self.getstate()
        self.seed(self.case_seed)
        with asking_pytorch():
            case = self._cell() if self.operation == "cell" else GENERATORS[self.operation](self, self.operation)
        self.setstate(rest)
        main = next((k for k, shape in enumerate(case.shapes) if shape == self._shaped), 0)
        operands = [self._operand(k == main, *rest, case.positive) for k, (_, *rest) in enumerate(case.operands)]
        if self.operation in ("eq", "ne") and any(tensor.twins for tensor, _ in operands):
            raise Unfit  # rounding makes numbers equal, and noise does not
        if "linear" in case.call and self.operation == "interpolate" and operands[0][0].value.isnan().any():
            raise Unfit  # at the first edge, PyTorch reads a neighbour whose weight is 0
        if self.operation.endswith(("fft", "stft")) and operands[0][0].value.isnan().any():
            raise Unfit  # whether it passes through a factor of 0 depends on the algorithm
        is_recurrent, outputs = _FAMILIES[self.operation] == "Recurrent", self.program.outputs
        roundings, kept = 4 if is_recurrent else self.operation not in _EXACT, self.choice([1, 1, None])
        results = self.program.apply(case, operands, self.getrandbits(32), roundings, kept)
        if self.random() < 0.1:
            self.program.outputs = (*outputs, *results)
        if self.operation in _MARKING:
            self.program.tensors = self.program.tensors[:-1]
        if _lets_padding_in(self.program):
            raise Unfit

    def size(self, low=1, high=7):
        awkward = self.choices([None, self.choice(_PRIMES), 0], [90, 9, low <= 1])[0]
        return super().size(low, high) if awkward is None else super().size(awkward, awkward)

    def shape(self, low=1, high=4):
        own, rank = super().shape(low, high), len(self.offered.shape) if self.offered else 0
        return self._offer(min(max(rank, low), high + (high == 4))) or own

    def operand(self, shape):
        return self._offer(len(shape)) or shape

    def _offer(self, rank):
        """Once, the offered tensor's shape at this rank."""
        if self.offered is None or self._shaped is not False:
            return None
        self._shaped = [size for size, _ in _regrouped(self.offered.shape, rank)]
        return [self.choice([Free, Free, Free, int])(size) for size in self._shaped]

    def _cell(self):
        flags = {name: self.flag() for name in (self.choice(["bidirectional", "reverse"]), "batch_first", "initial")}
        *leading, features = self.operand([self.size(), self.size(), self.width()])
        if not (features and leading[flags["batch_first"]]):
            raise Unfit
        layer = Layer(
            self.choice([*CELLS]), self.choice([2, 5, 8]), self.randint(1, 2), features=int(features), **flags
        )
        return layer.case([*leading, layer.features])

    def _operand(self, is_main, dtype, shape, positive):
        """A tensor, and text that fixes the sizes which the case wants fixed."""
        alike = [tensor for tensor in self._usable if tensor.shape == shape]
        others = [None, self.offered, *[self.choice(alike[-3:] or [None])] * 3]
        tensor = self.offered if is_main else self.choice(others)
        if tensor is None:
            tensor = self._new(dtype, shape, positive)
            return tensor, tensor.name
        tensor = self._resized(self._converted(tensor, dtype), shape)
        if positive:
            tensor = self._then(tensor, "abs(a) + 0.25", lambda a: a.abs() + 0.25, roundings=1)
        sizes = [f"size({tensor.name}, {k})" if isinstance(size, Free) else str(size) for k, size in enumerate(shape)]
        return tensor, f"reshape({tensor.name}, [{', '.join(sizes)}])" if int in map(type, shape) else tensor.name

    def _new(self, dtype, shape, positive):
        if math.prod(shape) > 30_000:
            raise Unfit
        array = draw_array(np.random.default_rng(self.getrandbits(32)), dtype, shape, positive)
        if dtype == "f32" and array.size and self.random() < 0.04:
            array.flat[self.randrange(array.size)] = np.nan
        is_weight = self.random() < (0.4 if self.program.inputs else 0.05)
        return self.program.declare(self.choice(self._floats) if dtype == "f32" else dtype, shape, array, is_weight)

    def _converted(self, tensor, dtype):
        promotes = _FAMILIES[self.operation] == "Pointwise" and tensor.kind in ("i32", "i64") and dtype != "bool"
        if tensor.kind == dtype or promotes:
            return tensor
        if dtype == "f32":
            return self._then(tensor, 'cast(a, "float")', torch.Tensor.double)
        if dtype == "bool":
            return self._then(tensor, "a > 0", lambda a: a > 0)
        if tensor.value.isnan().any():
            raise Unfit
        return self._then(tensor, f"cast(a, {dtype})", torch.Tensor.int if dtype == "i32" else torch.Tensor.long)

    def _resized(self, tensor, shape):
        if len(tensor.shape) != len(shape):
            regrouped = _regrouped(tensor.shape, len(shape))
            call = f"reshape(a, [{', '.join(text for _, text in regrouped)}])"
            tensor = self._then(tensor, call, lambda a: a.reshape([size for size, _ in regrouped]))
        for axis, (size, wanted) in enumerate(zip(tensor.shape, shape)):
            if wanted != size:
                tensor = self._cut_or_padded(tensor, axis, size, wanted)
        return tensor

    def _cut_or_padded(self, tensor, axis, size, wanted):
        if wanted > 2 * size + 1:
            raise Unfit
        start = self.randint(0, abs(size - wanted))
        if wanted < size:
            call = f"slice(a, {axis}, {start}, {start + wanted})"
            return self._then(tensor, call, lambda a: a.narrow(axis, start, wanted))
        amounts = [0, 0] * (len(tensor.shape) - 1 - axis) + [start, wanted - size - start]
        return self._then(tensor, f"pad(a, {amounts}, value=1)", lambda a: F.pad(a, amounts, value=1))

    def _then(self, tensor, call, reference, roundings=0):
        case = Case(call, [tensor.shape], reference)
        return self.program.apply(case, [(tensor, tensor.name)], self.getrandbits(32), roundings)[0]


def _lets_padding_in(program):
    """Such a program is refused."""
    try:
        if any(name in program.source for name in _MARKING):
            expect_no_leaks(check(Source(program.source)))
    except Mistake:
        return True
    return False


def _regrouped(shape, rank):
    """Sizes with their texts: the last axes merged, or the longest split."""
    axes = [(size, f"size(a, {k})") for k, size in enumerate(shape)] or [(1, "1")] * rank
    if len(axes) > rank > 0:
        sizes, texts = zip(*axes[rank - 1 :])
        axes[rank - 1 :] = [(math.prod(sizes), " * ".join(texts))]
    while len(axes) < rank:
        size, text = axes[place := axes.index(max(axes))]
        factor = max((k for k in range(1, math.isqrt(size) + 1) if size % k == 0), default=1)
        axes[place : place + 1] = [(factor, str(factor)), (size // factor, f"{text} // {factor}")]
    return axes[:rank]
