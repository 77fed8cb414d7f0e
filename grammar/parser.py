"""Parses source text into the syntax tree."""

import functools
import re
from collections.abc import Iterator
from typing import Any

from lark import Lark, Token, UnexpectedCharacters, UnexpectedToken
from lark.exceptions import VisitError
from lark.visitors import Transformer_NonRecursive

from cgraph.grammar import syntax
from cgraph.grammar.diagnostics import Code, CompileError, Mistake, Source, Span, suggest

_STRING_PART = re.compile(r"\\(?P<escape>.)|(?P<brace>\{\{|\}\})|\{(?P<field>[^{}]*)\}|(?P<text>[^\\{}]+)|.")
_ESCAPES = {"\\": "\\", '"': '"', "'": "'", "n": "\n", "r": "\r", "t": "\t"}
_MAX_DIGITS = 400


def parse(source: Source) -> tuple[syntax.Definition, ...]:
    try:
        definitions: tuple[syntax.Definition, ...] = _parse(source.text, "start")
    except Mistake as mistake:
        raise CompileError([mistake.diagnostic()], source) from None
    return definitions


@functools.cache
def _lark() -> Lark:
    return Lark.open(
        "cgraph.lark",
        rel_to=__file__,
        parser="lalr",
        lexer="basic",
        start=["start", "expression"],
        propagate_positions=True,
    )


def _parse(text: str, start: str, within: Span | None = None) -> Any:
    """`within` is the string that `text` is interpolated into, if any, and stands for all its positions."""
    try:
        return _TreeBuilder(within).transform(_lark().parse(text, start=start))
    except UnexpectedCharacters as error:
        span = Span(error.line, error.column, error.line, error.column + 1)
        message = "this string never ends" if error.char in "\"'" else f"unexpected character {error.char!r}"
        raise Mistake(Code.SYNTAX, message, span=within or span) from None
    except UnexpectedToken as error:
        for kind in [item for item in error.state.value_stack if isinstance(item, Token) and not within][:1]:
            _expect_definition(kind)  # an unknown kind of definition explains whatever is odd inside it
        found = "the end of the text" if error.token.type == "$END" else f"`{error.token}`"
        message = f"expected {_expectation(set(error.accepts or error.expected))}, found {found}"
        after_pipe = error.token in ("+", "-", "*", "/") and "NAME" in error.expected and "NUMBER" not in error.expected
        help = "the pipe binds loosest, so put it in parentheses: `(x |> f) + y`" if after_pipe else None
        raise Mistake(Code.SYNTAX, message, help, within or _span(error.token)) from None
    except VisitError as error:
        raise error.orig_exc from None


def _expectation(terminals: set[str]) -> str:
    if "NUMBER" in terminals:
        return "a value"
    if "FOR" in terminals and "NAME" in terminals:
        return "an operation or `for`"
    words = {"NAME": "a name", "$END": "the end of the text"}
    spellings = {terminal.name: terminal.pattern.value for terminal in _lark().terminals}
    punctuation = {"(", ")", "]", "{", "}", ",", ":", "=", "->", "..", "|>", "in", "else"}
    options = sorted(f"`{spellings[name]}`" for name in terminals if spellings.get(name) in punctuation)
    options += [word for name, word in words.items() if name in terminals]
    return " or ".join(options or ["`[`"])


def _span(located: Any) -> Span:
    line, column = located.line or 1, located.column or 1
    return Span(line, column, located.end_line or line, located.end_column or column)


