"""Times each kernel's candidates at a shape, and remembers the fastest that is right."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from tqdm.auto import tqdm

from cgraph.compiler.ir.sizes import Dims
from cgraph.compiler.ir.trees import leaves, with_dims
from cgraph.compiler.ir.types import DType
from cgraph.compiler.lowering.listing import heading
from cgraph.compiler.lowering.program import Alternative, CudnnGraph, CudnnRnn, Kernel
from cgraph.runtime.caches.winners import Candidate
from cgraph.runtime.cuda.bench import Bench
from cgraph.runtime.cuda.context import FAILURES, Context
from cgraph.runtime.cuda.graphs import GraphBuilder
from cgraph.runtime.cuda.handles import lease_handle
from cgraph.runtime.cuda.heuristics import RnnAlgorithm
from cgraph.runtime.cuda.plan import Plan, Refused, Workshop
from cgraph.runtime.cuda.planner import Planner
from cgraph.runtime.cuda.rnn import rnn_settings
from cgraph.runtime.errors import OutOfMemory
from cgraph.runtime.explain import Choice

_Planned = tuple[Choice, list[Plan]]
_ENGINES, _ENGINES_IN_A_DETOUR = (12, 2), (2, 0)  # how many precompiled ones are tried, and how many that compile
_WORTHWHILE = 0.98  # a smaller gain is noise
_HOPELESS = 2
_FREE_WORKSPACE = 64 << 20
# Steps and poles, which can turn a difference in the last place into a large one.
_SENSITIVE = {
    "lt",
    "le",
    "gt",
    "ge",
    "eq",
    "ne",
    "cast",
    "floor_divide",
    "remainder",
    "div",
    "log",
    "sqrt",
    "pow",
    "exp",
}


@dataclass(frozen=True)
class _Result:
    choice: Choice
    seconds: float


def tune(dims: Dims, planner: Planner) -> str:
    """Gives a report."""
    kernels, distinct = planner.program.kernels, dict[object, int]()
    for number, kernel in enumerate(kernels):
        if any(_cudnn_steps(kernel)) and not planner.is_empty(number, dims):
            distinct.setdefault(planner.identity(number, dims), number)
    context = Context(planner.gpu)
    with lease_handle(planner.gpu) as handle, tqdm(distinct.values(), "tuning", unit="kernel", leave=False) as progress:
        trials = (_KernelTuner(planner, number, dims, context, planner.workshop(handle)) for number in progress)
        return "".join(f"{trial.run()}\n" for trial in trials) or "no kernel has a choice of plans\n"


def _cudnn_steps(part: Kernel | Alternative) -> list[CudnnGraph | CudnnRnn]:
    return [*leaves(part, CudnnGraph), *leaves(part, CudnnRnn)]


class _KernelTuner:
    def __init__(self, planner: Planner, number: int, dims: Dims, context: Context, workshop: Workshop) -> None:
        self._planner, self._number, self._dims, self._workshop = planner, number, dims, workshop
        self._kernel, self._constants = planner.program.kernels[number], planner.constants.for_trials()
        self._bench = Bench(self._kernel, dims, context, workshop, self._constants)

    def run(self) -> str:
        untuned = self._plan(list(self._planner.untuned(self._number, self._dims)), self._workshop)
        alternatives = self._admissible(untuned[0].alternative)
        others = itertools.chain(
            *self._planner.in_parallel(lambda each, shop: list(self._plans(each, shop)), alternatives)
        )
        reference = self._reference()
        self._bench.error(reference[1])
        results: list[_Result] = []
        dropped = []
        # A gain of a few percent is not worth doubling a model's memory, unless the user has set the bound.
        room = self._workshop.limits.workspace or max(2 * untuned[0].workspace, _FREE_WORKSPACE)
        for choice, plans in (each for each in (untuned, *others) if each[0].workspace <= room):
            try:
                if self._bench.error(plans) <= self._tolerance():
                    best = min((result.seconds for result in results), default=math.inf)
                    results.append(_Result(choice, self._bench.seconds(plans, _HOPELESS * best)))
                else:
                    dropped.append(f"dropped for a wrong result: {_name(choice)}")
            except (OutOfMemory, *FAILURES) as error:
                if choice is untuned[0]:
                    raise
                dropped.append(f"could not be run: {_name(choice)}: {error}")
        title = heading(self._number, self._kernel)
        if _SENSITIVE.intersection(self._kernel.operations) and not any(
            _cudnn_steps(r.choice.alternative) for r in results
        ):
            return f"{title}\n  left untuned: its result is too sensitive to rounding for candidates to be checked"
        results = results or [_Result(reference[0], self._bench.seconds(reference[1], 0))]
        return "\n  ".join([title, *self._conclude(untuned[0], results), *dropped])

    def _conclude(self, untuned: Choice, results: list[_Result]) -> list[str]:
        winner = min(results, key=lambda result: result.seconds * (_WORTHWHILE if result.choice is untuned else 1))
        sizes = self._planner.identity(self._number, self._dims)[1]
        self._planner.winners[self._number].record(sizes, winner.choice.candidate)
        before = f"{results[0].seconds * 1e6:.1f} µs" if results[0].choice is untuned else "wrong"
        return [f"{winner.seconds * 1e6:.1f} µs, the best of {len(results)}; untuned {before}", _name(winner.choice)]

    def _plan(self, candidates: list[Candidate], workshop: Workshop) -> _Planned:
        return self._planner.first_that_plans(self._number, candidates, self._dims, workshop, self._constants)

    def _reference(self) -> _Planned:
        """A generated kernel, which owes nothing to cuDNN, or else its plainest RNN."""
        last = self._kernel.alternatives[-1]
        setting = (RnnAlgorithm.STANDARD, 0) if _cudnn_steps(last) else None
        return self._plan([Candidate(last.title, setting)], self._workshop)

    def _admissible(self, untuned: Alternative) -> list[Alternative]:
        """Where the `algorithm` preference can be met, it holds."""
        if self._kernel.preferred_algorithm == "auto":
            return list(self._kernel.alternatives)
        family = [graph.algorithm for graph in leaves(untuned, CudnnGraph)]
        return [each for each in self._kernel.alternatives if [g.algorithm for g in leaves(each, CudnnGraph)] == family]

    def _plans(self, alternative: Alternative, workshop: Workshop) -> Iterator[_Planned]:
        step = next(iter(_cudnn_steps(alternative)), None)
        room = list(_ENGINES_IN_A_DETOUR if alternative.detour else _ENGINES)
        try:
            if isinstance(step, CudnnGraph):
                settings = list(GraphBuilder(step, self._dims, workshop).settings())
            else:
                settings = (
                    [(each, False) for each in rnn_settings(with_dims(step, self._dims))] if step else [((), False)]
                )
        except Refused:
            return
        for setting, compiles in dict.fromkeys(settings):
            try:
                if room[compiles]:
                    yield self._plan([Candidate(alternative.title, setting or None)], workshop)
                    room[compiles] -= 1
            except (Refused, OutOfMemory):
                continue

    def _tolerance(self) -> float:
        """Well above honest rounding, and well below a misread operand or a skipped operation."""
        step = _cudnn_steps(self._kernel)[0]
        dtypes = {view.dtype for view in (step.output, *self._kernel.outputs)}
        if DType.BF16 in dtypes:
            return 1e-1
        return 2e-2 if step.tensor_cores or DType.F16 in dtypes else 1e-4 if DType.F32 in dtypes else 1e-10


def _name(choice: Choice) -> str:
    return f"{choice.alternative.title}: {'; '.join(choice.engines)}"
