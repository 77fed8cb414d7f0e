"""The table of operations, and the binding of a call's arguments.

The Python signature of an operation's function, with its annotations, is its signature in the language.
"""

from __future__ import annotations

import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import field
from enum import Enum, auto
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar

from cgraph.compiler.ir.graph import Value
from cgraph.compiler.ir.initializers import Initializer
from cgraph.compiler.ir.printing import literal, shown
from cgraph.compiler.ir.sizes import Symbolic
from cgraph.compiler.ir.types import DType
from cgraph.compiler.ops.suggestions import given_twice, unknown_argument
from cgraph.grammar.diagnostics import POISON, Code, Mistake, counted, misspelt, quoted, raise_together
from cgraph.grammar.frozen import frozen

Function = TypeVar("Function", bound=Callable[..., Any])

_NOUNS: dict[object, tuple[str, str]] = {
    Value: ("a tensor", "tensors"),
    int: ("an integer", "integers"),
    float: ("a number", "numbers"),
    bool: ("a boolean", "booleans"),
    str: ("a string", "strings"),
    tuple: ("a list", "lists"),
    Symbolic: ("a symbolic size", "symbolic sizes"),
    DType: ("an element type", "element types"),
    Initializer: ("an initializer", "initializers"),
    NoneType: ("`none`", "`none`"),
}


class CellUse(Enum):
    """What a cell's body may apply an operation to."""

    FREE = auto()
    """Any value."""
    NEEDS_AXIS = auto()
    """Any value, but `dim` has to be given, since by default it would work across the batch."""
    NEVER = auto()
    """Nothing, since the host would have to look at it."""


@frozen
class Operation:
    """One function of the language.

    family, summary: its heading and its line in the manual.
    build: takes a `Call` and the arguments, and gives the result, or a list of several.
    aliases: other names for its parameters.
    first_result_suffices: whether a pipe, or a single name, takes its first result and drops the others.
    in_cell: what a cell's body may apply it to.
    only_moves: whether every element of its result is one of its first argument's.
    is_random: whether two calls with the same arguments differ, in training.
    """

    name: str
    family: str
    summary: str
    signature: inspect.Signature
    build: Callable[..., Any]
    aliases: Mapping[str, str] = field(default_factory=dict)
    first_result_suffices: bool = False
    in_cell: CellUse = CellUse.FREE
    only_moves: bool = False
    is_random: bool = False

    @property
    def positional_parameters(self) -> list[str]:
        """The names of the parameters that can be given by position, in order."""
        return [name for name, each in self.signature.parameters.items() if each.kind < each.KEYWORD_ONLY]

    @property
    def takes_one_list(self) -> bool:
        """Whether all that it takes by position is its input and a list of integers, as `permute` does."""
        names = self.positional_parameters
        return len(names) == 2 and _matches((0, 1), self.signature.parameters[names[1]].annotation)

    def bind(self, positional: Sequence[object], keywords: Sequence[tuple[str, object]]) -> dict[str, object]:
        """Checks a call's arguments against the signature. Returns a value for every parameter, defaults included."""
        keywords = [(self.aliases.get(keyword, keyword), value) for keyword, value in keywords]
        parameters = dict(self.signature.parameters)
        last = parameters[next(reversed(parameters))]
        if last.kind is last.VAR_KEYWORD:
            del parameters[last.name]
            parameters |= {name: last for name, _ in keywords if name not in parameters}
        required = {name: parameter.default is parameter.empty for name, parameter in parameters.items()}
        annotations = {name: parameter.annotation for name, parameter in parameters.items()}
        given = bind(self.name, required, len(self.positional_parameters), positional, keywords, annotations)
        return {name: given.get(name, parameter.default) for name, parameter in parameters.items()}


OPERATIONS: dict[str, Operation] = {}


