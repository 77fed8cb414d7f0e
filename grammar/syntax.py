"""The syntax tree."""

from __future__ import annotations

from dataclasses import dataclass

from cgraph.grammar.text import Span


@dataclass(frozen=True)
class Located:
    span: Span


class Expression(Located):
    pass


@dataclass(frozen=True)
class Name(Expression):
    name: str


@dataclass(frozen=True)
class Number(Expression):
    value: int | float


@dataclass(frozen=True)
class String(Expression):
    parts: tuple[str | Expression, ...]


@dataclass(frozen=True)
class List(Expression):
    items: tuple[Expression, ...]


@dataclass(frozen=True)
class Range(Located):
    variable: str
    start: Expression
    stop: Expression


@dataclass(frozen=True)
class Comprehension(Expression):
    item: Expression
    range: Range


@dataclass(frozen=True)
class Index(Expression):
    items: Expression
    index: Expression


@dataclass(frozen=True)
class Unary(Expression):
    operator: str
    operand: Expression


@dataclass(frozen=True)
class Binary(Expression):
    left: Expression
    operator: str
    right: Expression


@dataclass(frozen=True)
class Comparison(Expression):
    operands: tuple[Expression, ...]
    operators: tuple[str, ...]


@dataclass(frozen=True)
class Conditional(Expression):
    then: Expression
    condition: Expression
    otherwise: Expression


@dataclass(frozen=True)
class Keyword(Located):
    name: str
    value: Expression


@dataclass(frozen=True)
class Call(Expression):
    name: str
    arguments: tuple[Expression, ...]
    keywords: tuple[Keyword, ...]


@dataclass(frozen=True)
class Loop(Located):
    range: Range
    stages: tuple[Call | Loop, ...]


@dataclass(frozen=True)
class Pipe(Expression):
    source: Expression
    stages: tuple[Call | Loop, ...]


@dataclass(frozen=True)
class Annotation(Located):
    name: str
    shape: List | None


@dataclass(frozen=True)
class Target(Located):
    """A name being bound: a parameter, a result or the left side of an assignment."""

    name: str
    annotation: Annotation | None
    default: Expression | None = None

    @property
    def named_sizes(self) -> list[tuple[int, Name]]:
        """The axes of its shape that are a bare name, which a parameter binds."""
        shape = self.annotation and self.annotation.shape
        return [(axis, item) for axis, item in enumerate(shape.items if shape else ()) if isinstance(item, Name)]


@dataclass(frozen=True)
class Assignment(Located):
    targets: tuple[Target, ...]
    value: Expression


@dataclass(frozen=True)
class WeightDeclaration(Located):
    name: str
    annotation: Annotation
    keywords: tuple[Keyword, ...]


@dataclass(frozen=True)
class StateDeclaration(Located):
    name: str
    shape: List


Statement = Assignment | WeightDeclaration | StateDeclaration


@dataclass(frozen=True)
class Definition(Located):
    kind: str
    name: str
    parameters: tuple[Target, ...]
    results: tuple[Target, ...]
    body: tuple[Statement, ...]
