"""Traces a `for` loop as its first step, and one more that stands for the rest. `induction.py` proves that it does."""

import contextlib
import functools
import itertools
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NoReturn
from unittest import mock

import torch
from torch.utils import _pytree as pytree

from cgraph.compiler.importers.from_torch.eager import random_states
from cgraph.compiler.importers.from_torch.places import current_place, in_library, module_frames, place_of
from cgraph.compiler.importers.from_torch.plans import Doubt, Plan, Plans
from cgraph.compiler.importers.from_torch.tracing.assertions import ValueBranch
from cgraph.compiler.importers.from_torch.tracing.assumptions import Assumptions
from cgraph.compiler.importers.from_torch.tracing.bytecode import is_for_statement, tests_identity
from cgraph.compiler.importers.from_torch.tracing.induction import TESTS_IDENTITY, Induction
from cgraph.compiler.importers.from_torch.tracing.memory import Borrowing, node_of
from cgraph.compiler.importers.from_torch.tracing.steps import Run, Steps
from cgraph.compiler.importers.from_torch.tracing.variables import SYMBOLIC, Variables
from cgraph.compiler.importers.refusals import refusal


class Loops:
    """Traces the loops over `Steps`, and watches what the module does with the number of a step.

    steps: the plan of the loop for the symbol of each step's number.
    """

    def __init__(self, root: Any, plans: Plans, assumptions: Assumptions, steps: dict[Any, Plan]) -> None:
        self._root, self._plans, self._assumptions, self.steps = root, plans, assumptions, steps
        self._doubts: list[Doubt] = []
        self._open: list[Plan] = []  # the loops whose last step is being traced
        self._borrowings: list[tuple[Plan, Borrowing]] = []
        assumptions.of_steps = self._decided

    @contextlib.contextmanager
    def rolling(self) -> Iterator[None]:
        """Surrounds a trace. At the end it raises any `Doubt`, even one that the module has caught."""

        @functools.wraps(called := self._root.forward)
        def forward(*args: Any, **kwargs: Any) -> Any:
            result = called(*args, **kwargs)
            self._finish(result)
            return result

        with contextlib.ExitStack() as stack:
            for kind, name in itertools.product(SYMBOLIC, ("__repr__", "__hash__")):
                stack.enter_context(mock.patch.object(kind, name, self._watched(getattr(kind, name))))
            stack.enter_context(mock.patch.object(self._root, "forward", forward))
            try:
                yield
            except Exception as error:
                if not (isinstance(error, ValueBranch) or self._assumptions.assertions.is_guessing):
                    self.failed(error)
                raise
            finally:
                if self._doubts:
                    raise self._doubts[0]

    def _finish(self, result: Any) -> None:
        """Checks the loops, once the module has returned."""
        for plan in self._open:
            self._doubt(plan, "it is left early")
        for plan, borrowing in self._borrowings:
            if not borrowing.is_safe([node_of(each) for each in pytree.tree_leaves(result) if torch.is_tensor(each)]):
                self._doubt(plan, "a tensor that it hands on shares its memory with one that is written in place")

    def failed(self, error: Exception) -> None:
        """Notes a doubt if a loop's last step has failed, as its first did not. The module may catch the error."""
        for plan in self._open[-1:]:
            self._doubts.append(
                Doubt(
                    plan,
                    f"one step cannot be traced for all ({type(error).__name__})",
                    place_of(error) or current_place(),
                )
            )

    def outdated(self) -> NoReturn:
        reason = "it changes a list while a loop goes over that"
        for plan in self._open[-1:]:
            self._doubt(plan, reason)
        raise refusal(reason, "go over a copy of the list")

    def holds(self, test: Any) -> bool:
        return bool(test) if self.has_step(test) else self._assumptions.branch(test)

    def has_step(self, number: Any) -> bool:
        return isinstance(number, SYMBOLIC) and not self.steps.keys().isdisjoint(number.node._expr.free_symbols)

    def over(self, steps: Steps) -> Iterator[Any]:
        frame = sys._getframe(2)
        if frame.f_code is torch.Tensor.__iter__.__code__ and frame.f_back:
            frame = frame.f_back
        if steps.run and is_for_statement(frame.f_code, frame.f_lasti):
            plan, count = self._plans.by_site[frame.f_code, frame.f_lasti], steps.run.count
            plan.place, plan.is_dynamic = current_place(), plan.is_dynamic or not isinstance(count, int)
            if self._plans.rolls(count) and not (plan.doubt or self.has_step(count)):
                return self._rolled(steps.followed(), plan, frame)
        if issubclass(steps.kind, Iterator):
            return steps
        if steps.run and steps.kind is range:  # TorchScript's `while` has one with no end
            return map(steps.run.at, range(steps.run.count))
        return iter(steps.settled() if steps.kind is list else steps.spelt_out())  # a list may grow meanwhile

    def _rolled(self, run: Run, plan: Plan, frame: FrameType) -> Iterator[Any]:
        """Yields the items for the steps that run as they are, and then one for all the rest."""
        frames = [frame, *(each for each in module_frames() if each is not frame and not in_library(each))]
        doubt = functools.partial(self._doubt, plan)
        if tests_identity(frame.f_code, frame.f_globals):
            doubt(TESTS_IDENTITY)
        for number in range(plan.peeled):
            if not self.holds(run.count > number):
                return
            induction = Induction(self, Variables(self._root, frames), doubt, plan.hints, number + 1, run.count)
            yield run.at(number)
        self._open.append(plan)
        drawn = random_states()
        number = [*self._plans.by_site.values()].index(plan)
        yield run.at(induction.begin(number, lambda index: self.steps.update({index.node.expr: plan})))
        self._borrowings.append((plan, induction.end()))
        self._open.remove(plan)
        plan.draws |= drawn != random_states()

    def _doubt(self, plan: Plan, reason: str, **remedies: Any) -> NoReturn:
        self._doubts.append(Doubt(plan, reason, current_place(), **remedies))
        raise self._doubts[-1]

    def _decided(self, node: Any) -> Any:
        """The plain value of a symbolic one that follows from a step's number, or `None` for any other."""
        if not (own := [plan for symbol, plan in self.steps.items() if symbol in node._expr.free_symbols]):
            return None
        is_alone = node.expr.free_symbols <= self.steps.keys()  # a call may not check what PyTorch assumes of a size
        value = node.shape_env._maybe_evaluate_static(node.expr) if is_alone else None
        if value is None:
            self._doubt(own[-1], "what a step does depends on its number")
        return node.pytype(value)

    def _watched(self, method: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """A method of symbolic numbers that would give the module one answer for the numbers of all steps."""

        def watched(number: Any) -> Any:
            if self.has_step(number) and not in_library(sys._getframe(1)):
                self._decided(number.node)
            return method(number)

        return watched