def operation(family: str, *names: str, **options: Any) -> Callable[[Function], Function]:
    """A decorator that registers a function as an operation. The function's first parameter is the `Call`.

    It goes under the function's own name, or under several `names`, which the function tells apart by `call.name`.
    `options` are further fields of the `Operation`.
    """

    def register(function: Function) -> Function:
        signature = inspect.signature(function, eval_str=True)
        signature = signature.replace(parameters=list(signature.parameters.values())[1:])
        for name in names or [function.__name__]:
            OPERATIONS[name] = Operation(name, family, inspect.getdoc(function) or "", signature, function, **options)
        return function

    return register


def with_ranks(name: str) -> list[str]:
    """The names for 1, 2 and 3 spatial axes, as in `conv1d`, `conv2d` and `conv3d`."""
    return [f"{name}{axes}d" for axes in (1, 2, 3)]


def bind(
    callee: str,
    required: Mapping[str, bool],
    slots: int,
    positional: Sequence[object],
    keywords: Sequence[tuple[str, object]],
    annotations: Mapping[str, object] | None = None,
) -> dict[str, object]:
    """Matches a call's arguments to parameters, and returns those given, by name. It raises all its mistakes together.

    required: every parameter in order, with whether it has to be given.
    slots: how many of the first parameters can be given by position.
    annotations: the types to check, by parameter.
    """
    given, mistakes = dict(zip(required, positional[:slots])), []
    if len(positional) > slots:
        most = counted(slots, "positional argument")
        mistakes.append(Mistake(Code.ARGUMENTS, f"`{callee}` takes at most {most}, found {len(positional)}"))
    for name, value in keywords:
        if name not in required:
            mistakes.append(unknown_argument(callee, name, required))
        elif name in given:
            mistakes.append(given_twice(callee, name))
        else:
            given[name] = value
    if not mistakes and (missing := [name for name in required if required[name] and name not in given]):
        mistakes.append(Mistake(Code.ARGUMENTS, f"`{callee}` needs {quoted(missing)}"))
    for name, value in given.items():
        if annotations and name in annotations and not _matches(value, annotations[name]):
            mistakes.append(_misfit(f"`{name}` of `{callee}`", value, annotations[name], name))
    raise_together(mistakes)
    return given


def check_argument(role: str, value: object, annotation: object, argument: str | None = None) -> None:
    """Raises a `Mistake` unless `value` has the type `annotation`.

    `role` is what the message calls the value. `argument` is the one to underline, if it is an argument of a call.
    """
    if not _matches(value, annotation):
        raise _misfit(role, value, annotation, argument)


def _misfit(role: str, value: object, annotation: object, argument: str | None) -> Mistake:
    """The mistake for a value of the wrong type. A misspelt string is mended to the nearest of those allowed."""
    message = f"{role} must be {describe(annotation)}, found "
    if isinstance(value, Symbolic):
        return Mistake(Code.SYMBOLIC, f"{message}the symbolic size `{value}`", argument=argument)
    words = [kind for kind in _kinds(annotation, False) if kind.startswith('"') and isinstance(value, str)]
    return misspelt(Code.VALUE, message + shown(value), shown(value), words, argument=argument)


def describe(annotation: object, plural: bool = False) -> str:
    """A type annotation in words, such as "an integer or a list of integers"."""
    *others, last = _kinds(annotation, plural)
    return f"{', '.join(others)} or {last}" if others else last


def _kinds(annotation: object, plural: bool) -> list[str]:
    """The words for each alternative of an annotation."""
    origin, options = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, UnionType):
        return [kind for each in options if not (each is int and float in options) for kind in _kinds(each, plural)]
    if origin is Literal:
        return [*map(literal, options)]
    if origin is tuple:
        return [f"{'lists' if plural else 'a list'} of {describe(options[0], plural=True)}"]
    one, several = _NOUNS[annotation]
    return [several if plural else one]


def _matches(value: object, annotation: Any) -> bool:
    """Whether a value has the annotated type. An integer is also a `float`, and `POISON` is anything."""
    if value is POISON:
        return True
    origin, options = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, UnionType):
        return any(_matches(value, option) for option in options)
    if origin is Literal:
        return value in options
    if origin is tuple:
        return isinstance(value, tuple) and all(_matches(item, options[0]) for item in value)
    return type(value) is annotation or (annotation is float and type(value) is int)
