"""Chooses how each kernel of a program runs at a shape."""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import cupy

from cgraph.compiler.ir.sizes import CachingDims, Dims, evaluate
from cgraph.compiler.ir.trees import leaves, symbols_in, with_dims
from cgraph.compiler.kernels.listing import describe
from cgraph.compiler.kernels.program import PLAIN, Alternative, Kernel, Program
from cgraph.compiler.kernels.step import Step
from cgraph.compiler.threads import in_threads
from cgraph.grammar.frozen import frozen
from cgraph.runtime.caches.cache import Cache, NotCached, fingerprint
from cgraph.runtime.caches.tuning import Candidate, TuningResults, tuning_results
from cgraph.runtime.cuda.checking import check, shortened
from cgraph.runtime.cuda.device import tested
from cgraph.runtime.cuda.device.handles import lease_handle
from cgraph.runtime.cuda.device.memory import ConstantStore
from cgraph.runtime.cuda.device.refusals import NotReady, Refused
from cgraph.runtime.cuda.executable import Executable, Section
from cgraph.runtime.cuda.heuristics import ranked
from cgraph.runtime.cuda.plans.guards import guarded
from cgraph.runtime.cuda.plans.kinds import plan_steps
from cgraph.runtime.cuda.plans.plan import Barred, Plan, PlanContext
from cgraph.runtime.cuda.plans.slices import whole_or_in_slices
from cgraph.runtime.cuda.stand_ins import StandIns
from cgraph.runtime.errors import DeviceError
from cgraph.runtime.records import Choice
from cgraph.runtime.settings import Limits

Job = TypeVar("Job")
Result = TypeVar("Result")
Planned = tuple[Choice, list[Plan]]
_MAX_THREADS = 4
_WORTH_PLANNING = 10**12  # multiply-adds: a stand-in for so many may lose more time than planning takes


@frozen
class _Record:
    """What the planner keeps for a kernel: its cache key, its dimensions, its tuning results and its stand-ins."""

    kernel: Kernel  # keeps its `id` taken
    key: str
    symbols: list[str]
    results: TuningResults
    stand_ins: StandIns


