"""`Model.vjp`: gradients of arrays of any library, with no framework."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from cgraph.compiler.gradients.derivative import Sources
from cgraph.compiler.gradients.training import SEED, SEED_LIMIT, Mode
from cgraph.compiler.ir.graph import Graph, Value
from cgraph.compiler.ir.sizes import Dims, all_fixed
from cgraph.compiler.ir.trees import as_padded, with_dims
from cgraph.grammar.diagnostics import counted, quoted
from cgraph.runtime.backends import Backends
from cgraph.runtime.errors import InputError
from cgraph.runtime.inputs.arrays import UNREADABLE, as_array, convert, library_of, like_inputs
from cgraph.runtime.inputs.binding import whole_number
from cgraph.runtime.training.passes import Forward, Passes


class Gradients(NamedTuple):
    """The gradient of each float input, and of each weight that training changes, by name."""

    inputs: dict[str, Any]
    weights: dict[str, Any]


class Differentiator:
    """Runs a model's forward pass, with respect to all its inputs and weights."""

    def __init__(self, parsed: Graph, backends: Backends, training: bool) -> None:
        self._parsed, self._passes = parsed, Passes(parsed, backends, Sources.every(parsed), Mode(training))

    def __call__(self, inputs: Sequence[Any], dims: Dims, seed: int | None) -> tuple[list[Any], "Pullback"]:
        generator = np.random.default_rng(None if seed is None else whole_number("`seed`", seed, 0))
        seeds = [generator.integers(SEED_LIMIT, size=all_fixed(SEED.shape))] if self._passes.has_seed else []
        forward = self._passes.forward([*inputs, *seeds], dims)
        return forward.results, Pullback(self._parsed, self._passes, forward, dims)


class Pullback:
    """The backward pass of one call. It may be called any number of times, and keeps copies of what it needs.

    statistics: in training, the next value of each batch norm's running mean and variance, by the weight's name.
    """

    def __init__(self, parsed: Graph, passes: Passes, forward: Forward, dims: Dims) -> None:
        self._parsed, self._passes, self._saved, self._dims = parsed, passes, forward.saved, dims
        self.statistics: Mapping[str, Any] = forward.statistics

    def __call__(self, /, *cotangents: Any, **named: Any) -> Gradients:
        """The gradients, given those of the float outputs by position or by name. `None` stands for zeros."""
        given, sources = self._by_place(cotangents, named), self._passes.sources
        gradients = iter(self._passes.backward(self._saved, given, self._dims))

        def gradient(source: Value) -> Any:
            if (found := next(gradients)) is not None:
                return found
            return like_inputs(np.zeros(self._shape(source), source.dtype.numpy), [*self._saved, *given.values()])

        inputs = {name: gradient(self._parsed.inputs[name]) for name in sources.inputs}
        return Gradients(inputs, {name: gradient(self._parsed.weights[name]) for name in sources.weights})

    def _by_place(self, positional: Sequence[Any], named: Mapping[str, Any]) -> dict[int, Any]:
        """The cotangents that are not `None`, checked, by the place of their output."""
        outputs = self._parsed.outputs
        floats = [name for name, value in outputs.items() if value.dtype.is_float]
        names = [*outputs] if len(positional) == len(outputs) else floats
        given = {**dict(zip(names, positional)), **named}
        if len(given) != len(positional) + len(named) or not {*floats} <= given.keys() <= {*outputs}:
            found = counted(len(positional), "cotangent") + (f" and {quoted(named)}" if named else "")
            raise InputError(f"the pullback takes a cotangent, or `None`, for each of {quoted(floats)}; found {found}")
        arrays = {}
        for place, (name, output) in enumerate(outputs.items()):
            if name in floats and given[name] is not None:
                try:
                    arrays[place] = array = as_array(given[name], output.dtype)
                    if library_of(array).gpu(array) is None:  # or a back end would call it by a name of its own
                        convert(library_of(array).to_host(array), output.dtype)
                except UNREADABLE as error:
                    raise InputError(f"the cotangent of `{name}` cannot be used: {error}") from None
                if (found_shape := [*arrays[place].shape]) != (shape := [*self._shape(output)]):
                    raise InputError(f"the cotangent of `{name}` must have the shape {shape}, found {found_shape}")
        return arrays

    def _shape(self, value: Value) -> tuple[int, ...]:
        return all_fixed(with_dims(as_padded(value.shape), self._dims))
