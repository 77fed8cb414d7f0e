"""Gives a graph the back end that a model's settings call for."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeAlias

from cgraph.compiler.ir.graph import Arrays, Graph
from cgraph.compiler.ir.rows import PoolGraph
from cgraph.compiler.ir.types import Array
from cgraph.compiler.kernels.program import Program
from cgraph.compiler.kernels.state_table import StateLayout
from cgraph.compiler.kernels.target import Target
from cgraph.compiler.lowering.lower import lower, lower_for_pool
from cgraph.compiler.stages import Stages, compile_graph
from cgraph.grammar.diagnostics import reported
from cgraph.grammar.text import Source
from cgraph.runtime.constants import fold_weights
from cgraph.runtime.cpu import NumpyBackend
from cgraph.runtime.errors import DeviceError
from cgraph.runtime.settings import Settings
from cgraph.runtime.state_table import NumpyTable, Runner

if TYPE_CHECKING:
    from cgraph.runtime.cuda.backend import CudaBackend
    from cgraph.runtime.cuda.state_table import CudaTable

Table: TypeAlias = "NumpyTable | CudaTable"


class Backends:
    """Lowers graphs and makes back ends for them, all with one model's weights and settings.

    A model runs several graphs: its own, those of its streams and pools, and its checks of lengths.
    """

    def __init__(self, source: Source, weights: Mapping[str, Array], settings: Settings) -> None:
        self.source, self.weights, self._settings = source, weights, settings
        self._uploads: Any = weakref.WeakValueDictionary()  # so that all of its graphs share one copy of a weight
        self.target = Target(settings.true_f32, settings.rnn, prefers_cudnn=settings.kernels == "cudnn")
        if settings.gpu is not None:
            from cgraph.runtime.cuda import backend

            self.target = replace(self.target, device=functools.partial(backend.device_of, settings, settings.gpu))

    def expect_gpu(self) -> None:
        if self._settings.gpu is None:
            raise DeviceError("tuning needs a GPU, but the model is on the CPU")

    def compiled(self, graph: Graph) -> Stages:
        return compile_graph(graph, functools.partial(fold_weights, weights=self.weights))

    def lowered(self, graph: Graph, states: int = 0, trains: bool = False) -> Program:
        with reported(self.source):
            return replace(lower(graph, replace(self.target, takes_pushes=states > 0, trains=trains)), states=states)

    def running(self, graph: Graph, program: Program | None = None, states: int = 0) -> NumpyBackend | CudaBackend:
        """A back end that runs the graph: NumPy's on the CPU, and otherwise CUDA's.

        program: the graph as `lowered`, if that has been done.
        states: how many of the graph's last inputs and outputs are a stream's state.
        """
        return self._running(graph, lambda: program or self.lowered(graph, states), {})

    def training(self, graph: Graph) -> NumpyBackend | CudaBackend:
        """Like `running`, for a forward or a backward pass."""
        return self._running(graph, lambda: self.lowered(graph, trains=True), {})

    def pooling(self, pool_graph: PoolGraph, layout: StateLayout) -> Runner:
        """What runs a pool's graph on states of this layout."""

        def lowered() -> Program:
            with reported(self.source):
                return lower_for_pool(pool_graph, layout, self.target)

        return Runner(pool_graph, layout, self._running(pool_graph.graph, lowered, pool_graph.marks))

    def state_table(self, places: int) -> Table:
        if self._settings.gpu is None:
            return NumpyTable(places)
        from cgraph.runtime.cuda.state_table import CudaTable

        return CudaTable(places, self._settings.gpu)

    def _running(self, graph: Graph, lowered: Callable[[], Program], further: Arrays) -> NumpyBackend | CudaBackend:
        """`further` has any constants that the program has and the graph lacks."""
        constants = {**fold_weights(graph, self.weights), **further}
        gpu = self._settings.gpu
        if gpu is None:
            return NumpyBackend(graph, constants)
        from cgraph.runtime.cuda.backend import CudaBackend

        return CudaBackend(lowered(), list(graph.inputs), constants, self._uploads, self._settings, gpu)