class Planner:
    """Builds the executables of one program.

    For each kernel it takes what tuning found, or else the best-ranked alternative that has a plan. In a hurry, it
    takes a stand-in that needs no building.
    """

    def __init__(self, program: Program, limits: Limits, gpu: int, cache: Cache, constants: ConstantStore) -> None:
        self.program, self.gpu, self.constants, self._limits, self._cache = program, gpu, constants, limits, cache
        self._has_planned = False
        self._records: dict[int, _Record] = {}
        self._functions: dict[Hashable, Any] = {}

    @functools.cached_property
    def has_choices(self) -> bool:
        """Whether any kernel has other than plain ways to run."""
        return not all(each.is_plain and not any(leaves(each, Kernel)) for each in leaves(self.program, Alternative))

    def executable(self, dims: Dims, barred: Barred = (), threads: bool = True, hurried: bool = False) -> Executable:
        """Plan every kernel at a shape, without the `barred` engines.

        It is not `hurried` at its first shape, when nothing is built, nor under any bar or limit.
        """
        dims = CachingDims(dims)
        hurried = hurried and self._has_planned and not barred and self._limits == Limits() and self.has_choices

        def choose(kernels: Iterable[Kernel], context: PlanContext) -> list[Planned]:
            context = replace(context, barred=barred, hurried=hurried)
            return [self._choose(kernel, dims, context, self.constants) for kernel in kernels]

        if self._has_planned or not threads:  # with the compiling done, threads would only contend for the interpreter
            with lease_handle(self.gpu) as handle:
                chosen = choose(self.program.kernels, self.plan_context(handle))
        else:
            chosen = [*itertools.chain(*self.in_parallel(choose, zip(self.program.kernels)))]
        self._has_planned = True
        inputs, outputs = with_dims((self.program.inputs, self.program.outputs), dims)
        plans = [plan for _, plans in chosen for plan in plans]
        choices = [choice for choice, _ in chosen]
        sections = [] if hurried else _sections(self.program, chosen, plans)
        states, borrows = self.program.states, self.program.borrows
        return Executable(plans, inputs, outputs, dims, self.constants, choices, states, sections, hurried, borrows)

    def in_parallel(self, work: Callable[[Job, PlanContext], Result], jobs: Iterable[Job]) -> list[Result]:
        """Do `work` for each job on a few threads, each with a cuDNN handle of its own."""

        def run(job: Job) -> Result:
            cupy.cuda.runtime.setDevice(self.gpu)
            with lease_handle(self.gpu) as handle:
                return work(job, self.plan_context(handle))

        return in_threads(run, jobs, min(os.cpu_count() or 1, _MAX_THREADS))

    def plan_context(self, handle: object) -> PlanContext:
        return PlanContext(self.gpu, handle, self._cache, self._limits, functions=self._functions)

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
                return replace(choice, refusals=(*refusals, *choice.refusals)) if refusals else choice, plans
            except Refused as refusal:
                refusals.append((kernel.alternative(candidate.id).title, str(refusal)))
        raise DeviceError(f"there is no plan for {describe(kernel)}: {refusals[-1][1]}")

    def planned(
        self, kernel: Kernel, candidate: Candidate, dims: Dims, context: PlanContext, constants: ConstantStore
    ) -> Planned:
        """Build one candidate's plans. Raises `Refused` if it has none at this shape."""
        alternative, refusals = kernel.alternative(candidate.id), list[tuple[str, str]]()
        of_others: list[Plan] = []

        def nested(dims: Dims, inner: Kernel) -> list[Plan]:
            choice, plans = self._choose(inner, dims, context, constants)
            refusals.extend(choice.refusals)
            of_others.extend(plans)
            return plans

        def plan(steps: Sequence[Step], dims: Dims) -> list[Plan]:
            return plan_steps(steps, candidate.setting, dims, context, constants, functools.partial(nested, dims))

        plans = whole_or_in_slices(alternative, dims, context, plan)
        setting = next((plan.setting for plan in plans if plan.setting and plan not in of_others), None)
        plans = guarded(kernel, plans, dims, constants)
        for engine, reason in context.barred:
            if any(plan.engine == engine for plan in plans):
                raise Refused(reason)
        engines, workspace = tuple(plan.engine for plan in plans), max(plan.workspace for plan in plans)
        return Choice(alternative, engines, workspace, tuple(refusals), candidate, setting), plans

    def _record(self, kernel: Kernel) -> _Record:
        if id(kernel) not in self._records:
            key, names = fingerprint(kernel.alternatives, self._limits), symbols_in((kernel.inputs, kernel.outputs))
            self._records[id(kernel)] = _Record(kernel, key, names, tuning_results(self._cache, key), StandIns(kernel))
        return self._records[id(kernel)]

    def _choose(self, kernel: Kernel, dims: Dims, context: PlanContext, constants: ConstantStore) -> Planned:
        """Plan a kernel by its tuned candidate, if there is one near this shape, and otherwise by the ranking."""
        if kernel.is_empty(dims):
            return Choice(kernel.alternatives[0], (), 0, (), Candidate(next(iter(kernel.by_id)))), []
        if context.hurried and kernel.has_choices and (planned := self._stand_in(kernel, dims, context)):
            return planned
        context = context if context.waits else replace(context, waits=True)
        if not kernel.has_choices:
            return self.first_that_plans(kernel, [Candidate(next(iter(kernel.by_id)))], dims, context, constants)
        record, sizes = self._record(kernel), self.identity(kernel, dims)[1]
        winner, exact = record.results.nearest(sizes) or (None, False)
        ranking = ranked(kernel, dims, context)
        tuned = [winner] if winner and winner.id not in ranking.last_resorts else []
        choice, plans = self.first_that_plans(kernel, [*tuned, *ranking.candidates], dims, context, constants)
        if not (choice.alternative.calls_cudnn or choice.refusals):
            record.stand_ins.offer(sizes, Candidate(choice.candidate.id, choice.setting))
        if choice.candidate is winner:
            return replace(choice, chosen_by="tuning" if exact else "tuning at a nearby shape"), plans
        return replace(choice, reason=ranking.reason), plans

    def _stand_in(self, kernel: Kernel, dims: Dims, context: PlanContext) -> Planned | None:
        """Plan a kernel by a candidate that is built already, if there is one. Those that are not are begun."""
        if evaluate(kernel.multiply_adds, dims) > _WORTH_PLANNING:
            return None
        context = replace(context, waits=False)
        record, sizes = self._record(kernel), self.identity(kernel, dims)[1]
        tuned = record.results.nearest(sizes)
        if tuned and not kernel.alternative(tuned[0].id).calls_cudnn:
            with contextlib.suppress(NotReady, NotCached, Refused):
                choice, plans = self.planned(kernel, tuned[0], dims, context, self.constants)
                return self._checked(kernel, choice, dims, context), plans
        with contextlib.suppress(NotCached):
            for shape, candidate in record.stand_ins.to_try(sizes, lambda: ranked(kernel, dims, context)):
                try:
                    choice, plans = self.planned(kernel, candidate, dims, context, self.constants)
                    choice = self._checked(kernel, choice, dims, context)
                except (NotReady, NotCached, Refused):
                    continue
                if choice.setting != candidate.setting:
                    record.stand_ins.settle(shape, Candidate(candidate.id, choice.setting))
                return choice, plans
        return None

    def _checked(self, kernel: Kernel, choice: Choice, dims: Dims, context: PlanContext) -> Choice:
        """Check a choice against the plain form if the card or cuDNN is untested, and refuse it if it strays."""
        novelty = tested.novelty(self.gpu)
        if not novelty or choice.alternative.is_plain:
            return choice
        dims, context = shortened(kernel, dims), replace(context, hurried=False, waits=True)

        def plan(constants: ConstantStore) -> list[Plan]:
            return self.planned(kernel, choice.candidate, dims, context, constants)[1]

        # A fault may show only at some sizes, so a verdict holds for those between the same powers of two.
        identity, sizes = self.identity(kernel, dims)
        subject = f"{choice.candidate.id} {choice.engines} at {[size.bit_length() for size in sizes]}: {identity}"
        check(subject, plan, kernel, dims, context, self.constants)
        return replace(choice, checked_since=novelty)


def _sections(program: Program, chosen: Sequence[Planned], plans: Sequence[Plan]) -> list[Section]:
    """The places in `plans` of those of a program's sections whose layers all leave room for one another."""
    starts, found = [0, *itertools.accumulate(len(own) for _, own in chosen)], list[Section]()
    for groups in program.sections():
        section = [slice(starts[group.start], starts[group.stop]) for group in groups]
        if {plan.leaves_room for branch in section for plan in plans[branch]} - {None} == {True}:
            found.append(section)
    return found


def _reserve(kernel: Kernel) -> list[Candidate]:
    """The candidate to try when all others are refused, if the kernel has one in reserve."""
    return [Candidate(PLAIN)] if kernel.reserve and kernel.reserve.may_serve else []
