"""Refusals: the reasons why parts of a model cannot be imported, and the one error that gathers them."""

from collections.abc import Iterable

from cgraph.grammar.diagnostics import Code, CompileError, Diagnostic, Mistake, counted, quoted
from cgraph.grammar.text import printable

MALFORMED = (ValueError, TypeError, IndexError, AttributeError, ZeroDivisionError, OverflowError)
"""What a converter raises for arguments that its operator does not take."""


def refusal(reason: str, help: str | None = None) -> Mistake:
    """The exception for one part of a model, with a way out as `help`. Whoever catches it says which part that was."""
    return Mistake(Code.IMPORT, reason, help)


def expect(holds: object, reason: str, help: str | None = None) -> None:
    """Raises a refusal unless the condition holds."""
    if not holds:
        raise refusal(reason, help)


def failure(message: str, help: str | None = None, notes: Iterable[str] = ()) -> CompileError:
    """The error that ends an import, as the user sees it."""
    help = help and printable(help)
    return CompileError([Diagnostic(Code.IMPORT, printable(message), notes=(*map(printable, notes),), help=help)])


class Refusals:
    """The nodes that have been refused so far, grouped by operator and reason."""

    def __init__(self) -> None:
        self._nodes: dict[tuple[str, str | None], dict[str, None]] = {}
        self._helps: dict[str, dict[str, None]] = {}  # the operators that each way out is for

    def add(self, operator: str, node: str, reason: str | None = None, help: str | None = None) -> None:
        """Notes a refused node, and a way out. With no `reason`, the operator is not supported in any form."""
        self._nodes.setdefault((operator, reason), {})[node] = None
        if help:
            self._helps.setdefault(help, {})[operator] = None

    def check(self, subject: str) -> None:
        """Raises one error that lists every refusal, if there is any."""
        if not self._nodes:
            return
        operators = dict.fromkeys(operator for operator, _ in self._nodes)
        message = f"cannot import {subject}, because of {counted(len(operators), 'operator')}: {quoted(operators)}"
        notes = (
            f"`{operator}`{f': {reason}' if reason else ' is not supported'}; at {quoted(nodes)}"
            for (operator, reason), nodes in self._nodes.items()
        )
        helps = (help if some == operators else f"for {quoted(some)}, {help}" for help, some in self._helps.items())
        raise failure(message, "; ".join(helps) or None, notes)
