"""Chooses how each kernel of a program runs at a shape."""

import itertools
import os
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import cupy

from cgraph.compiler.ir.sizes import Dims, evaluate
from cgraph.compiler.ir.trees import symbols_in, with_dims
from cgraph.compiler.lowering.headers import all_headers_digest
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
from cgraph.runtime.cuda import tested
from cgraph.runtime.cuda.bench import Bench
from cgraph.runtime.cuda.generated import KernelPlan
from cgraph.runtime.cuda.graphs import GraphPlan
from cgraph.runtime.cuda.guards import guarded
from cgraph.runtime.cuda.handles import lease_handle
from cgraph.runtime.cuda.heuristics import ranked
from cgraph.runtime.cuda.loop import LoopPlan
from cgraph.runtime.cuda.memory import ConstantStore
from cgraph.runtime.cuda.plan import Barred, Plan, Refused, Workshop
from cgraph.runtime.cuda.resident import ResidentPlan
from cgraph.runtime.cuda.rnn import RnnPlan
from cgraph.runtime.cuda.schedule import Schedule
from cgraph.runtime.cuda.tiled import TiledPlan
from cgraph.runtime.errors import DeviceError, OutOfMemory
from cgraph.runtime.explain import Choice
from cgraph.runtime.settings import Limits

Job = TypeVar("Job")
Result = TypeVar("Result")
Planned = tuple[Choice, list[Plan]]
_MAX_THREADS = 4
_LEAST_CHECKED_STEPS = 256
_STRAYS = b"its result strays from that of the plain generated kernel"
_UNTOLD = b"it cannot be checked, since made-up inputs give no finite result"
_on_trial = threading.Lock()  # a trial takes as much memory as its layer, several times over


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

    def schedule(self, dims: Dims, barred: Barred = (), threads: bool = True) -> Schedule:
        def choose(kernel: Kernel, workshop: Workshop) -> Planned:
            return self._choose(kernel, dims, replace(workshop, barred=barred), self.constants)

        if self._has_planned or not threads:  # with the compiling done, threads would only contend for the interpreter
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
        """The first candidate that has a plan, and passes any check."""
        refusals: list[tuple[str, str]] = []
        for candidate in itertools.chain(candidates, _last_resort(kernel)):
            try:
                choice, plans = self.planned(kernel, candidate, dims, workshop, constants)
                choice = self._checked(kernel, choice, dims, workshop)
                return replace(choice, refusals=(*refusals, *choice.refusals)), plans
            except Refused as refusal:
                refusals.append((candidate.title, str(refusal)))
        raise DeviceError(f"there is no plan for {describe(kernel)}: {refusals[-1][1]}")

    def planned(
        self, kernel: Kernel, candidate: Candidate, dims: Dims, workshop: Workshop, constants: ConstantStore
    ) -> Planned:
        """Raises `Refused` if the candidate has no plan at this shape."""
        alternative = (
            next((each for each in kernel.alternatives if each.title == candidate.title), None) or kernel.plain
        )
        refusals = list[tuple[str, str]]()

        def nested(inner: Kernel) -> list[Plan]:
            choice, plans = self._choose(inner, dims, workshop, constants)
            refusals.extend(choice.refusals)
            return plans

        plans = _plans(alternative.steps, candidate.setting, dims, workshop, constants, nested)
        plans = guarded(kernel, plans, dims, constants)
        for engine, reason in workshop.barred:
            if any(plan.engine == engine for plan in plans):
                raise Refused(reason)
        engines, workspace = tuple(plan.engine for plan in plans), max(plan.workspace for plan in plans)
        return Choice(alternative, engines, workspace, tuple(refusals), candidate), plans

    def bench(self, kernel: Kernel, dims: Dims, workshop: Workshop, constants: ConstantStore) -> Bench:
        def plain(each: Kernel) -> list[Plan]:
            return guarded(each, _plans(each.plain.steps, None, dims, workshop, constants, plain), dims, constants)

        return Bench(kernel, plain(kernel), dims, workshop, constants)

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
        tuned = [winner] if winner and winner.title not in ranking.oversized else []
        choice, plans = self.first_that_plans(kernel, [*tuned, *ranking.candidates], dims, workshop, constants)
        if choice.candidate is winner:
            return replace(choice, chosen_by="tuning" if exact else "tuning at a nearby shape"), plans
        return replace(choice, reason=ranking.reason), plans

    def _checked(self, kernel: Kernel, choice: Choice, dims: Dims, workshop: Workshop) -> Choice:
        """Raises `Refused` if it strays from the kernel's plain form, where that has to be checked.

        A fault may show only at some sizes, so a verdict holds for those between the same powers of two.
        """
        novelty = tested.novelty(self.gpu)
        if not novelty or choice.alternative.is_plain:
            return choice

        dims = _shortened(kernel, dims)
        constants = self.constants.for_trials()

        def trial() -> tuple[bytes, bytes]:
            _, plans = self.planned(kernel, choice.candidate, dims, workshop, constants)
            try:
                with _on_trial:
                    bench = self.bench(kernel, dims, workshop, constants)
                    verdict = _UNTOLD if not bench.can_tell else b"" if bench.agrees(plans) else _STRAYS
            except OutOfMemory as error:
                warnings.warn(f"{describe(kernel)} takes a slower form: checking it {error}", RuntimeWarning, 1)
                raise Refused(f"there is no room to check it: {error}") from None
            return verdict, verdict

        identity, sizes = self.identity(kernel, dims)
        scales, engines = [size.bit_length() for size in sizes], choice.engines
        key = f"the verdict on {choice.candidate.title} {engines} at {scales}: {identity} {all_headers_digest()}"
        if objection := self._cache.get("plans", key, trial, bytes):
            raise Refused(objection.decode())
        return replace(choice, checked_since=novelty)


def _shortened(kernel: Kernel, dims: Dims) -> Dims:
    """A long sequence would show no more than its start does, and its plain form takes much time and memory."""
    steps, others = kernel.outputs[0].shape[:1], tuple(view.shape[1:] for view in (*kernel.inputs, *kernel.outputs))
    names = symbols_in(steps)
    if kernel.reserve and len(names) == 1 and names[0] not in symbols_in(others):
        while (
            evaluate(steps[0], shorter := {**dims, names[0]: dims[names[0]] // 2}) >= _LEAST_CHECKED_STEPS
            and dims[names[0]]
        ):
            dims = shorter
    return dims


def _last_resort(kernel: Kernel) -> Iterator[Candidate]:
    if kernel.reserve and kernel.reserve.may_serve:
        yield Candidate(kernel.plain.title)


def _plans(
    steps: Sequence[Step],
    setting: Setting | None,
    dims: Dims,
    workshop: Workshop,
    constants: ConstantStore,
    nested: Callable[[Kernel], list[Plan]],
) -> list[Plan]:
    """`nested` plans the kernels among the `steps`."""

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
                body = _plans(step.body, None, dims, workshop, constants, nested)
                return [LoopPlan(evaluate(step.steps, dims), with_dims(step.windows, dims), body)]
        return nested(step)

    # The steps that may be refused go first, so that no kernel is compiled in vain.
    order = sorted(range(len(steps)), key=lambda k: isinstance(steps[k], CudaKernel | Loop | Kernel))
    planned = {k: plan(steps[k]) for k in order}
    return [each for k in sorted(planned) for each in planned[k]]
