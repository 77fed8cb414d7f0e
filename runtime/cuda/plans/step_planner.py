"""What the runtime has to know of each kind of step: how to plan it, how fast it is, and what tuning may try."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Generic, TypeVar

from cgraph.compiler.ir.sizes import Dims
from cgraph.compiler.kernels.program import Alternative, Kernel
from cgraph.compiler.kernels.step import Step
from cgraph.grammar.frozen import frozen
from cgraph.runtime.caches.tuning import Setting
from cgraph.runtime.cuda.plans.plan import Plan, PlanContext

if TYPE_CHECKING:  # so that a loop can be planned, and tested, without CuPy
    from cgraph.runtime.cuda.device.memory import ConstantStore

OwnStep = TypeVar("OwnStep", bound=Step)


@frozen
class Request:
    """What steps are to be planned for.

    setting: how the leading step is to run, or `None` to let its heuristics say.
    plan_steps: plans the steps within a step, with no setting.
    plan_kernel: plans a nested kernel, which makes its own choice.
    """

    dims: Dims
    context: PlanContext
    constants: ConstantStore
    setting: Setting | None
    plan_steps: Callable[[Sequence[Step]], list[Plan]]
    plan_kernel: Callable[[Kernel], list[Plan]]


@frozen
class Preference:
    """The ids of a kernel's alternatives, best first, and the reason for that order, if there is one to give."""

    ids: list[str]
    reason: str | None = None


@frozen
class Search:
    """Settings for tuning to try in order, until the `most` that it wants have a plan. Searches run in parallel."""

    settings: Sequence[Setting | None]
    most: int = 1


class StepPlanner(Generic[OwnStep]):
    """The runtime's side of one kind of step. It needs `plan`, and `searches` if the kind has settings."""

    def plan(self, step: OwnStep, request: Request) -> list[Plan]:
        """Build the step's launches. Raises `Refused` if it cannot run at this shape."""
        raise NotImplementedError

    def reorder(self, kernel: Kernel, preference: Preference, dims: Dims, context: PlanContext) -> Preference:
        """Move the alternatives of its own kind to where they belong at this shape. Lowering's order may well stand."""
        return preference

    def time_step_microseconds(self, step: OwnStep, dims: Dims, context: PlanContext) -> float | None:
        """How long one time step should take, if it runs a recurrent layer. The input's product is left out."""
        return None

    def starting_microseconds(self, step: OwnStep, dims: Dims, context: PlanContext) -> float:
        """How long such a step takes whatever the number of time steps."""
        return 0

    def searches(
        self, step: OwnStep, alternative: Alternative, untuned: Alternative, dims: Dims, context: PlanContext
    ) -> list[Search]:
        """What tuning tries for an `alternative` that the step leads, when the heuristics have chosen `untuned`."""
        return [Search([None])]
