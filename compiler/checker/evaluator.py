"""Evaluates expressions at compile time. What a call does is left to a subclass."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence

from cgraph.compiler.checker import operators
from cgraph.compiler.checker.arguments import Piped
from cgraph.compiler.checker.budget import Budget
from cgraph.compiler.checker.cell_body import Keywords
from cgraph.compiler.checker.scope import Consequence, Scope, unpoisoned
from cgraph.compiler.ir.graph import Builder, Value
from cgraph.compiler.ir.printing import literal
from cgraph.compiler.ir.types import DType
from cgraph.compiler.ops.registry import check_argument
from cgraph.grammar import limits, syntax
from cgraph.grammar.diagnostics import POISON, Code, Mistake, located
from cgraph.grammar.text import Span

# What a stage of a pipe costs. With one more step for a loop's iteration, it is so much that a count of steps also
# foresees too many operations.
_STEPS_IN_A_STAGE = limits.STEPS // limits.OPERATIONS - 1


class Evaluator(ABC):
    """A tree-walking interpreter for expressions, pipes and loops.

    A value is a Python constant, a tuple for a list, a symbolic size, or a `Value` for a tensor. Where a method takes
    `one`, that says whether a single result is needed.
    """

    def __init__(self, definitions: Mapping[str, syntax.Definition], budget: Budget) -> None:
        self._definitions, self._budget = definitions, budget

    @abstractmethod
    def _lookup(self, name: str, scope: Scope) -> object:
        """The value of a name."""

    @abstractmethod
    def _call(self, call: syntax.Call, piped: Piped | None, scope: Scope, one: bool) -> list[object]:
        """The results of a call."""

    @abstractmethod
    def _builder(self, span: Span, scope: Scope) -> Builder:
        """A builder for the operations that the source at `span` emits."""

    @abstractmethod
    def _record(self, failure: Mistake | Consequence, span: Span, scope: Scope) -> None:
        """Takes note of a failure that evaluation will go on from."""

    def _evaluate(self, expression: syntax.Expression, scope: Scope, lenient: bool = False) -> object:
        """The value of an expression.

        If `lenient`, a mistake is recorded and the value is `POISON`, so that the mistakes beside it are found too.
        """
        self._budget.step(expression.span)
        try:
            if isinstance(expression, syntax.Name):
                return self._lookup(expression.name, scope)
            if isinstance(expression, syntax.Number):
                return operators.within_limits(expression.value)
            return self._budget.deeper(expression.span, self._compound, expression, scope)
        except (Mistake, Consequence) as failure:
            if isinstance(failure, Mistake):
                failure.place_at(expression.span)
            if not lenient:
                raise
            self._record(failure, expression.span, scope)
            return POISON

    def _compound(self, expression: syntax.Expression, scope: Scope) -> object:
        """The value of any expression but a name or a number."""
        match expression:
            case syntax.Binary():
                return self._chain(expression, scope)
            case syntax.String():
                return self._string(expression, scope)
            case syntax.List(span, items):
                values = tuple(unpoisoned([self._evaluate(item, scope, lenient=True) for item in items]))
                self._budget.handle(span, values)
                return values
            case syntax.Comprehension():
                return self._comprehension(expression, scope)
            case syntax.Index(_, items, index):
                return operators.item(self._evaluate(items, scope), self._evaluate(index, scope))
            case syntax.Conditional(_, then, condition, otherwise):
                return self._evaluate(then if operators.truth(self._evaluate(condition, scope)) else otherwise, scope)
            case syntax.Unary(span, spelling, operand):
                return operators.unary(self._builder(span, scope), spelling, self._evaluate(operand, scope))
            case syntax.Comparison():
                return self._comparison(expression, scope)
        return self._results(expression, scope, True)[0]

    def _string(self, string: syntax.String, scope: Scope) -> str:
        texts = []
        for part in string.parts:
            value = part if isinstance(part, str) else self._evaluate(part, scope)
            check_argument("an interpolated value", value, str | float | bool | DType)
            texts.append(str(value) if isinstance(value, str) else literal(value))
        operators.expect_short(sum(map(len, texts)))
        self._budget.handle(string.span, text := "".join(texts))
        return text

    def _chain(self, expression: syntax.Binary, scope: Scope) -> object:
        """Evaluates a chain of binary operators, such as `a + b + c`.

        Its tree leans left. That side is followed in a loop, so that a long sum does not count as deep nesting.
        """
        links = [expression]
        while isinstance(links[-1].left, syntax.Binary):
            links.append(links[-1].left)
        self._budget.step(expression.span, len(links) - 1)
        value = self._evaluate(links[-1].left, scope, lenient=True)
        for link in reversed(links[1:]):
            try:
                value = self._binary(link, value, scope)
            except (Mistake, Consequence) as failure:
                self._record(failure, link.span, scope)
                value = POISON
        return self._binary(expression, value, scope)

    def _binary(self, link: syntax.Binary, left: object, scope: Scope) -> object:
        """Applies one operator of a chain to the value so far. `and` and `or` short-circuit, except on a tensor."""
        spelling = link.operator
        if spelling in ("and", "or") and not isinstance(unpoisoned([left])[0], Value):
            return self._evaluate(link.right, scope) if operators.truth(left) == (spelling == "and") else left
        left, right = unpoisoned([left, self._evaluate(link.right, scope, lenient=True)])
        result = operators.binary(self._builder(link.span, scope), spelling, left, right)
        if isinstance(result, str | tuple):
            self._budget.handle(link.span, result)
        return result

    def _comparison(self, expression: syntax.Comparison, scope: Scope) -> object:
        """Evaluates a comparison, which may be chained as in Python: `0 < x < 3`."""
        builder, result = self._builder(expression.span, scope), object()
        pairs = itertools.pairwise(self._evaluate(operand, scope) for operand in expression.operands)
        for spelling, (left, right) in zip(expression.operators, pairs):
            self._budget.handle(expression.span, left, right)
            link = operators.binary(builder, spelling, left, right)
            result = operators.binary(builder, "and", result, link) if isinstance(result, Value) else link
            if result is False:
                break
        return result

    def _comprehension(self, comprehension: syntax.Comprehension, scope: Scope) -> object:
        over = comprehension.range
        scopes = self._iterations(over, self._range(over, scope), scope)
        values = tuple([self._evaluate(comprehension.item, inner) for inner in scopes])
        self._budget.handle(comprehension.span, values)
        return values

    def _range(self, over: syntax.Range, scope: Scope) -> range:
        start, stop = self._evaluate(over.start, scope), self._evaluate(over.stop, scope)
        with located(over.span):
            for bound in (start, stop):
                check_argument("the bound of a range", bound, int)
            assert isinstance(start, int) and isinstance(stop, int)
            if stop - start > limits.LENGTH:
                raise Mistake(Code.LIMIT, f"a range has at most {limits.LENGTH} steps, found {stop - start}")
        return range(start, stop)

    def _iterations(self, over: syntax.Range, indices: range, scope: Scope) -> Iterator[Scope]:
        """A scope for each iteration of a loop, with its variable bound."""
        run = object()
        with located(over.span):
            for index in indices:
                self._budget.step(over.span)
                yield scope.iteration(run, over, index)

    def _results(self, expression: syntax.Expression, scope: Scope, one: bool) -> list[object]:
        """The values of an expression. Only a call or a pipe can have several."""
        if isinstance(expression, syntax.Call):
            self._budget.step(expression.span)
            return self._call(expression, None, scope, one)
        if isinstance(expression, syntax.Pipe):
            piped = Piped(self._evaluate(expression.source, scope, lenient=True), expression.source)
            return unpoisoned(self._stages(expression.stages, piped, scope, one))
        return [self._evaluate(expression, scope)]

    def _arguments(self, call: syntax.Call, piped: Piped | None, scope: Scope) -> tuple[list[object], Keywords]:
        """Evaluates a call's positional arguments, starting with any piped value, and its keywords."""
        positional = [piped.value] if piped else []
        positional += [self._evaluate(each, scope, lenient=True) for each in call.arguments]
        keywords = [(keyword.name, self._evaluate(keyword.value, scope, lenient=True)) for keyword in call.keywords]
        self._budget.handle(call.span, *positional, *(value for _, value in keywords))
        return positional, keywords

    def _stages(
        self, stages: Sequence[syntax.Call | syntax.Loop], piped: Piped, scope: Scope, one: bool
    ) -> list[object]:
        """Passes a value through the stages of a pipe, and returns the results of the last.

        The stages after a mistake are given `POISON`, and are checked as far as they can be.
        """
        results = [piped.value]
        for stage in stages:
            single = one or stage is not stages[-1]
            try:
                if isinstance(stage, syntax.Loop):
                    results = self._budget.deeper(stage.span, self._loop, stage, piped, scope, single)
                else:
                    self._budget.step(stage.span, _STEPS_IN_A_STAGE)
                    results = self._call(stage, piped, scope, single)
            except (Mistake, Consequence) as failure:
                self._record(failure, stage.span, scope)
                results = [POISON]
            piped = Piped(results[0])
        return results

    def _loop(self, loop: syntax.Loop, piped: Piped, scope: Scope, one: bool) -> list[object]:
        """Unrolls a `for` in a pipe: each iteration takes the first result of the one before."""
        results, indices = [piped.value], self._range(loop.range, scope)
        for index, inner in zip(indices, self._iterations(loop.range, indices, scope)):
            results = self._stages(loop.stages, Piped(results[0]), inner, one or index != indices[-1])
            if results[0] is POISON:  # every further iteration would find the same
                break
        return results
