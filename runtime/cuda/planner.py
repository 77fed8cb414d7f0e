"""Chooses how each kernel of a program runs at a shape."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TypeVar

import cupy

from cgraph.compiler.ir.sizes import Dims, Symbolic, symbols
from cgraph.compiler.ir.trees import leaves, with_dims
from cgraph.compiler.lowering.listing import heading
from cgraph.compiler.lowering.program import Alternative, CudaKernel, CudnnGraph, Program, Step
from cgraph.runtime.caches.cache import Cache, fingerprint
from cgraph.runtime.caches.winners import Candidate, Setting, winners_of
from cgraph.runtime.cuda import libraries
from cgraph.runtime.cuda.generated import KernelPlan
from cgraph.runtime.cuda.graphs import GraphPlan
from cgraph.runtime.cuda.handles import lease_handle
from cgraph.runtime.cuda.heuristics import ranked
from cgraph.runtime.cuda.memory import ConstantStore
from cgraph.runtime.cuda.plan import Plan, Refused, Workshop
from cgraph.runtime.cuda.rnn import RnnPlan
from cgraph.runtime.cuda.schedule import Schedule
from cgraph.runtime.errors import DeviceError
from cgraph.runtime.explain import Choice
from cgraph.runtime.settings import Settings

Job = TypeVar("Job")
Result = TypeVar("Result")
_MAX_THREADS = 4


class Planner:
    def __init__(self, program: Program, settings: Settings, gpu: int, constants: ConstantStore) -> None:
        self.program, self.gpu, self.constants, self._limits = program, gpu, constants, settings.limits
        self._cache = Cache(settings.cache_folder, libraries.environment(gpu), gpu)
        self._has_planned = False
        self._keys = [fingerprint(kernel.alternatives, settings.limits) for kernel in program.kernels]
        self.winners = [winners_of(self._cache, key) for key in self._keys]
        self._symbols = [
            sorted({name for size in leaves((kernel.inputs, kernel.outputs), Symbolic) for name in symbols(size)})
            for kernel in program.kernels
        ]

    def schedule(self, dims: Dims) -> Schedule:
        numbers = range(len(self._keys))
        if self._has_planned:  # with the compiling done, threads would only contend for the interpreter
            with lease_handle(self.gpu) as handle:
                chosen = [self._choose(number, dims, self.workshop(handle)) for number in numbers]
        else:
            chosen = self.in_parallel(lambda number, workshop: self._choose(number, dims, workshop), numbers)
        self._has_planned = True
        inputs, outputs = with_dims((self.program.inputs, self.program.outputs), dims)
        plans = [plan for _, plans in chosen for plan in plans]
        return Schedule(plans, inputs, outputs, dims, self.constants, [choice for choice, _ in chosen])

    def in_parallel(self, work: Callable[[Job, Workshop], Result], jobs: Iterable[Job]) -> list[Result]:
        def run(job: Job) -> Result:
            cupy.cuda.runtime.setDevice(self.gpu)
            with lease_handle(self.gpu) as handle:
                return work(job, self.workshop(handle))

        with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS)) as threads:
            return list(threads.map(run, jobs))

    def workshop(self, handle: object) -> Workshop:
        return Workshop(self.gpu, handle, self._cache, self._limits)

    def identity(self, number: int, dims: Dims) -> tuple[str, tuple[int, ...]]:
        """Kernels with the same identity do the same work, so one's tuning serves the others."""
        return self._keys[number], tuple(dims[name] for name in self._symbols[number])

    def is_empty(self, number: int, dims: Dims) -> bool:
        return all(0 in with_dims(view.shape, dims) for view in self.program.kernels[number].outputs)

    def first_that_plans(
        self, number: int, candidates: Iterable[Candidate], dims: Dims, workshop: Workshop, constants: ConstantStore
    ) -> tuple[Choice, list[Plan]]:
        kernel, refusals = self.program.kernels[number], list[tuple[str, str]]()
        alternatives = {alternative.title: alternative for alternative in kernel.alternatives}
        for candidate in candidates:
            alternative = alternatives[candidate.title]
            try:
                plans = _plans(alternative, candidate.setting, dims, workshop, constants)
            except Refused as refusal:
                refusals.append((candidate.title, str(refusal)))
            else:
                engines, workspace = tuple(plan.engine for plan in plans), max(plan.workspace for plan in plans)
                return Choice(alternative, engines, workspace, tuple(refusals), candidate), plans
        raise Refused(f"cuDNN cannot run {heading(number, kernel)}: {refusals[-1][1]}")

    def untuned(self, number: int, dims: Dims) -> Iterator[Candidate]:
        return (Candidate(alternative.title) for alternative in ranked(self.program.kernels[number], dims))

    def _choose(self, number: int, dims: Dims, workshop: Workshop) -> tuple[Choice, list[Plan]]:
        if self.is_empty(number, dims):
            first = self.program.kernels[number].alternatives[0]
            return Choice(first, (), 0, (), Candidate(first.title)), []
        winner, exact = self.winners[number].nearest(self.identity(number, dims)[1]) or (None, False)
        candidates = [*filter(None, [winner]), *self.untuned(number, dims)]
        try:
            choice, plans = self.first_that_plans(number, candidates, dims, workshop, self.constants)
        except Refused as refusal:
            raise DeviceError(str(refusal)) from None
        if choice.candidate is winner:
            choice = replace(choice, chosen_by="tuning" if exact else "tuning at a nearby shape")
        return choice, plans


def _plans(
    alternative: Alternative, setting: Setting | None, dims: Dims, workshop: Workshop, constants: ConstantStore
) -> list[Plan]:
    def plan(step: Step) -> Plan:
        if isinstance(step, CudaKernel):
            return KernelPlan(with_dims(step, dims), dims, workshop)
        if isinstance(step, CudnnGraph):
            return GraphPlan(step, dims, workshop, setting)
        return RnnPlan(with_dims(step, dims), workshop, constants, setting)

    # Only cuDNN refuses, so its steps go first, and no kernel is compiled in vain.
    order = sorted(range(len(alternative.steps)), key=lambda k: isinstance(alternative.steps[k], CudaKernel))
    planned = {k: plan(alternative.steps[k]) for k in order}
    return [planned[k] for k in sorted(planned)]
