"""Chooses how each kernel of a program runs at a shape."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import cupy

from cgraph.compiler.ir.sizes import Dims, evaluate
from cgraph.compiler.ir.trees import symbols_in, with_dims
from cgraph.compiler.lowering.listing import describe
from cgraph.compiler.lowering.program import (
    CudaKernel,
    CudnnGraph,
    CudnnRnn,
    Kernel,
    Loop,
    Program,
    Resident,
    Step,
    Tiled,
)
from cgraph.compiler.threads import in_threads
from cgraph.runtime.caches.cache import Cache, fingerprint
from cgraph.runtime.caches.winners import Candidate, Setting, Winners, winners_of
from cgraph.runtime.cuda.generated import KernelPlan
from cgraph.runtime.cuda.graphs import GraphPlan
from cgraph.runtime.cuda.handles import lease_handle
from cgraph.runtime.cuda.heuristics import ranked
from cgraph.runtime.cuda.loop import LoopPlan
from cgraph.runtime.cuda.memory import ConstantStore
from cgraph.runtime.cuda.plan import Plan, Refused, Workshop
from cgraph.runtime.cuda.resident import ResidentPlan
from cgraph.runtime.cuda.rnn import RnnPlan
from cgraph.runtime.cuda.schedule import Schedule
from cgraph.runtime.cuda.tiled import TiledPlan
from cgraph.runtime.errors import DeviceError
from cgraph.runtime.explain import Choice
from cgraph.runtime.settings import Limits

Job = TypeVar("Job")
Result = TypeVar("Result")
Planned = tuple[Choice, list[Plan]]
_MAX_THREADS = 4


@dataclass(frozen=True)
class _Record:
    kernel: Kernel  # keeps its `id` taken
    key: str
    symbols: list[str]
    winners: Winners


class Planner:
    def __init__(self, program: Program, limits: Limits, gpu: int, cache: Cache, constants: ConstantStore) -> None:
        self.program, self.gpu, self.constants, self._limits, self._cache = program, gpu, constants, limits, cache
        self._has_planned = False
        self._records: dict[int, _Record] = {}

    def schedule(self, dims: Dims) -> Schedule:
        def choose(kernel: Kernel, workshop: Workshop) -> Planned:
            return self._choose(kernel, dims, workshop, self.constants)

        if self._has_planned:  # with the compiling done, threads would only contend for the interpreter
            with lease_handle(self.gpu) as handle:
                chosen = [choose(kernel, self.workshop(handle)) for kernel in self.program.kernels]
        else:
            chosen = self.in_parallel(choose, self.program.kernels)
        self._has_planned = True
        inputs, outputs = with_dims((self.program.inputs, self.program.outputs), dims)
        plans = [plan for _, plans in chosen for plan in plans]
        choices = [choice for choice, _ in chosen]
        return Schedule(plans, inputs, outputs, dims, self.constants, choices, self.program.states)

    def in_parallel(self, work: Callable[[Job, Workshop], Result], jobs: Iterable[Job]) -> list[Result]:
        def run(job: Job) -> Result:
            cupy.cuda.runtime.setDevice(self.gpu)
            with lease_handle(self.gpu) as handle:
                return work(job, self.workshop(handle))

        return in_threads(run, jobs, min(os.cpu_count() or 1, _MAX_THREADS))

    def workshop(self, handle: object) -> Workshop:
        return Workshop(self.gpu, handle, self._cache, self._limits)

    def identity(self, kernel: Kernel, dims: Dims) -> tuple[str, tuple[int, ...]]:
        """Kernels with the same identity do the same work, so one's tuning serves the others."""
        record = self._record(kernel)
        return record.key, tuple(dims[name] for name in record.symbols)

    def remember(self, kernel: Kernel, dims: Dims, winner: Candidate) -> None:
        self._record(kernel).winners.record(self.identity(kernel, dims)[1], winner)

    def first_that_plans(
        self, kernel: Kernel, candidates: Iterable[Candidate], dims: Dims, workshop: Workshop, constants: ConstantStore
    ) -> Planned:
        alternatives = {alternative.title: alternative for alternative in kernel.alternatives}
        refusals: list[tuple[str, str]] = []
        for candidate in candidates:
            alternative, nested = alternatives[candidate.title], list[Choice]()
            try:
                plans = self._plans(alternative.steps, candidate.setting, dims, workshop, constants, nested)
            except Refused as refusal:
                refusals.append((candidate.title, str(refusal)))
            else:
                engines, workspace = tuple(plan.engine for plan in plans), max(plan.workspace for plan in plans)
                refusals += [refusal for choice in nested for refusal in choice.refusals]
                return Choice(alternative, engines, workspace, tuple(refusals), candidate), plans
        raise Refused(f"there is no plan for {describe(kernel)}: {refusals[-1][1]}")

    def _record(self, kernel: Kernel) -> _Record:
        if id(kernel) not in self._records:
            key, names = fingerprint(kernel.alternatives, self._limits), symbols_in((kernel.inputs, kernel.outputs))
            self._records[id(kernel)] = _Record(kernel, key, names, winners_of(self._cache, key))
        return self._records[id(kernel)]

    def _choose(self, kernel: Kernel, dims: Dims, workshop: Workshop, constants: ConstantStore) -> Planned:
        if kernel.is_empty(dims):
            return Choice(kernel.alternatives[0], (), 0, (), Candidate(kernel.alternatives[0].title)), []
        winner, exact = self._record(kernel).winners.nearest(self.identity(kernel, dims)[1]) or (None, False)
        ranking = ranked(kernel, dims, workshop)
        try:
            tuned = [winner] if winner and winner.title not in ranking.oversized else []
            candidates = [*tuned, *ranking.candidates]
            choice, plans = self.first_that_plans(kernel, candidates, dims, workshop, constants)
        except Refused as refusal:
            raise DeviceError(str(refusal)) from None
        if choice.candidate is winner:
            return replace(choice, chosen_by="tuning" if exact else "tuning at a nearby shape"), plans
        return replace(choice, reason=ranking.reason), plans

    def _plans(
        self,
        steps: Sequence[Step],
        setting: Setting | None,
        dims: Dims,
        workshop: Workshop,
        constants: ConstantStore,
        nested: list[Choice],
    ) -> list[Plan]:
        """The choices of kernels among the `steps` are added to `nested`."""

        def plan(step: Step) -> list[Plan]:
            match step:
                case CudaKernel():
                    return [KernelPlan.of(with_dims(step, dims), dims, workshop)]
                case Tiled():
                    return [TiledPlan(step, dims, workshop, setting)]
                case CudnnGraph():
                    return [GraphPlan(step, dims, workshop, setting)]
                case CudnnRnn():
                    return [RnnPlan(with_dims(step, dims), workshop, constants, setting)]
                case Resident():
                    return [ResidentPlan(with_dims(step, dims), workshop, constants, setting)]
                case Loop():
                    body = self._plans(step.body, None, dims, workshop, constants, nested)
                    return [LoopPlan(evaluate(step.steps, dims), with_dims(step.windows, dims), body)]
            choice, plans = self._choose(step, dims, workshop, constants)
            nested.append(choice)
            return plans

        # The steps that may be refused go first, so that no kernel is compiled in vain.
        order = sorted(range(len(steps)), key=lambda k: isinstance(steps[k], CudaKernel | Loop | Kernel))
        planned = {k: plan(steps[k]) for k in order}
        return [each for k in sorted(planned) for each in planned[k]]
