"""Times each kernel's candidates at a shape, and remembers the fastest that is right."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tqdm.auto import tqdm

from cgraph.compiler.ir.sizes import Dims, evaluate, fixed
from cgraph.compiler.ir.trees import leaves, with_dims
from cgraph.compiler.lowering.listing import describe, heading
from cgraph.compiler.lowering.program import Alternative, CudnnGraph, CudnnRnn, Kernel, Resident, Tiled
from cgraph.compiler.lowering.resident.costs import promising_schedules
from cgraph.compiler.lowering.tiled.tilings import promising_tilings
from cgraph.runtime.caches.winners import Candidate, Setting
from cgraph.runtime.cuda.context import FAILURES
from cgraph.runtime.cuda.driver import describe_device
from cgraph.runtime.cuda.graphs import GraphBuilder
from cgraph.runtime.cuda.handles import lease_handle
from cgraph.runtime.cuda.heuristics import lifted, ranked
from cgraph.runtime.cuda.plan import Refused, Workshop
from cgraph.runtime.cuda.planner import Planned, Planner
from cgraph.runtime.cuda.rnn import likely_settings, rnn_settings
from cgraph.runtime.cuda.tiled import grid_of
from cgraph.runtime.errors import DeviceError, OutOfMemory
from cgraph.runtime.explain import Choice

_Tunable = CudnnGraph | CudnnRnn | Resident | Tiled
_ENGINES, _ENGINES_IN_A_DETOUR = (12, 2), (2, 0)  # how many precompiled ones are tried, and how many that compile
_WORTHWHILE = 0.98  # a smaller gain is noise
_HOPELESS = 2
_FREE_WORKSPACE = 64 << 20


@dataclass(frozen=True)
class _Result:
    choice: Choice
    seconds: float


def tune(dims: Dims, planner: Planner) -> str:
    """Gives a report."""
    report, distinct = [], dict[object, tuple[str, Kernel]]()
    with lease_handle(planner.gpu) as handle:
        workshop = planner.workshop(handle)
        for number, outer in enumerate(planner.program.kernels):
            for kernel in () if outer.is_empty(dims) else (*_nested_contenders(outer, dims, workshop), outer):
                if any(map(_tunable_step, kernel.alternatives)):
                    title = heading(number, outer) + ("" if kernel is outer else f", its {describe(kernel)}")
                    distinct.setdefault(planner.identity(kernel, dims), (title, kernel))
        with tqdm(distinct.values(), "tuning", unit="kernel", leave=False) as progress:
            for title, kernel in progress:
                report.append("\n  ".join([title, *_KernelTuner(planner, kernel, dims, workshop).run()]))
    return "".join(f"{entry}\n" for entry in report) or "no kernel has a choice of plans\n"


def _nested_contenders(kernel: Kernel, dims: Dims, workshop: Workshop) -> Iterator[Kernel]:
    """The kernels within those alternatives that may win."""
    ranking = ranked(kernel, dims, workshop)
    for alternative in kernel.alternatives:
        is_resident = isinstance(_tunable_step(alternative), Resident) and alternative.title not in ranking.oversized
        if is_resident or alternative.only_kernels or alternative.title == ranking.candidates[0].title:
            for inner in leaves(alternative, Kernel):
                yield from (*_nested_contenders(inner, dims, workshop), inner)


def _tunable_step(alternative: Alternative) -> _Tunable | None:
    return next((step for step in alternative.steps if isinstance(step, _Tunable)), None)


class _KernelTuner:
    def __init__(self, planner: Planner, kernel: Kernel, dims: Dims, workshop: Workshop) -> None:
        self._planner, self._kernel, self._dims, self._workshop = planner, kernel, dims, workshop
        self._constants = planner.constants.for_trials()

    def run(self) -> list[str]:
        ranking = ranked(self._kernel, self._dims, self._workshop)
        untuned = self._planner.first_that_plans(
            self._kernel, ranking.candidates, self._dims, self._workshop, self._constants
        )
        alternatives = [
            each for each in self._admissible(untuned[0].alternative) if each.title not in ranking.oversized
        ]
        jobs = [job for alternative in alternatives for job in self._jobs(alternative, untuned[0])]
        others = itertools.chain(*self._planner.in_parallel(lambda job, shop: list(job(shop)), jobs))
        bench = self._planner.bench(self._kernel, self._dims, self._workshop, self._constants)
        if not bench.can_tell:
            return ["left untuned: made-up inputs give no finite result to check the candidates by"]
        results: list[_Result] = []
        dropped = []
        # A gain of a few percent is not worth doubling a model's memory, unless the user has set the bound.
        room = self._workshop.limits.workspace or max(2 * self._scratch(untuned[0]), _FREE_WORKSPACE)
        for choice, plans in (each for each in (untuned, *others) if each[0].workspace <= room):
            try:
                if bench.agrees(plans):
                    best = min((result.seconds for result in results), default=math.inf)
                    results.append(_Result(choice, bench.seconds(plans, _HOPELESS * best)))
                else:
                    dropped.append(f"dropped for a wrong result: {_name(choice)}")
            except (OutOfMemory, *FAILURES) as error:
                if choice is untuned[0]:
                    raise
                dropped.append(f"could not be run: {_name(choice)}: {error}")
        if not results and self._kernel.reserve and not self._kernel.reserve.may_serve:
            raise DeviceError(f"every kernel on the forced path of {describe(self._kernel)} gives a wrong result")
        if not results:
            choice, plans = self._plan(Candidate(self._kernel.plain.title), self._workshop)
            results.append(_Result(choice, bench.seconds(plans, 0)))
        return [*self._conclude(untuned[0], results), *dropped]

    def _conclude(self, untuned: Choice, results: list[_Result]) -> list[str]:
        winner = min(results, key=lambda result: result.seconds * (_WORTHWHILE if result.choice is untuned else 1))
        self._planner.remember(self._kernel, self._dims, winner.choice.candidate)
        before = f"{results[0].seconds * 1e6:.1f} µs" if results[0].choice is untuned else "wrong"
        return [f"{winner.seconds * 1e6:.1f} µs, the best of {len(results)}; untuned {before}", _name(winner.choice)]

    def _plan(self, candidate: Candidate, workshop: Workshop) -> Planned:
        return self._planner.planned(self._kernel, candidate, self._dims, workshop, self._constants)

    def _scratch(self, choice: Choice) -> int:
        return choice.workspace + sum(fixed(view.bytes) for view in lifted(choice.alternative, self._dims))

    def _admissible(self, untuned: Alternative) -> list[Alternative]:
        """Where the `algorithm` preference can be met, it holds."""
        if self._kernel.preferred_algorithm == "auto":
            return list(self._kernel.alternatives)
        family = [graph.algorithm for graph in leaves(untuned, CudnnGraph)]
        return [each for each in self._kernel.alternatives if [g.algorithm for g in leaves(each, CudnnGraph)] == family]

    def _jobs(self, alternative: Alternative, untuned: Choice) -> list[Callable[[Workshop], Iterator[Planned]]]:
        """Work that can be done in parallel. Where a resident kernel leads, cuDNN gets only its likely algorithms."""
        step, settings = _tunable_step(alternative), list[Setting | None]([None])
        device = describe_device(self._workshop.gpu, self._workshop.cache)
        if isinstance(step, Tiled):
            grid, leads = grid_of(step, self._dims), alternative is untuned.alternative
            settings = [t.setting for t in promising_tilings(step.stencil, grid, device)[: None if leads else 3]]
        elif isinstance(step, Resident):
            settings = [s.setting for s in promising_schedules(step.shape, evaluate(step.batch, self._dims), device)]
        elif isinstance(step, CudnnRnn) and not untuned.alternative.calls_cudnn:
            settings = [*likely_settings(with_dims(step, self._dims))]
        return [functools.partial(self._plans, alternative, setting) for setting in settings]

    def _plans(self, alternative: Alternative, only: Setting | None, workshop: Workshop) -> Iterator[Planned]:
        step, room = _tunable_step(alternative), list(_ENGINES_IN_A_DETOUR if alternative.detour else _ENGINES)
        settings = [(only or (), False)]
        try:
            if isinstance(step, CudnnGraph):
                settings = list(GraphBuilder(step, self._dims, workshop).settings())
            elif isinstance(step, CudnnRnn) and not only:
                settings = [(each, False) for each in rnn_settings(with_dims(step, self._dims))]
        except Refused:
            return
        for setting, compiles in dict.fromkeys(settings):
            try:
                if room[compiles]:
                    yield self._plan(Candidate(alternative.title, setting or None), workshop)
                    room[compiles] -= 1
            except (Refused, OutOfMemory):
                continue


def _name(choice: Choice) -> str:
    return f"{choice.alternative.title}: {'; '.join(choice.engines)}"
