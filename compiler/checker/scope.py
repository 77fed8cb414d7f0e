"""Scopes: the names in effect at a point of the program, and the calls and loops that led there."""

from __future__ import annotations

from collections import ChainMap
from dataclasses import field, replace
from typing import NoReturn

from cgraph.compiler.checker.cell_body import CellBody
from cgraph.compiler.checker.constants import CONSTANTS, LITERALS
from cgraph.compiler.ops.call import Prefix
from cgraph.compiler.ops.suggestions import TYPE_NAMES
from cgraph.grammar import syntax
from cgraph.grammar.diagnostics import POISON, Code, Diagnostic, Mistake, Related, misspelt, warn
from cgraph.grammar.frozen import frozen
from cgraph.grammar.text import Source, Span


class Consequence(Exception):
    """Something failed only because of a mistake that has been reported."""


def unpoisoned(values: list[object]) -> list[object]:
    """Returns `values`, or raises `Consequence` if an earlier mistake left any of them as `POISON`."""
    if any(value is POISON for value in values):
        raise Consequence
    return values


@frozen
class Scope:
    """The environment in which code is evaluated.

    names: the variables. Each iteration of a loop adds a map.
    prefix: what qualifies the names of layers and weights.
    callers: the calls that led here, outermost first.
    loops: for each `for` around it, an object that identifies that run of the loop, and the current index.
    cell_body: the body of the cell that it lies in, if any.
    path: what qualifies the names of its variables, for those who fetch their values.
    trail: both the calls and the loop iterations, innermost first, for the notes of a diagnostic.
    counted: whether all of its steps were counted ahead by the `UnrollEstimate`.
    """

    names: ChainMap[str, object] = field(default_factory=ChainMap)
    prefix: Prefix = field(default_factory=Prefix)
    callers: tuple[syntax.Call, ...] = ()
    loops: tuple[tuple[object, int], ...] = ()
    cell_body: CellBody | None = None
    path: str = ""
    trail: tuple[syntax.Call | tuple[syntax.Range, int], ...] = ()
    counted: bool = False

    def lookup(self, name: str) -> object:
        try:
            value = self.names[name]
        except KeyError:
            value = CONSTANTS[name] if name in CONSTANTS else self._refuse(name)
        if value is POISON:
            raise Consequence
        return value

    def _refuse(self, name: str) -> NoReturn:
        known = {TYPE_NAMES[name]} if name in TYPE_NAMES else {*self.names, *CONSTANTS} - {"True", "False", "None"}
        raise misspelt(Code.UNKNOWN_NAME, f"`{name}` is not defined", TYPE_NAMES.get(name, name), sorted(known))

    def bind(self, name: str, value: object) -> None:
        if name in LITERALS:
            raise Mistake(Code.DUPLICATE, f"`{name}` is a constant, and cannot be given another value")
        if name != "_":
            self.names[name] = value

    def iteration(self, run: object, over: syntax.Range, index: int) -> Scope:
        """The scope of one iteration of a loop. `run` identifies this run of the whole loop."""
        loops, trail = (*self.loops, (run, index)), ((over, index), *self.trail)
        scope = replace(self, names=self.names.new_child(), loops=loops, trail=trail)
        scope.bind(over.variable, index)
        return scope

    def entering(self, call: syntax.Call) -> Scope:
        """The scope of the body of a block or cell, which sees none of its caller's variables."""
        return replace(self, names=ChainMap(), callers=(*self.callers, call), trail=(call, *self.trail))

    def related(self) -> tuple[Related, ...]:
        """The notes that tell a diagnostic's reader which calls and iterations led here."""
        return tuple(map(_related, self.trail))


def _related(entry: syntax.Call | tuple[syntax.Range, int]) -> Related:
    if isinstance(entry, syntax.Call):
        return Related(f"in `{entry.name}`, called on line {entry.span.line}", entry.span)
    over, index = entry
    return Related(f"where `{over.variable}` is {index}, in the `for` on line {over.span.line}", over.span)


class SharingWatch:
    """Warns when a `for` gives one name to several layers, which is more often a slip than a wish."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._first_use: dict[tuple[str, tuple[Span, ...]], dict[object, int]] = {}
        self._warned: set[str] = set()

    def claim(self, name: str, scope: Scope, span: Span) -> None:
        """Notes a use of a layer's or weight's name. Warns if another iteration used it at the same place."""
        place = (*(call.span for call in scope.callers), span)
        first = self._first_use.setdefault((name, place), dict(scope.loops))
        if name not in self._warned and any(first.get(run, index) != index for run, index in scope.loops):
            self._warned.add(name)
            message = f"every turn of a `for` shares the weights of `{name}`"
            help = 'put its index in the name, as in "{i}"'
            warn(Diagnostic(Code.SHARED_IN_LOOP, message, span, help=help, related=scope.related()), self._source)
