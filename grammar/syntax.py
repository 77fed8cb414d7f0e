"""The syntax tree."""

from __future__ import annotations

from cgraph.grammar.frozen import frozen
from cgraph.grammar.text import Span


@frozen
class Located:
    """A node of the syntax tree, with its place in the source."""

    span: Span


class Expression(Located):
    """A node that has a value."""


@frozen
class Name(Expression):
    """A use of a name, such as `x`."""

    name: str


@frozen
class Number(Expression):
    """An integer or float literal. A minus sign before it is a `Unary`."""

    value: int | float


@frozen
class String(Expression):
    """A string literal, such as `"layer.{i}"`. Its parts are text and the expressions of its fields."""

    parts: tuple[str | Expression, ...]


@frozen
class List(Expression):
    """A list: `[a, b]`, or `(a, b)`, which means the same."""

    items: tuple[Expression, ...]


@frozen
class Range(Located):
    """The head of a `for`: `variable in start..stop`, which excludes `stop`."""

    variable: str
    start: Expression
    stop: Expression


@frozen
class Comprehension(Expression):
    """A list comprehension, `[item for i in 0..n]`."""

    item: Expression
    range: Range


@frozen
class Index(Expression):
    """A subscript, `items[index]`."""

    items: Expression
    index: Expression


@frozen
class Unary(Expression):
    """A prefix operator with its operand: `-x`, `+x` or `not x`."""

    operator: str
    operand: Expression


@frozen
class Binary(Expression):
    """An arithmetic operator, `and` or `or`, with its two operands."""

    left: Expression
    operator: str
    right: Expression


@frozen
class Comparison(Expression):
    """A comparison or a chain of them, such as `a < b <= c`."""

    operands: tuple[Expression, ...]
    operators: tuple[str, ...]


@frozen
class Conditional(Expression):
    """A conditional expression, `then if condition else otherwise`."""

    then: Expression
    condition: Expression
    otherwise: Expression


@frozen
class Keyword(Located):
    """A keyword argument, `name=value`."""

    name: str
    value: Expression


@frozen
class Call(Expression):
    """A call, `name(arguments, keywords)`. As a stage of a pipe it may be a bare name."""

    name: str
    arguments: tuple[Expression, ...]
    keywords: tuple[Keyword, ...]


@frozen
class Loop(Located):
    """A stage of a pipe that repeats other stages: `for i in 0..n { a |> b }`."""

    range: Range
    stages: tuple[Call | Loop, ...]


@frozen
class Pipe(Expression):
    """A pipe, `source |> a |> b`. Each stage takes the result before it as its first argument."""

    source: Expression
    stages: tuple[Call | Loop, ...]


@frozen
class Annotation(Located):
    """A type, such as `f32[N, 80]`. The shape may be left out."""

    name: str
    shape: List | None


@frozen
class Target(Located):
    """A name being bound: a parameter, a result or the left side of an assignment."""

    name: str
    annotation: Annotation | None
    default: Expression | None = None

    @property
    def named_sizes(self) -> list[tuple[int, Name]]:
        """Each axis of its annotated shape that is a bare name, with that name. A parameter binds these."""
        shape = self.annotation and self.annotation.shape
        return [(axis, item) for axis, item in enumerate(shape.items if shape else ()) if isinstance(item, Name)]


@frozen
class Assignment(Located):
    """An assignment to one or more names, `a, b = value`."""

    targets: tuple[Target, ...]
    value: Expression


@frozen
class WeightDeclaration(Located):
    """A weight's declaration, `weight name: f32[8]`, perhaps followed by keywords such as `init=`."""

    name: str
    annotation: Annotation
    keywords: tuple[Keyword, ...]


@frozen
class StateDeclaration(Located):
    """A state's declaration, `state name: [64]` or `state name: i64[]`. A cell carries it from step to step."""

    name: str
    type: Annotation | List


Statement = Assignment | WeightDeclaration | StateDeclaration


@frozen
class Definition(Located):
    """A `graph`, `block` or `cell`: `kind name(parameters) -> (results) { body }`. Its span is that of its name."""

    kind: str
    name: str
    parameters: tuple[Target, ...]
    results: tuple[Target, ...]
    body: tuple[Statement, ...]
