"""Chooses how each kernel of a program runs at a shape."""

import itertools
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import TypeVar

import cupy

from cgraph.compiler.ir.sizes import Dims
from cgraph.compiler.ir.trees import symbols_in, with_dims
from cgraph.compiler.kernels.listing import describe
from cgraph.compiler.kernels.program import PLAIN, Kernel, Program
from cgraph.compiler.threads import in_threads
from cgraph.runtime.caches.cache import Cache, fingerprint
from cgraph.runtime.caches.tuning import Candidate, TuningResults, tuning_results
from cgraph.runtime.cuda.checking import check, shortened
from cgraph.runtime.cuda.device import tested
from cgraph.runtime.cuda.device.handles import lease_handle
from cgraph.runtime.cuda.device.memory import ConstantStore
from cgraph.runtime.cuda.device.refusals import Refused
from cgraph.runtime.cuda.executable import Executable
from cgraph.runtime.cuda.heuristics import ranked
from cgraph.runtime.cuda.plans.guards import guarded
from cgraph.runtime.cuda.plans.kinds import plan_steps
from cgraph.runtime.cuda.plans.plan import Barred, Plan, PlanContext
from cgraph.runtime.errors import DeviceError
from cgraph.runtime.records import Choice
from cgraph.runtime.settings import Limits

Job = TypeVar("Job")
Result = TypeVar("Result")
Planned = tuple[Choice, list[Plan]]
_MAX_THREADS = 4


@dataclass(frozen=True)
class _Record:
    """What the planner keeps for a kernel: its cache key, the dimensions that it has, and its tuning results."""

    kernel: Kernel  # keeps its `id` taken
    key: str
    symbols: list[str]
    results: TuningResults


