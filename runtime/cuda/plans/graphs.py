"""Builds, caches and runs the plans of operation graphs.

An engine that compiles its kernel at run time takes most of a second. Where a graph's sizes vary, such an engine is
built through cuDNN's kernel cache, so that other shapes reuse the kernel. The first number of a setting says so.
"""

import contextlib
import json
import threading
from collections.abc import Iterable, Iterator
from dataclasses import field
from typing import Any

import cupy
import numpy as np

from cgraph.compiler.ir.sizes import Dims, fixed
from cgraph.compiler.ir.trees import symbols_in, with_dims
from cgraph.compiler.kernels.cudnn_graph import CudnnGraph
from cgraph.compiler.kernels.program import Alternative
from cgraph.grammar.frozen import frozen
from cgraph.runtime.caches.cache import Stale, fingerprint
from cgraph.runtime.caches.tuning import Setting, nearby
from cgraph.runtime.cuda.device import cudnn
from cgraph.runtime.cuda.device.memory import Memory, copy_async
from cgraph.runtime.cuda.device.refusals import Refused
from cgraph.runtime.cuda.plans.frontend import compiles_at_run_time, describe, engine_at, failures, refusing
from cgraph.runtime.cuda.plans.plan import Launch, Plan, PlanContext
from cgraph.runtime.cuda.plans.step_planner import Request, Search, StepPlanner

_TUNED, _TUNED_IN_A_DETOUR = (12, 2), (2, 0)  # how many precompiled engines are tried, and how many that compile


@frozen
class _Built:
    """A frontend graph with one engine built, that engine's name, and the bytes of workspace that it needs."""

    graph: Any
    engine: str
    workspace: int
    lock: threading.Lock = field(default_factory=threading.Lock)  # the frontend's graph has state of its own


class GraphPlan(Plan):
    """One execution of a cuDNN operation graph."""

    def __init__(self, step: CudnnGraph, dims: Dims, context: PlanContext, setting: Setting | None) -> None:
        builder = GraphBuilder(step, dims, context)
        self._views = (*builder.step.inputs, builder.step.output)
        self._built = builder.cached(setting)
        self.engine, self.workspace = self._built.engine, self._built.workspace
        self.buffers = [view.buffer for view in self._views]

    def launch(self, at: Launch) -> None:
        addresses = {uid: at.address(view) for uid, view in enumerate(self._views, start=1)}
        with self._built.lock, refusing():
            self._built.graph.execute(addresses, at.workspace, handle=at.handle.cudnn)


