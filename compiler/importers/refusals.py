"""Refusals: the reasons why parts of a model cannot be imported, and the one error that gathers them."""

from cgraph.grammar.diagnostics import Code, CompileError, Diagnostic, Mistake, counted, quoted
from cgraph.grammar.text import printable

MALFORMED = (ValueError, TypeError, IndexError, AttributeError, ZeroDivisionError, OverflowError)
"""What a converter raises for arguments that its operator does not take."""


def refusal(reason: str) -> Mistake:
    """The exception for one part of a model. Whoever catches it says which part that was."""
    return Mistake(Code.IMPORT, reason)


def expect(holds: object, reason: str) -> None:
    """Raises a refusal unless the condition holds."""
    if not holds:
        raise refusal(reason)


def failure(message: str, help: str | None = None) -> CompileError:
    """The error that ends an import, as the user sees it."""
    return CompileError([Diagnostic(Code.IMPORT, printable(message), help=help)])


class Refusals:
    """The nodes that have been refused so far, grouped by operator and reason."""

    def __init__(self) -> None:
        self._nodes: dict[tuple[str, str | None], list[str]] = {}

    def add(self, operator: str, node: str, reason: str | None = None) -> None:
        """Notes a refused node. With no `reason`, the operator is not supported in any form."""
        self._nodes.setdefault((operator, reason), []).append(node)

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
        quantised = any("Quant" in name or name.startswith("QLinear") or "Integer" in name for name in operators)
        help = "import the model as it was before it was quantised" if quantised else None
        raise CompileError([Diagnostic(Code.IMPORT, printable(message), notes=(*map(printable, notes),), help=help)])
