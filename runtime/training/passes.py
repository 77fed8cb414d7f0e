"""Runs the forward and the backward pass of a program on a model's back end."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from cgraph.compiler.forks import delays_forks
from cgraph.compiler.gradients.derivative import Derivative, Sources
from cgraph.compiler.gradients.training import Mode
from cgraph.compiler.gradients.two_passes import TwoPasses
from cgraph.compiler.ir.graph import Graph
from cgraph.compiler.ir.sizes import Dims
from cgraph.grammar.diagnostics import reported
from cgraph.runtime.backends import Backends
from cgraph.runtime.caches.memory import Lru

_REMEMBERED_BACKWARDS = 8


class Forward(NamedTuple):
    """What a forward pass gives: the program's results, the next running statistics by name, and the saved arrays."""

    results: list[Any]
    statistics: dict[str, Any]
    saved: list[Any]


class Passes:
    """A program's two passes, ready to run. The arguments are those of `Derivative` and `TwoPasses`.

    has_seed, weights: whether the forward pass takes a seed after the program's inputs, and the weights after that.
    moved: the running statistics that it gives new values for.
    varying: the places of the results from which a gradient flows.
    """

    @delays_forks
    def __init__(self, parsed: Graph, backends: Backends, sources: Sources, mode: Mode, live: bool = False) -> None:
        with reported(backends.source):
            self._derivative = Derivative(parsed, sources, mode)
            self.graphs = TwoPasses(self._derivative, live)
        self.sources, self.has_seed, self.moved = sources, self._derivative.has_seed, self._derivative.moved
        self.weights, self.varying = self.graphs.weights, self.graphs.varying
        self._backends, self._forward = backends, backends.training(self.graphs.forward)
        self._backwards: Lru[tuple[list[int], Any]] = Lru(_REMEMBERED_BACKWARDS)

    def forward(self, inputs: Sequence[Any], dims: Dims) -> Forward:
        outputs, count = self._forward.run(inputs, dims), self._derivative.results
        saved = [*map([*inputs, *outputs].__getitem__, self.graphs.saved)]
        return Forward(outputs[:count], dict(zip(self.moved, outputs[count:])), saved)

    def backward(self, saved: Sequence[Any], cotangents: Mapping[int, Any], dims: Dims) -> list[Any | None]:
        """The gradient of each source, from the cotangents of some results by place. It is `None` where none flows."""
        given = tuple(place for place in self.varying if place in cotangents)
        places, backend = self._backwards.get(given, lambda: self._compiled(given))
        found = dict(zip(places, backend.run([*saved, *map(cotangents.get, given)], dims) if places else ()))
        return [found.get(place) for place in range(len(self.sources.inputs) + len(self.sources.weights))]

    @delays_forks
    def _compiled(self, outputs: Sequence[int]) -> tuple[list[int], Any]:
        with reported(self._backends.source):
            graph = self.graphs.backward(outputs)
        return [*map(int, graph.outputs)], self._backends.training(graph) if graph.outputs else None
