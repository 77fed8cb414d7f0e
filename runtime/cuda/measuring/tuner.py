"""Times each kernel's candidates at a shape, and remembers the fastest that is right."""

import contextlib
import itertools
import math
from collections.abc import Iterator

from tqdm.auto import tqdm

from cgraph.compiler.ir.sizes import Dims, fixed
from cgraph.compiler.ir.trees import leaves
from cgraph.compiler.kernels.cudnn_graph import CudnnGraph
from cgraph.compiler.kernels.listing import describe, heading
from cgraph.compiler.kernels.program import PLAIN, Alternative, Kernel
from cgraph.grammar.frozen import frozen
from cgraph.runtime.caches.tuning import Candidate
from cgraph.runtime.cuda.bench import Bench
from cgraph.runtime.cuda.context import FAILURES
from cgraph.runtime.cuda.device.handles import lease_handle
from cgraph.runtime.cuda.device.refusals import Refused
from cgraph.runtime.cuda.heuristics import hoisted, ranked
from cgraph.runtime.cuda.planner import Planned, Planner
from cgraph.runtime.cuda.plans.kinds import PLANNERS
from cgraph.runtime.cuda.plans.plan import PlanContext
from cgraph.runtime.cuda.plans.step_planner import Search
from cgraph.runtime.errors import DeviceError, OutOfMemory
from cgraph.runtime.records import Choice

_WORTHWHILE = 0.98  # a smaller gain is noise
_HOPELESS = 2
_FREE_WORKSPACE = 64 << 20


@frozen
class _Result:
    """A candidate that gave the right result, and its time."""

    choice: Choice
    seconds: float


def tune(dims: Dims, planner: Planner) -> str:
    """Tune every distinct kernel of the planner's program at a shape, and give a report."""
    report, distinct = [], dict[object, tuple[str, Kernel]]()
    with lease_handle(planner.gpu) as handle:
        context = planner.plan_context(handle)
        for number, outer in enumerate(planner.program.kernels):
            for kernel in () if outer.is_empty(dims) else (*_nested_contenders(outer, dims, context), outer):
                if not all(alternative.is_plain for alternative in kernel.alternatives):
                    title = heading(number, outer) + ("" if kernel is outer else f", its {describe(kernel)}")
                    distinct.setdefault(planner.identity(kernel, dims), (title, kernel))
        with tqdm(distinct.values(), "tuning", unit="kernel", leave=False) as progress:
            for title, kernel in progress:
                report.append("\n  ".join([title, *_KernelTuner(planner, kernel, dims, context).run()]))
    return "".join(f"{entry}\n" for entry in report) or "no kernel has a choice of plans\n"


def _nested_contenders(kernel: Kernel, dims: Dims, context: PlanContext) -> Iterator[Kernel]:
    """The kernels within those alternatives that may win."""
    ranking = ranked(kernel, dims, context)
    for id, alternative in kernel.by_id.items():
        is_fast = not alternative.is_plain and id not in ranking.last_resorts
        if is_fast or alternative.only_kernels or id == ranking.candidates[0].id:
            for inner in leaves(alternative, Kernel):
                yield from (*_nested_contenders(inner, dims, context), inner)


class _KernelTuner:
    """The tuning of one kernel at one shape, on made-up weights."""

    def __init__(self, planner: Planner, kernel: Kernel, dims: Dims, context: PlanContext) -> None:
        self._planner, self._kernel, self._dims, self._context = planner, kernel, dims, context
        self._constants = planner.constants.for_trials()

    def run(self) -> list[str]:
        """Plan the candidates, time those that are right, and remember the fastest. Gives the lines of a report."""
        ranking = ranked(self._kernel, self._dims, self._context)
        untuned = self._planner.first_that_plans(
            self._kernel, ranking.candidates, self._dims, self._context, self._constants
        )
        ids = [id for id in self._admissible(untuned[0].alternative) if id not in ranking.last_resorts]
        jobs = [(id, search) for id in ids for search in self._searches(id, untuned[0].alternative)]
        others = itertools.chain(*self._planner.in_parallel(lambda job, context: self._found(*job, context), jobs))
        bench = Bench(self._kernel, self._dims, self._context, self._constants)
        if not bench.can_tell:
            return ["left untuned: made-up inputs give no finite result to check the candidates by"]
        results: list[_Result] = []
        dropped = []
        # A gain of a few percent is not worth doubling a model's memory, unless the user has set the bound.
        room = self._context.limits.workspace or max(2 * self._scratch(untuned[0]), _FREE_WORKSPACE)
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
            choice, plans = self._plan(Candidate(PLAIN), self._context)
            results.append(_Result(choice, bench.seconds(plans, 0)))
        return [*self._conclude(untuned[0], results), *dropped]

    def _conclude(self, untuned: Choice, results: list[_Result]) -> list[str]:
        """Remember the fastest result, unless it gains too little on the untuned one, and say which it is."""
        winner = min(results, key=lambda result: result.seconds * (_WORTHWHILE if result.choice is untuned else 1))
        self._planner.remember(self._kernel, self._dims, winner.choice.candidate)
        before = f"{results[0].seconds * 1e6:.1f} µs" if results[0].choice is untuned else "wrong"
        return [f"{winner.seconds * 1e6:.1f} µs, the best of {len(results)}; untuned {before}", _name(winner.choice)]

    def _plan(self, candidate: Candidate, context: PlanContext) -> Planned:
        return self._planner.planned(self._kernel, candidate, self._dims, context, self._constants)

    def _scratch(self, choice: Choice) -> int:
        """The bytes that a choice needs besides its operands."""
        return choice.workspace + sum(fixed(view.bytes) for view in hoisted(choice.alternative, self._dims))

    def _admissible(self, untuned: Alternative) -> list[str]:
        """The ids of the alternatives that may win. Where the `algorithm` preference can be met, it holds."""

        def algorithms(alternative: Alternative) -> list[str]:
            return [graph.algorithm for graph in leaves(alternative, CudnnGraph)]

        is_free = self._kernel.preferred_algorithm == "auto"
        return [id for id, each in self._kernel.by_id.items() if is_free or algorithms(each) == algorithms(untuned)]

    def _searches(self, id: str, untuned: Alternative) -> list[Search]:
        alternative = self._kernel.by_id[id]
        return PLANNERS[alternative.lead.kind].searches(
            alternative.lead, alternative, untuned, self._dims, self._context
        )

    def _found(self, id: str, search: Search, context: PlanContext) -> list[Planned]:
        """The plans of the first settings of a search that have any."""
        found: list[Planned] = []
        for setting in search.settings:
            if len(found) == search.most:
                break
            with contextlib.suppress(Refused, OutOfMemory):
                found.append(self._plan(Candidate(id, setting), context))
        return found


def _name(choice: Choice) -> str:
    return f"{choice.alternative.title}: {'; '.join(choice.engines)}"