class GraphBuilder:
    """Finds and builds a cuDNN engine for one graph at one shape."""

    def __init__(self, step: CudnnGraph, dims: Dims, context: PlanContext) -> None:
        self._symbolic, self.step, self._context = step, with_dims(step, dims), context.for_cudnn()
        self._sizes = tuple(dims[name] for name in symbols_in(step))

    def cached(self, setting: Setting | None) -> _Built:
        """The engine of a setting, or else cuDNN's best, through the cache. That keeps refusals too."""

        def build() -> tuple[_Built | str, bytes | None]:
            try:
                built = self._build(setting) if setting else self._build_untuned()
            except Refused as reason:
                return str(reason), json.dumps({"refused": str(reason)}).encode() if reason.lasting else None
            header = json.dumps({"engine": built.engine, "workspace": built.workspace}).encode()
            return built, header + b"\n" + built.graph.serialize(as_bytes=True)

        key = fingerprint(self.step, self._context.limits, setting)
        built = self._context.cache.get("plans", key, build, self._load)
        if isinstance(built, str):
            raise Refused(built)
        return built

    def settings(self) -> Iterator[tuple[Setting, bool]]:
        """Every engine in cuDNN's order, and whether it compiles at run time. Some may refuse to build."""
        for shared, graph, index in self._engines():
            yield (int(shared), *engine_at(graph, index)), compiles_at_run_time(graph, index)

    def _load(self, stored: bytes) -> _Built | str:
        text, _, blob = stored.partition(b"\n")
        header, handle = json.loads(text), self._context.handle.cudnn
        if "refused" in header:
            return str(header["refused"])
        try:
            graph = cudnn.pygraph(handle=handle)
            graph.deserialize(handle, blob, run_warmup=False)
        except failures():
            raise Stale from None
        return _Built(graph, **header)

    def _build(self, setting: Setting) -> _Built:
        shared = bool(setting[0])
        return self._first_built([(shared, self._describe(shared, setting[1:]), 0)])[0]

    def _build_untuned(self) -> _Built:
        """Build cuDNN's best engine. Its heuristics are slow to ask, so an answer serves nearby shapes too."""
        limits = self._context.limits
        key = f"the heuristics' answers for {fingerprint(self._symbolic, limits)}"
        answers = self._context.cache.in_memory("plans", key, dict[tuple[int, ...], Setting])
        if not limits.deterministic and (shape := nearby(list(answers), self._sizes)):
            with contextlib.suppress(Refused):
                return self._build(answers[shape])
        built, setting = self._first_built(self._engines())
        if nearby(list(answers), self._sizes) is None:
            answers[self._sizes] = setting
        return built

    def _first_built(self, engines: Iterable[tuple[bool, Any, int]]) -> tuple[_Built, Setting]:
        """Build the first of the engines that builds and is acceptable, and give its setting too."""
        last = Refused("no engine is admissible")
        for shared, graph, index in engines:
            try:
                if compiles_at_run_time(graph, index):
                    self._kernel_cache().build(graph, index, shared)
                else:
                    with refusing():
                        graph.build_plan_at_index(index)
                return self._accepted(graph, index), (int(shared), *engine_at(graph, index))
            except Refused as reason:
                last = reason if last.lasting else last
        raise last

    def _accepted(self, graph: Any, index: int) -> _Built:
        """An engine that has been built. Raises `Refused` if it needs too much workspace, or loses NaN."""
        built = _Built(graph, str(graph.get_plan_name_at_index(index)), int(graph.get_workspace_size()))
        limit = self._context.limits.workspace
        if limit is not None and built.workspace > limit:
            raise Refused(f"it needs {built.workspace:,} bytes of workspace, over the `workspace_limit`")
        if not self._keeps_nan(built, compiles_at_run_time(graph, index)):
            raise Refused("its engines turn NaN into 0")
        return built

    def _keeps_nan(self, built: _Built, compiled: bool) -> bool:
        """Whether an engine passes NaN on. The relu of some turns it into 0, and cuDNN's notes do not say which."""
        kinds = [operation.kind for operation in self.step.operations]
        if "relu" not in kinds:
            return True
        # Behind a plain matrix product, an engine may keep NaN at one size and lose it at another.
        if kinds[0] == "matmul" or all(size == 1 for size in self.step.inputs[1].shape[2:]):
            return bool(self._try_nan(built))
        key = f"whether {built.engine} keeps NaN in {kinds} of {self.step.output.dtype}"
        return compiled or bool(
            self._context.cache.get("plans", key, lambda: (nan := self._try_nan(built), nan), bytes)
        )

    def _try_nan(self, built: _Built) -> bytes:
        """Run an engine on nothing but NaN, and give the first element of the result if that is NaN too."""
        runtime, handle, output = cupy.cuda.runtime, self._context.handle, self.step.output
        sizes = (max(fixed(view.bytes) for view in self.step.inputs), fixed(output.bytes), built.workspace)
        nans, result, workspace = map(Memory, sizes)
        first = np.zeros(1, output.dtype.numpy)
        runtime.memsetAsync(nans.address, 0xFF, nans.size, handle.stream)
        runtime.memsetAsync(result.address, 0, first.nbytes, handle.stream)
        addresses = [nans.address] * len(self.step.inputs) + [result.address]
        with refusing():
            built.graph.execute(dict(enumerate(addresses, start=1)), workspace.address, handle=handle.cudnn)
        copy_async(first.ctypes.data, result.address, first.nbytes, handle.stream)
        runtime.streamSynchronize(handle.stream)
        return first[np.isnan(first)].tobytes()

    def _engines(self) -> Iterator[tuple[bool, Any, int]]:
        """Each engine in the order to try: whether it uses the kernel cache, its graph, and its index there."""
        plain, postponed = self._describe(shared=False), list[tuple[bool, Any, int]]()
        for index in range(plain.get_execution_plan_count()):
            if not (self._sizes and compiles_at_run_time(plain, index)):
                yield False, plain, index
                continue
            if not postponed:
                with contextlib.suppress(Refused):
                    shared = self._describe(shared=True)
                    yield from ((True, shared, k) for k in range(shared.get_execution_plan_count()))
            postponed.append((False, plain, index))
        yield from postponed

    def _describe(self, shared: bool, engine: Setting | None = None) -> Any:
        kernels = {"kernel_cache": self._kernel_cache().kernels} if shared else {}
        return describe(self.step, self._context.limits, engine, handle=self._context.handle.cudnn, **kernels)

    def _kernel_cache(self) -> "_KernelCache":
        key = f"cuDNN's kernels for {fingerprint(self._symbolic)}"
        return self._context.cache.in_memory("kernels", key, lambda: _KernelCache(self._context, key))


class _KernelCache:
    """The kernels that cuDNN has compiled for one graph, at any shape."""

    def __init__(self, context: PlanContext, key: str) -> None:
        self._cache, self._key, self._lock = context.cache, key, threading.Lock()
        self.kernels = cudnn.create_kernel_cache()
        self._broken: dict[tuple[bool, Setting], str] = {}
        self._saved = self._cache.read("kernels", key)
        if self._saved:
            try:
                self.kernels.deserialize(self._saved.decode())
            except failures():
                self.kernels = cudnn.create_kernel_cache()

    def build(self, graph: Any, index: int, shared: bool) -> None:
        """Compile an engine's kernel. One that did not compile at one shape is not tried at the next."""
        engine = (shared, engine_at(graph, index))
        with self._lock:
            if engine in self._broken:
                raise Refused(self._broken[engine])
            try:
                with refusing():
                    graph.build_plan_at_index(index)
            except Refused as reason:
                if "COMPILATION_FAILED" in str(reason):
                    self._broken[engine] = str(reason)
                raise
            if shared and (contents := self.kernels.serialize().encode()) != self._saved:  # `size` needs cuDNN 9.27
                self._saved = contents
                self._cache.write("kernels", self._key, contents)


class GraphPlanner(StepPlanner[CudnnGraph]):
    """Plans cuDNN operation graphs. A setting is an engine with its knobs."""

    def plan(self, step: CudnnGraph, request: Request) -> list[Plan]:
        return [GraphPlan(step, request.dims, request.context, request.setting)]

    def searches(
        self, step: CudnnGraph, alternative: Alternative, untuned: Alternative, dims: Dims, context: PlanContext
    ) -> list[Search]:
        try:
            engines = dict.fromkeys(GraphBuilder(step, dims, context).settings())
        except Refused:
            return []
        precompiled, compiling = _TUNED_IN_A_DETOUR if alternative.detour else _TUNED
        return [
            Search([setting for setting, compiles in engines if not compiles], precompiled),
            Search([setting for setting, compiles in engines if compiles], compiling),
        ]
