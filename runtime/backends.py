"""Gives a graph the back end that a model's settings call for."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from cgraph.compiler.ir.graph import Graph
from cgraph.compiler.ir.types import Array
from cgraph.compiler.kernels.program import Program
from cgraph.compiler.kernels.target import Target
from cgraph.compiler.lowering.lower import lower
from cgraph.grammar.diagnostics import reported
from cgraph.grammar.text import Source
from cgraph.runtime.constants import fold_weights
from cgraph.runtime.cpu import NumpyBackend
from cgraph.runtime.settings import Settings

if TYPE_CHECKING:
    from cgraph.runtime.cuda.backend import CudaBackend


class Backends:
    """Lowers graphs and makes back ends for them, all with one model's weights and settings.

    A model runs several graphs: its own, the push graphs and preludes of its streams, and its checks of lengths.
    """

    def __init__(self, source: Source, weights: Mapping[str, Array], settings: Settings) -> None:
        self.source, self._weights, self._settings = source, weights, settings
        self.target = Target(settings.true_f32, settings.rnn, prefers_cudnn=settings.kernels == "cudnn")
        if settings.gpu is not None:
            from cgraph.runtime.cuda import backend

            self.target = replace(self.target, device=functools.partial(backend.device_of, settings, settings.gpu))

    def lowered(self, graph: Graph) -> Program:
        with reported(self.source):
            return lower(graph, self.target)

    def running(self, graph: Graph, program: Program | None = None, states: int = 0) -> NumpyBackend | CudaBackend:
        """A back end that runs the graph: NumPy's on the CPU, and otherwise CUDA's.

        program: the graph as `lowered`, if that has been done.
        states: how many of the graph's last inputs and outputs are a stream's state.
        """
        constants = fold_weights(graph, self._weights)
        gpu = self._settings.gpu
        if gpu is None:
            return NumpyBackend(graph, constants)
        from cgraph.runtime.cuda.backend import CudaBackend

        program = replace(program or self.lowered(graph), states=states)
        return CudaBackend(program, list(graph.inputs), constants, self._settings, gpu)
