"""A program that grows a case at a time, with what PyTorch gives for each result in float64.

Twins of each result carry noise as large as the rounding at the program's precision. A case that magnifies the noise,
as `floor` does near an integer, is unfit. What is left of the noise bounds the error of the outputs.
"""

from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch

from support import TOLERANCE, several
from support.case_drawing import type_text

_NOISE = {"f64": 1e-14, "f32": 5e-7, None: 2.5e-4, "f16": 2.5e-4, "bf16": 2e-3}
_MOST_NOISE = {"f64": 1e-11, "f32": 5e-5, None: 1e-2, "f16": 1e-2, "bf16": 4e-2}
_PAIRS_OF_TWINS, _MOST_ELEMENTS, _LARGEST = 3, 30_000, 256
_KINDS = {torch.bool: "bool", torch.int32: "i32", torch.int64: "i64", torch.float64: "f32"}


class Unfit(Exception):
    """A case cannot follow, or would make a comparison that says nothing."""


@contextmanager
def asking_pytorch():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    except (RuntimeError, ValueError, IndexError, ZeroDivisionError) as refusal:
        raise Unfit from refusal
    finally:
        torch.set_default_dtype(torch.float32)


@dataclass(frozen=True, eq=False)
class Tensor:
    """With no noise in it, it has no `twins`."""

    name: str
    value: torch.Tensor
    twins: tuple = ()

    @property
    def shape(self):
        return [*self.value.shape]

    @property
    def kind(self):
        """Its element type, with "f32" for any float."""
        return _KINDS[self.value.dtype]

    @property
    def scale(self):
        return max(_largest(self.value), 1)

    @property
    def noise(self):
        return max((_largest(twin.double() - self.value.double()) for twin in self.twins), default=0)


@dataclass(frozen=True)
class Step:
    """A case as it was applied. `noise` is the rounding of its results, as a share of the largest."""

    case: object
    layer: str
    operands: list
    results: list
    noise: float


@dataclass(repr=False)
class Program:
    """`rounding` is the coarsest precision in it. Fields are replaced and never changed, so a copy can try a case."""

    precision: str | None
    rounding: str | None
    definitions: tuple = ()
    inputs: dict = field(default_factory=dict)
    weights: dict = field(default_factory=dict)
    lines: tuple = ()
    tensors: tuple = ()
    outputs: tuple = ()
    steps: tuple = ()

    def __repr__(self):
        return f"at precision={self.precision}, on {[[*array.shape] for array in self.arrays]}:\n{self.source}"

    def _repr_pretty_(self, printer, cycle):
        """Hypothesis would print the fields."""
        printer.text(repr(self))

    @property
    def arrays(self):
        return [*self.inputs.values()]

    @property
    def source(self):
        head = f"graph g({', '.join(self.inputs)}) -> ({', '.join(each.name for each in self.outputs)}) {{"
        return "".join(dict.fromkeys(self.definitions)) + "\n  ".join([head, *self.lines]) + "\n}\n"

    def check(self, results, context=""):
        for result, output in zip(several(results), self.outputs, strict=True):
            wanted, where, is_float = output.value.numpy(), f"`{output.name}` {context}", output.kind == "f32"
            assert result.shape == wanted.shape, where
            assert "float" in result.dtype.name if is_float else result.dtype == wanted.dtype, where
            bound = (3 * output.noise + TOLERANCE[self.rounding] * output.scale / 2) * is_float
            np.testing.assert_allclose(result.astype(float), wanted, 0, bound, err_msg=where)

    def declare(self, dtype, shape, array, is_weight):
        name = f"{'w' if is_weight else 'x'}{len(self.tensors)}"
        if is_weight:
            self.lines += (f"weight {name}: {type_text(dtype, map(int, shape))}",)
            self.weights = self.weights | {name: array}
        else:
            self.inputs = self.inputs | {f"{name}: {type_text(dtype, shape)}": array}
        self.tensors += (Tensor(name, torch.from_numpy(array)),)
        return self.tensors[-1]

    def apply(self, case, operands, seed, roundings=1, kept=None):
        """`operands` are tensors, each with its text. The results beyond the first `kept` are discarded."""
        layer, generator = f"l{len(self.lines)}", torch.Generator().manual_seed(seed)
        self.definitions += (case.definitions,)
        with asking_pytorch():
            self.weights = self.weights | case.draw_weights(layer, seed)
            values = case.expected([tensor.value for tensor, _ in operands])[:kept]
            if len(values) != (kept or case.results) or any(value.numel() > _MOST_ELEMENTS for value in values):
                raise Unfit
            runs = [values] * 2 * _PAIRS_OF_TWINS * bool(roundings)
            if any(tensor.twins for tensor, _ in operands):
                twins = (tensor.twins or [tensor.value] * 2 * _PAIRS_OF_TWINS for tensor, _ in operands)
                runs = [*map(case.expected, zip(*twins))]
        results = []
        for k, value in enumerate(values):
            twins = _with_noise([run[k] for run in runs], roundings * _NOISE[self.rounding], generator)
            results.append(self._admitted(Tensor(f"v{len(self.lines)}{f'_{k}' * bool(k)}", value, twins)))
        names = [result.name for result in results] + ["_"] * (case.results - len(results))
        bound = "".join(f"{name} = {text}  " for name, (_, text) in zip("abcd", operands))
        self.lines += (f"{bound}{', '.join(names)} = " + case.call.replace('name="l"', f'name="{layer}"'),)
        used = [tensor for tensor, _ in operands]
        self.outputs = (*(tensor for tensor in self.outputs if tensor not in used), *results)
        self.tensors += (*results[::-1],)
        self.steps += (Step(case, layer, used, results, roundings * _NOISE[self.rounding]),)
        return results

    def _admitted(self, tensor):
        most = _MOST_NOISE[self.rounding] * tensor.scale * (tensor.kind == "f32")
        value = tensor.value.double()
        if any(twin.shape != value.shape or not twin.double().allclose(value, 0, most, True) for twin in tensor.twins):
            raise Unfit
        if tensor.scale > _LARGEST or (~value.isfinite()).sum() > value.numel() / 4:
            raise Unfit
        return tensor


def _with_noise(twins, size, generator):
    """Neighbours get opposite noise, and the first pair's is no less than a rounding. So one crosses any near step."""
    if not (size and twins[0].is_floating_point()):
        return (*twins,)
    noises = torch.randn([len(twins) // 2, *twins[0].shape], generator=generator) * size * max(_largest(twins[0]), 1)
    noises[0] = noises[0].abs().maximum(2 * size * twins[0].nan_to_num(0, 0, 0).abs()).copysign(noises[0])
    return (*(twin + noises[k // 2] * (-1) ** k for k, twin in enumerate(twins)),)


def _largest(tensor):
    return float(tensor.double().nan_to_num(0, 0, 0).abs().max()) if tensor.numel() else 0
