"""What a model has that cannot be imported, gathered into one error."""

from cgraph.grammar.diagnostics import Code, CompileError, Diagnostic, Mistake, counted, quoted
from cgraph.grammar.text import printable

MALFORMED = (ValueError, TypeError, IndexError, AttributeError, ZeroDivisionError, OverflowError)
"""What a converter raises for arguments that its operator does not take."""


def refusal(reason: str) -> Mistake:
    return Mistake(Code.IMPORT, reason)


def expect(holds: object, reason: str) -> None:
    if not holds:
        raise refusal(reason)


def failure(message: str, help: str | None = None) -> CompileError:
    return CompileError([Diagnostic(Code.IMPORT, printable(message), help=help)])


class Refusals:
    def __init__(self) -> None:
        self._nodes: dict[tuple[str, str | None], list[str]] = {}

    def add(self, operator: str, node: str, reason: str | None = None) -> None:
        """With no `reason`, the operator is not supported in any form."""
        self._nodes.setdefault((operator, reason), []).append(node)

    def check(self, subject: str) -> None:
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