class _TreeBuilder(Transformer_NonRecursive[Token, Any]):
    """Each rule's method takes the rule's span and then its children."""

    def __init__(self, within: Span | None) -> None:
        super().__init__()
        self._within = within

    def __default__(self, data: str, children: list[Any], meta: Any) -> Any:
        if data in ("start", "parameters", "results", "body", "stages"):
            return tuple(children)
        return getattr(self, f"_{data}")(self._within or _span(meta), *children)

    def _definition(self, span: Span, kind: Token, name: Token, *parts: Any) -> syntax.Definition:
        _expect_definition(kind)
        return syntax.Definition(_span(name), str(kind), str(name), *parts)

    def _target(self, span: Span, name: Token, *parts: Any) -> syntax.Target:
        return syntax.Target(span, str(name), *parts)

    _parameter = _target

    def _annotation(self, span: Span, name: Token, shape: syntax.List | None) -> syntax.Annotation:
        return syntax.Annotation(span, str(name), shape)

    def _assignment(self, span: Span, *parts: Any) -> syntax.Assignment:
        return syntax.Assignment(span, parts[:-1], parts[-1])

    def _declaration(
        self, span: Span, kind: Token, name: Token, type: syntax.Annotation | syntax.List, *keywords: syntax.Keyword
    ) -> syntax.Statement:
        _expect_word(kind, ("weight", "state"), "a declaration starts with `weight` or `state`")
        if kind == "weight":
            if isinstance(type, syntax.List):
                raise Mistake(Code.SYNTAX, "a weight needs an element type", f"write it like `{name}: f32[8]`", span)
            return syntax.WeightDeclaration(span, str(name), type, keywords)
        if keywords or not isinstance(type, syntax.List):
            help = f"write it like `state {name}: [64]`; it has the input's type, and the call gives its first value"
            raise Mistake(Code.SYNTAX, "a state is declared by its width alone", help, span)
        return syntax.StateDeclaration(span, str(name), type)

    def _keyword(self, span: Span, name: Token, value: syntax.Expression) -> syntax.Keyword:
        return syntax.Keyword(span, str(name), value)

    def _call(self, span: Span, name: Token, *arguments: Any) -> syntax.Call:
        keywords = tuple(argument for argument in arguments if isinstance(argument, syntax.Keyword))
        positional = arguments[: len(arguments) - len(keywords)]
        if any(isinstance(argument, syntax.Keyword) for argument in positional):
            raise Mistake(Code.SYNTAX, "a positional argument follows a keyword argument", span=span)
        return syntax.Call(span, str(name), positional, keywords)

    _bare_call = _call

    def _range(self, span: Span, variable: Token, *bounds: syntax.Expression) -> syntax.Range:
        return syntax.Range(span, str(variable), *bounds)

    def _binary(self, span: Span, left: syntax.Expression, operator: Token, right: syntax.Expression) -> syntax.Binary:
        return syntax.Binary(span, left, str(operator), right)

    def _unary(self, span: Span, operator: Token, operand: syntax.Expression) -> syntax.Unary:
        return syntax.Unary(span, str(operator), operand)

    def _comparison(self, span: Span, *parts: Any) -> syntax.Comparison:
        return syntax.Comparison(span, parts[::2], tuple(map(str, parts[1::2])))

    def _list(self, span: Span, *items: syntax.Expression) -> syntax.List:
        return syntax.List(span, items)

    def _name(self, span: Span, name: Token) -> syntax.Name:
        return syntax.Name(span, str(name))

    def _number(self, span: Span, text: Token) -> syntax.Number:
        if len(text) > _MAX_DIGITS:
            raise Mistake(Code.LIMIT, f"this number has more than {_MAX_DIGITS} digits", span=span)
        return syntax.Number(span, int(text) if text.isdigit() else float(text))

    def _string(self, span: Span, text: Token) -> syntax.String:
        return syntax.String(span, tuple(_string_parts(text[1:-1], span)))

    _pipe = staticmethod(syntax.Pipe)
    _loop = staticmethod(syntax.Loop)
    _conditional = staticmethod(syntax.Conditional)
    _comprehension = staticmethod(syntax.Comprehension)
    _index = staticmethod(syntax.Index)


def _expect_definition(kind: Token) -> None:
    _expect_word(kind, ("graph", "block", "cell"), "a definition starts with `graph`, `block` or `cell`")


def _expect_word(token: Token, words: tuple[str, ...], rule: str) -> None:
    if token not in words:
        raise Mistake(Code.SYNTAX, f"{rule}, found `{token}`", suggest(token, words), _span(token))


def _string_parts(text: str, span: Span) -> Iterator[str | syntax.Expression]:
    for part in _STRING_PART.finditer(text):
        if part["field"] is not None:
            yield _parse(part["field"], "expression", span)
        elif part["escape"] in _ESCAPES:
            yield _ESCAPES[part["escape"]]
        elif part["brace"] or part["text"]:
            yield part["text"] or part["brace"][0]
        elif part["escape"]:
            raise Mistake(Code.SYNTAX, f"unknown escape `{part[0]}`", r"write `\\` for a backslash", span)
        else:
            raise Mistake(Code.SYNTAX, f"unmatched `{part[0]}` in a string", "double a brace to keep it", span)