class Planner:
    """Builds the executables of one program.

    For each kernel it takes what tuning found, or else the best-ranked alternative that has a plan.
    """

    def __init__(self, program: Program, limits: Limits, gpu: int, cache: Cache, constants: ConstantStore) -> None:
        self.program, self.gpu, self.constants, self._limits, self._cache = program, gpu, constants, limits, cache
        self._has_planned = False
        self._records: dict[int, _Record] = {}

    def executable(self, dims: Dims, barred: Barred = (), threads: bool = True) -> Executable:
        """Plan every kernel at a shape, without the `barred` engines."""

        def choose(kernel: Kernel, context: PlanContext) -> Planned:
            return self._choose(kernel, dims, replace(context, barred=barred), self.constants)

        if self._has_planned or not threads:  # with the compiling done, threads would only contend for the interpreter
            with lease_handle(self.gpu) as handle:
                chosen = [choose(kernel, self.plan_context(handle)) for kernel in self.program.kernels]
        else:
            chosen = self.in_parallel(choose, self.program.kernels)
        self._has_planned = True
        inputs, outputs = with_dims((self.program.inputs, self.program.outputs), dims)
        plans = [plan for _, plans in chosen for plan in plans]
        choices = [choice for choice, _ in chosen]
        return Executable(plans, inputs, outputs, dims, self.constants, choices, self.program.states)

    def in_parallel(self, work: Callable[[Job, PlanContext], Result], jobs: Iterable[Job]) -> list[Result]:
        """Do `work` for each job on a few threads, each with a cuDNN handle of its own."""

        def run(job: Job) -> Result:
            cupy.cuda.runtime.setDevice(self.gpu)
            with lease_handle(self.gpu) as handle:
                return work(job, self.plan_context(handle))

        return in_threads(run, jobs, min(os.cpu_count() or 1, _MAX_THREADS))

    def plan_context(self, handle: object) -> PlanContext:
        return PlanContext(self.gpu, handle, self._cache, self._limits)

    def identity(self, kernel: Kernel, dims: Dims) -> tuple[str, tuple[int, ...]]:
        """A kernel's cache key and sizes. Kernels that share both do the same work, and so share their tuning."""
        record = self._record(kernel)
        return record.key, tuple(dims[name] for name in record.symbols)

    def remember(self, kernel: Kernel, dims: Dims, winner: Candidate) -> None:
        """Store what tuning found for a kernel at a shape."""
        self._record(kernel).results.record(self.identity(kernel, dims)[1], winner)

    def first_that_plans(
        self,
        kernel: Kernel,
        candidates: Iterable[Candidate],
        dims: Dims,
        context: PlanContext,
        constants: ConstantStore,
    ) -> Planned:
        """The first candidate that has a plan, and passes any check."""
        refusals: list[tuple[str, str]] = []
        for candidate in itertools.chain(candidates, _reserve(kernel)):
            try:
                choice, plans = self.planned(kernel, candidate, dims, context, constants)
                choice = self._checked(kernel, choice, dims, context)
                return replace(choice, refusals=(*refusals, *choice.refusals)), plans
            except Refused as refusal:
                refusals.append((kernel.alternative(candidate.id).title, str(refusal)))
        raise DeviceError(f"there is no plan for {describe(kernel)}: {refusals[-1][1]}")

    def planned(
        self, kernel: Kernel, candidate: Candidate, dims: Dims, context: PlanContext, constants: ConstantStore
    ) -> Planned:
        """Build one candidate's plans. Raises `Refused` if it has none at this shape."""
        alternative, refusals = kernel.alternative(candidate.id), list[tuple[str, str]]()

        def nested(inner: Kernel) -> list[Plan]:
            choice, plans = self._choose(inner, dims, context, constants)
            refusals.extend(choice.refusals)
            return plans

        plans = plan_steps(alternative.steps, candidate.setting, dims, context, constants, nested)
        plans = guarded(kernel, plans, dims, constants)
        for engine, reason in context.barred:
            if any(plan.engine == engine for plan in plans):
                raise Refused(reason)
        engines, workspace = tuple(plan.engine for plan in plans), max(plan.workspace for plan in plans)
        return Choice(alternative, engines, workspace, tuple(refusals), candidate), plans

    def _record(self, kernel: Kernel) -> _Record:
        if id(kernel) not in self._records:
            key, names = fingerprint(kernel.alternatives, self._limits), symbols_in((kernel.inputs, kernel.outputs))
            self._records[id(kernel)] = _Record(kernel, key, names, tuning_results(self._cache, key))
        return self._records[id(kernel)]

    def _choose(self, kernel: Kernel, dims: Dims, context: PlanContext, constants: ConstantStore) -> Planned:
        """Plan a kernel by its tuned candidate, if there is one near this shape, and otherwise by the ranking."""
        if kernel.is_empty(dims):
            return Choice(kernel.alternatives[0], (), 0, (), Candidate(next(iter(kernel.by_id)))), []
        winner, exact = self._record(kernel).results.nearest(self.identity(kernel, dims)[1]) or (None, False)
        ranking = ranked(kernel, dims, context)
        tuned = [winner] if winner and winner.id not in ranking.last_resorts else []
        choice, plans = self.first_that_plans(kernel, [*tuned, *ranking.candidates], dims, context, constants)
        if choice.candidate is winner:
            return replace(choice, chosen_by="tuning" if exact else "tuning at a nearby shape"), plans
        return replace(choice, reason=ranking.reason), plans

    def _checked(self, kernel: Kernel, choice: Choice, dims: Dims, context: PlanContext) -> Choice:
        """Check a choice against the plain form if the card or cuDNN is untested, and refuse it if it strays."""
        novelty = tested.novelty(self.gpu)
        if not novelty or choice.alternative.is_plain:
            return choice
        dims = shortened(kernel, dims)

        def plan(constants: ConstantStore) -> list[Plan]:
            return self.planned(kernel, choice.candidate, dims, context, constants)[1]

        # A fault may show only at some sizes, so a verdict holds for those between the same powers of two.
        identity, sizes = self.identity(kernel, dims)
        subject = f"{choice.candidate.id} {choice.engines} at {[size.bit_length() for size in sizes]}: {identity}"
        check(subject, plan, kernel, dims, context, self.constants)
        return replace(choice, checked_since=novelty)


def _reserve(kernel: Kernel) -> list[Candidate]:
    """The candidate to try when all others are refused, if the kernel has one in reserve."""
    return [Candidate(PLAIN)] if kernel.reserve and kernel.reserve.may_serve else []
