"""References for gradients: PyTorch's autograd over a random program, and differences of a model's own results."""

import re

import numpy as np
import torch

import cgraph
from support import TOLERANCE, normal, several
from support.noisy_program import Unfit, asking_pytorch

LOOSER = {"cast": 1e-2, "hardsigmoid": 1e-7}
"""By operation. PyTorch rounds an input's gradient where it casts to a half, and its 1/6 is an f32."""
_TWINS, _MOST_SPREAD, _STEP = 6, 0.25, 1e-6


def cotangents_for(results):
    """One for each result, exact at every precision. A result that is no float has `None`."""

    def drawn(seed, result):
        return np.round(normal(*result.shape, seed=seed) * 16) / 16 if "float" in str(result.dtype) else None

    return [drawn(seed, result) for seed, result in enumerate(several(results), 100)]


def gradients_of(model, inputs, cotangents=None, **options):
    """Those of the inputs and of the weights together, by name and in f64."""
    results, pullback = model.vjp(*inputs, **options)
    found = pullback(*(cotangents or cotangents_for(results)))
    return {name: np.asarray(each, float) for name, each in (found.inputs | found.weights).items()}


def gradient_program(model, **options):
    return cgraph.compile_source(model.dump("gradient"), weights=model.weights, device="cpu", **options)


def from_dump(model, inputs, cotangents):
    """What the program that `dump("gradient")` prints gives, in the order of `gradients_of`."""
    return several(gradient_program(model)(*inputs, *(each for each in cotangents if each is not None)))


def assert_same_gradients(found, expected, tolerance, context=""):
    """Each is held to a share of its largest element. One that cancels to nothing is held to a share of the others."""
    assert found.keys() == expected.keys(), context
    floor = max((np.abs(each).max(initial=0) for each in expected.values()), default=0) / 16
    for name, wanted in expected.items():
        assert found[name].shape == wanted.shape, f"`{name}` {context}"
        bound = tolerance * np.abs(wanted).max(initial=floor)
        np.testing.assert_allclose(found[name], wanted, 0, bound, equal_nan=False, err_msg=f"`{name}` {context}")


def assert_slope_agrees(model, inputs, **options):
    """Moves all the inputs and weights of an f64 model a little, and compares the loss's change with its gradients."""
    rng, cotangents = np.random.default_rng(0), cotangents_for(model(*inputs))
    gradients = gradients_of(model, inputs, cotangents, **options)
    moves = {name: rng.standard_normal(each.shape) for name, each in gradients.items()}

    def loss(step):
        def moved(arrays):
            return {name: each + step * moves[name] if name in moves else each for name, each in arrays}

        other = cgraph.compile_source(model.source, weights=moved(model.weights.items()), precision="f64", device="cpu")
        given = moved(zip(model.inputs, inputs))
        results = other.vjp(*given.values(), **options)[0] if options else other(**given)
        return sum((result * g).sum() for result, g in zip(several(results), cotangents) if g is not None)

    terms = [gradients[name] * move for name, move in moves.items()]
    slope, scale = sum(each.sum() for each in terms), sum(np.abs(each).sum() for each in terms)
    assert abs((loss(_STEP) - loss(-_STEP)) / (2 * _STEP) - slope) <= 1e-6 * scale + 1e-8, model.source
    return gradients


class Autograd:
    """PyTorch's gradients of a random program. Those of noisy twins bound the error, as for its results."""

    def __init__(self, program):
        self._program = program
        self.cotangents = cotangents_for([output.value for output in program.outputs])
        with asking_pytorch():
            self.expected, *twins = (self._gradients(seed) for seed in range(_TWINS + 1))
        self._scale = max((np.abs(each).max(initial=1) for each in self.expected.values()), default=1)
        self._spreads = {
            name: max(np.abs(twin[name] - wanted).max(initial=0) for twin in twins)
            for name, wanted in self.expected.items()
        }
        if not all(spread <= _MOST_SPREAD * self._scale < 1000 for spread in self._spreads.values()):
            raise Unfit

    def check(self, found, context=""):
        own = [
            LOOSER.get(word, 0)
            for step in self._program.steps
            for word in re.findall(r"(\w+)\((?:a\)|b?f16)", step.case.call)
        ]
        for name, wanted in self.expected.items():
            bound = 3 * self._spreads[name] + max(TOLERANCE[self._program.rounding], *own, 0) * self._scale
            assert found[name].shape == wanted.shape, f"`{name}` {context}"
            np.testing.assert_allclose(found[name], wanted, 0, bound, equal_nan=False, err_msg=f"`{name}` {context}")

    def _gradients(self, seed):
        """With the seed 0 they are exact. Otherwise neighbouring seeds add opposite noise to each step's results."""
        program, generator = self._program, torch.Generator().manual_seed((seed + 1) // 2)
        made = {result for step in program.steps for result in step.results}
        given = {operand for step in program.steps for operand in step.operands} - made
        values = {each: each.value.clone().requires_grad_(each.kind == "f32") for each in given}
        sources = {each.name: value for each, value in values.items() if value.requires_grad}
        for step in program.steps:
            sources |= step.case.parameters(step.layer)
            for result, value in zip(step.results, step.case.tracked([values[each].clone() for each in step.operands])):
                if not value.isfinite().all():
                    raise Unfit
                if seed and result.kind == "f32":
                    value = (
                        value + torch.randn(value.shape, generator=generator) * step.noise * result.scale * (-1) ** seed
                    )
                values[result] = value
        pairs = [(values[y], torch.tensor(g)) for y, g in zip(program.outputs, self.cotangents) if g is not None]
        loss = sum((y * g).sum() for y, g in pairs) + sum(each.sum() * 0 for each in sources.values())
        if not sources:
            raise Unfit
        return {name: each.numpy() for name, each in zip(sources, torch.autograd.grad(loss, [*sources.values()]))}
