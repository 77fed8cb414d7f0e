"""Lays out the text of a program that cgraph writes: its expressions, its pipes, and its graph."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from cgraph.compiler.importers.checks import missing_checks
from cgraph.compiler.ir.graph import Condition
from cgraph.compiler.ir.printing import INFIX
from cgraph.compiler.ir.sizes import symbols
from cgraph.compiler.ir.types import TensorType

_WIDTH = 116  # of a line
_SHORT = 56  # the longest expression that is written inside another
_COMPARISON, _SUM, _PRODUCT, _ATOM = range(4)  # how tightly an expression binds
_BINDING = {"add": _SUM, "sub": _SUM} | dict.fromkeys(("mul", "div", "floor_divide", "remainder"), _PRODUCT)


@dataclass(frozen=True)
class Stage:
    """One call in a pipe, without its first argument. Norms and `prelu` have weights, but do not count as layers."""

    callee: str
    arguments: tuple[str, ...]
    is_layer: bool

    def __str__(self) -> str:
        return f"{self.callee}({', '.join(self.arguments)})" if self.arguments else self.callee


@dataclass(frozen=True)
class Expression:
    """The text of an expression, as `source |> stages`.

    binding: how tightly `source` binds, which decides where it needs parentheses.
    title: what to call it if it needs a name.
    """

    source: str
    binding: int = _ATOM
    stages: tuple[Stage, ...] = ()
    title: str = ""

    def nested(self) -> "Expression | None":
        """The expression without pipes, to go inside another; or `None` if that would be hard to read."""
        if len(self.stages) > 1 or any(stage.is_layer for stage in self.stages):
            return None
        flat = self
        if self.stages:
            (stage,) = self.stages
            flat = Expression(f"{stage.callee}({', '.join([self.source, *stage.arguments])})")
        return flat if len(flat.source) <= _SHORT else None

    def piped(self, stage: Stage, layer: str | None) -> "Expression":
        """The expression with one more stage. It is called after its last layer, or else after its last stage."""
        earlier = self.title if any(each.is_layer for each in self.stages) else stage.callee
        return replace(self, stages=(*self.stages, stage), title=layer or earlier)

    def within(self, binding: int) -> str:
        """The source, in parentheses if it binds less tightly than `binding`."""
        return self.source if self.binding >= binding else f"({self.source})"

    def assigned(self, targets: str) -> str:
        """The text that assigns the expression to `targets`. If it has several layers, each starts a line."""
        if flat := self.nested() if self.stages else self:
            return f"{targets} = {flat.source}"
        lines = [f"{targets} = {self.within(_ATOM)}"]
        layers = sum(stage.is_layer for stage in self.stages)
        for stage in self.stages:
            if len(lines[-1]) + len(f" |> {stage}") > _WIDTH or (stage.is_layer and layers > 1):
                lines.append(" ")
            lines[-1] += f" |> {stage}"
        return "\n  ".join(lines)


def infix(operation: str, left: Expression, right: Expression) -> Expression:
    """An operation written with its operator, and with the parentheses that its sides need."""
    binding = _BINDING.get(operation, _COMPARISON)
    sides = left.within(max(binding, _SUM)), right.within(binding + 1)
    return Expression(f" {INFIX[operation]} ".join(sides), binding, title=operation)


def graph_head(name: str, inputs: Mapping[str, TensorType], outputs: Iterable[str]) -> str:
    """The line that opens a graph, or two lines if that would be too long."""
    parameters = ", ".join(f"{input}: {type}" for input, type in inputs.items())
    head = f"graph {name}({parameters}) -> ({', '.join(outputs)}) {{"
    return head.replace(") -> (", ")\n    -> (") if len(head) > _WIDTH else head


def program_text(
    cells: Sequence[str], head: str, body: Sequence[str], conditions: Collection[Condition], measured: Collection[str]
) -> str:
    """The cells and then the graph, with a check for each of the `conditions` that its body does not enforce.

    The checks come first, except those on the `measured` dimensions, which a statement has to define.
    """

    def text(first: Iterable[str] = (), last: Iterable[str] = ()) -> str:
        return "\n".join([*cells, "\n  ".join([head, *first, *body, *last]) + "\n}\n"])

    checks = dict(missing_checks(conditions, text()))
    early = [line for line, condition in checks.items() if symbols(condition.slack).isdisjoint(measured)]
    return text(early, (line for line in checks if line not in early))
