"""Counts ahead the steps that a loop or a block is sure to take, so that a vast one is refused before it runs.

It runs the program without its operations, so most tensors are unknown. `POISON` stands for any unknown value. A rough
count leaves loop indices and parameters unknown too: one iteration stands for all of a loop's, and one call for all of
a block's. Only where a range or a condition then turns out unknown does it go through them one by one.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

from cgraph.compiler.checker.arguments import Piped
from cgraph.compiler.checker.budget import Budget, Excess
from cgraph.compiler.checker.constants import CONSTANTS, INITIALIZERS
from cgraph.compiler.checker.evaluator import Evaluator
from cgraph.compiler.checker.operators import item, truth
from cgraph.compiler.checker.scope import Consequence, Scope, unpoisoned
from cgraph.compiler.ir.graph import Builder, Graph, Value
from cgraph.compiler.library import OPERATIONS
from cgraph.grammar import syntax
from cgraph.grammar.diagnostics import POISON, Mistake
from cgraph.grammar.text import Span


class _Faulty(Exception):
    """The program has a mistake, which the checker will come to, and which says more than a count would."""


class UnrollEstimate(Evaluator):
    """An evaluator that only counts steps. It raises `Excess` if the checker would run out of them.

    _blocks: each block's rough count, and whether that is complete.
    _rough: whether a rough count is under way.
    _complete: whether the current count covers everything. An unknown range or condition makes it skip code.
    """

    def __init__(self, definitions: Mapping[str, syntax.Definition], budget: Budget) -> None:
        super().__init__({name: each for name, each in definitions.items() if each.kind != "graph"}, budget)
        self._scratch = Graph("estimate")
        self._blocks: dict[str, tuple[int, bool]] = {}
        self._rough, self._complete = False, True

    def check_loop(self, loop: syntax.Loop | syntax.Comprehension, scope: Scope) -> None:
        """Raises `Excess` if unrolling the loop is sure to pass a limit."""
        if isinstance(loop, syntax.Loop):
            self._check(loop.range.span, lambda: self._loop(loop, Piped(POISON), scope, True))
        else:
            self._check(loop.range.span, lambda: self._comprehension(loop, scope))

    def check_block(self, call: syntax.Call, given: Mapping[str, object], scope: Scope) -> bool:
        """Raises `Excess` if inlining the block is sure to pass a limit. Returns whether all of it was counted."""
        self._check(call.span, lambda: self._block(call, given, scope))
        return self._complete

    def _check(self, span: Span, run: Callable[[], object]) -> None:
        """Runs a count, reports any excess at `span`, and gives the budget back what the count spent."""
        spent, self._complete = (self._budget.steps, self._budget.items), True
        try:
            run()
        except Excess as excess:
            raise Excess(excess.message, span) from None
        except (_Faulty, Mistake, Consequence):
            self._complete = False  # the count so far was within the limit
        self._budget.steps, self._budget.items = spent

    def _roughly(self, run: Callable[[], object]) -> tuple[int, bool]:
        """A rough count of `run`: its steps, which are not spent, and whether the count is complete."""
        before = self._budget.steps, self._budget.items, self._rough, self._complete
        self._rough = self._complete = True
        try:
            run()
            return self._budget.steps - before[0], self._complete
        finally:
            self._budget.steps, self._budget.items, self._rough, self._complete = before

    def _settles(self, steps: int, complete: bool, span: Span) -> bool:
        """Spends a rough count, and returns whether that will do.

        If it is within the limit and a better count can be had, the steps are given back and the answer is no.
        """
        self._budget.step(span, steps)
        if complete or self._rough:
            self._complete &= complete
            return True
        self._budget.steps -= steps
        return False

    def _repeat(self, over: syntax.Range, scope: Scope, iterate: Callable[[Scope], object]) -> None:
        """Counts a loop: as a multiple of one iteration if that will do, or else iteration by iteration."""
        try:
            indices = self._range(over, scope)
        except Consequence:
            self._complete = False
            return
        if indices:
            any_iteration = scope.iteration(object(), over, indices[0])
            any_iteration.bind(over.variable, POISON)
            steps, complete = self._roughly(lambda: iterate(any_iteration))
            if not self._settles(len(indices) * (1 + steps), complete, over.span):
                for inner in self._iterations(over, indices, scope):
                    iterate(inner)

    def _loop(self, loop: syntax.Loop, piped: Piped, scope: Scope, one: bool) -> list[object]:
        self._repeat(loop.range, scope, lambda inner: self._stages(loop.stages, Piped(POISON), inner, one))
        return [POISON]

    def _comprehension(self, comprehension: syntax.Comprehension, scope: Scope) -> object:
        self._repeat(comprehension.range, scope, lambda inner: self._evaluate(comprehension.item, inner, lenient=True))
        raise Consequence

    def _compound(self, expression: syntax.Expression, scope: Scope) -> object:
        if not isinstance(expression, syntax.Conditional):
            return super()._compound(expression, scope)
        condition = self._evaluate(expression.condition, scope, lenient=True)
        self._complete &= condition is not POISON
        return self._evaluate(expression.then if truth(unpoisoned([condition])[0]) else expression.otherwise, scope)

    def _call(self, call: syntax.Call, piped: Piped | None, scope: Scope, one: bool) -> list[object]:
        positional, keywords = self._arguments(call, piped, scope)
        if call.name in self._definitions:
            names = (parameter.name for parameter in self._definitions[call.name].parameters)
            self._block(call, dict([*zip(names, positional), *keywords]), scope)
        elif call.name not in OPERATIONS and call.name not in INITIALIZERS:
            raise _Faulty
        match call.name, positional:
            case "size", [Value(shape=shape), int(dim)] if "size" not in self._definitions:
                return [item(shape, dim)]
        raise Consequence

    def _block(self, call: syntax.Call, given: Mapping[str, object], scope: Scope) -> None:
        """Counts a call of a block. A cell counts as a block, though it is checked once for each layer."""
        if any(caller.name == call.name for caller in scope.callers):
            raise _Faulty
        if call.name not in self._blocks:
            self._blocks[call.name] = self._roughly(lambda: self._body(call, None, scope))
        if not self._settles(*self._blocks[call.name], call.span):
            self._body(call, given, scope)

    def _body(self, call: syntax.Call, given: Mapping[str, object] | None, caller: Scope) -> None:
        """Counts a block's statements. If `given` is `None`, every parameter is unknown."""
        block, scope = self._definitions[call.name], caller.entering(call)
        scope.names.update({size.name: POISON for each in block.parameters for _, size in each.named_sizes})
        for parameter in block.parameters:
            if given is not None and parameter.name not in given and parameter.default:
                scope.bind(parameter.name, self._evaluate(parameter.default, scope, lenient=True))
            else:
                scope.bind(parameter.name, (given or {}).get(parameter.name, POISON))
        for statement in block.body:
            if not isinstance(statement, syntax.Assignment):
                scope.bind(statement.name, POISON)
                continue
            value = self._evaluate(statement.value, scope, lenient=True)
            for target in statement.targets:
                scope.bind(target.name, POISON if len(statement.targets) > 1 else value)

    def _lookup(self, name: str, scope: Scope) -> object:
        if name not in scope.names and name not in CONSTANTS:
            raise Consequence  # it may be a dimension that an operation measures
        return scope.lookup(name)

    def _builder(self, span: Span, scope: Scope) -> Builder:
        return Builder(self._scratch, span)

    def _record(self, failure: Mistake | Consequence, span: Span, scope: Scope) -> None:
        if isinstance(failure, Mistake):
            raise _Faulty
