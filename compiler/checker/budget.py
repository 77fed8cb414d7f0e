"""Bounds the work of evaluating a program at compile time: by `grammar.limits`, and by Python's stack."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar, TypeVarTuple

from cgraph.compiler.threads import in_threads
from cgraph.grammar import limits
from cgraph.grammar.text import Span

Result = TypeVar("Result")
Given = TypeVarTuple("Given")

_LEVELS_ON_A_STACK = 20
_CHARACTERS_IN_AN_ITEM = 16


class Excess(Exception):
    """The program as a whole exceeds a limit. Unlike a `Mistake`, this ends the check."""

    def __init__(self, message: str, span: Span) -> None:
        super().__init__(message)
        self.message, self.span = message, span


class Budget:
    """Counts the work of one check, and raises `Excess` when a count passes its limit.

    steps: the expressions, stages and loop iterations evaluated so far.
    items: the list items handled so far. A string counts as one item for every `_CHARACTERS_IN_AN_ITEM`.
    """

    def __init__(self) -> None:
        self.steps = self.items = self._operations = self._depth = 0

    def close(self) -> None:
        """Uses up the steps. After an interrupt, this stops a thread that is still at work."""
        self.steps = limits.STEPS

    def step(self, span: Span, count: int = 1) -> None:
        """Counts steps of evaluation."""
        self.steps += count
        if self.steps > limits.STEPS:
            raise Excess(f"the program unrolls to more than {limits.STEPS:,} steps", span)

    def operation(self, span: Span) -> None:
        """Counts one node of the graph."""
        self._operations += 1
        if self._operations > limits.OPERATIONS:
            raise Excess(f"the program unrolls to more than {limits.OPERATIONS:,} operations and weights", span)

    def handle(self, span: Span, *values: object) -> None:
        """Counts the items of lists and strings, at every depth, since a short list may hold another many times."""
        level: Sequence[object] = values
        for _ in range(limits.LIST_DEPTH + 1):
            lists = [each for each in level if type(each) is tuple]
            characters = sum([len(each) for each in level if type(each) is str])
            self.items += sum(map(len, lists)) + characters // _CHARACTERS_IN_AN_ITEM
            if self.items > limits.ITEMS:
                raise Excess(f"the program's lists and strings come to more than {limits.ITEMS:,} items", span)
            if not lists:
                return
            level = [item for each in lists for item in each]
        raise Excess(f"lists are nested more than {limits.LIST_DEPTH} deep", span)

    def deeper(self, span: Span, function: Callable[[*Given], Result], *arguments: *Given) -> Result:
        """Calls `function` one level of nesting down.

        Python's recursion limit is the application's to set, and counts the caller's frames too. So deep levels run on
        further threads, each with a stack of its own, while this one waits.
        """
        if self._depth == limits.NESTING:
            raise Excess(f"this is nested too deeply: more than {limits.NESTING} levels", span)
        self._depth += 1
        try:
            if self._depth % _LEVELS_ON_A_STACK:
                return function(*arguments)
            return in_threads(lambda given: function(*given), [arguments], 1)[0]
        finally:
            self._depth -= 1
