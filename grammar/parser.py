"""Parses source text into the syntax tree."""

import functools
import itertools
import re
from collections.abc import Iterator
from typing import Any

from lark import Lark, Token, Tree, UnexpectedToken
from lark.visitors import Transformer_NonRecursive

from cgraph.grammar import limits, syntax, tables
from cgraph.grammar.diagnostics import Code, CompileError, Mistake, raise_together
from cgraph.grammar.recovery import DEFINITIONS, ParseFailure, span_of, wrong_definition, wrong_word
from cgraph.grammar.source import too_long
from cgraph.grammar.text import START, Source, Span

_CODE_POINT = r"x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4}"
_STRING_PART = re.compile(
    rf"\\(?P<code>{_CODE_POINT})|" r"\\(?P<escape>.)|(?P<brace>\{\{|\}\})|\{(?P<field>[^{}]*)\}|(?P<text>[^\\{}]+)|."
)
_ESCAPES = {"\\": "\\", '"': '"', "'": "'", "n": "\n", "r": "\r", "t": "\t"}


def parse(source: Source) -> tuple[syntax.Definition, ...]:
    """The definitions of a program. Raises one `CompileError` for all the syntax mistakes that it finds."""
    if len(source.text) > limits.SOURCE_CHARACTERS:
        raise too_long(source.name)
    try:
        definitions: tuple[syntax.Definition, ...] = _parse(source.text, "start")
    except Mistake as mistakes:
        raise CompileError([each.diagnostic() for each in mistakes], source) from None
    return definitions


@functools.cache
def _lark() -> Lark:
    return tables.stored() or tables.built()


def _parse(text: str, start: str, place: Span = START) -> Any:
    """Parses text from the grammar's rule `start`. `place` is where the text begins, if it is a field of a string."""
    builder = _TreeBuilder()
    result = builder.transform(_tree(_tokens(text, place), start))
    raise_together(builder.mistakes[: limits.SYNTAX_MISTAKES])
    return result


def _lex(text: str) -> list[Token]:
    """Splits text into tokens with the parser's own lexer.

    `Lark.lex` would build a new one for every field of every string.
    """
    parser: Any = _lark().parse_interactive(text, "start")
    return list(parser.lexer_thread.lex(parser.parser_state))


def _tokens(text: str, place: Span) -> list[Token]:
    """The tokens of text that begins at `place` in the source, followed by an end marker."""
    tokens = _lex(text)
    if place != START:
        shift = place.column - 1
        for token in tokens:
            span = span_of(token)
            token.line = token.end_line = place.line
            token.column, token.end_column = span.column + shift, span.end_column + shift
    end = span_of(tokens[-1]).end if tokens else place
    return [*tokens, Token("$END", "", len(text), end.line, end.column, end.line, end.column, len(text))]


def _tree(tokens: list[Token], start: str) -> Tree[Token]:
    """Lark's parse tree of the tokens. After a mistake it parses on only to find the others, and raises them all."""
    mistakes: list[Mistake] = []
    while not isinstance(outcome := _attempt(tokens, start), Tree):
        mistakes.append(outcome.mistake())
        if len(mistakes) == limits.SYNTAX_MISTAKES or not (resumption := outcome.resumption()):
            break
        index, lead = resumption
        tokens = [*_lex(lead), *tokens[index:]]
    raise_together(mistakes)
    assert isinstance(outcome, Tree)
    return outcome


def _attempt(tokens: list[Token], start: str) -> Tree[Token] | ParseFailure:
    """Feeds the tokens to the LALR parser, and stops at the first one that it does not accept."""
    parser: Any = _lark().parse_interactive(start=start)
    first = depth = 0  # where the current definition begins, and how many braces are open
    for index, token in enumerate(tokens):
        try:
            tree: Tree[Token] = parser.feed_token(token)
        except UnexpectedToken:
            spellings = {each.name: each.pattern.value for each in _lark().terminals if each.pattern.type == "str"}
            expected = {spellings.get(name, name) for name in parser.accepts()}
            return ParseFailure(tokens, index, expected, first if start == "start" else None)
        if token == "{":
            depth += 1
        elif token == "}":
            depth -= 1
            if depth == 0:
                first = index + 1
    return tree


class _TreeBuilder(Transformer_NonRecursive[Token, Any]):
    """Turns Lark's parse tree into the syntax tree, and collects the `mistakes` that the grammar lets through.

    Each rule has a method of its name, which takes the rule's span and then its children.
    """

    def __init__(self) -> None:
        super().__init__()
        self.mistakes: list[Mistake] = []

    def __default__(self, data: str, children: list[Any], meta: Any) -> Any:
        if data in ("start", "parameters", "results", "body", "stages"):
            return tuple(children)
        try:
            return getattr(self, f"_{data}")(span_of(meta), *children)
        except Mistake as mistakes:
            self.mistakes += mistakes
            return None

    def _definition(self, span: Span, kind: Token, name: Token, *parts: Any) -> syntax.Definition:
        if kind not in DEFINITIONS:
            raise wrong_definition(kind)
        return syntax.Definition(span_of(name), str(kind), str(name), *parts)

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
        if kind not in ("weight", "state"):
            raise wrong_word(kind, ("weight", "state"), "a declaration starts with `weight` or `state`")
        if kind == "weight":
            if isinstance(type, syntax.List):
                raise Mistake(Code.SYNTAX, "a weight needs an element type", f"write it like `{name}: f32[8]`", span)
            return syntax.WeightDeclaration(span, str(name), type, keywords)
        if keywords:
            help = f"write it like `state {name}: [64]`; the call gives its first value"
            raise Mistake(Code.SYNTAX, "a state is declared by its shape and type alone", help, span)
        return syntax.StateDeclaration(span, str(name), type)

    def _keyword(self, span: Span, name: Token, value: syntax.Expression) -> syntax.Keyword:
        return syntax.Keyword(span, str(name), value)

    def _call(self, span: Span, name: Token, *arguments: Any) -> syntax.Call:
        keywords = tuple(argument for argument in arguments if isinstance(argument, syntax.Keyword))
        positional = arguments[: len(arguments) - len(keywords)]
        for before, argument in itertools.pairwise(arguments):
            if isinstance(before, syntax.Keyword) and argument and not isinstance(argument, syntax.Keyword):
                raise Mistake(Code.SYNTAX, "a positional argument follows a keyword argument", span=argument.span)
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
        if len(text) > limits.NUMBER_DIGITS:
            raise Mistake(Code.LIMIT, f"this number has more than {limits.NUMBER_DIGITS} digits", span=span)
        return syntax.Number(span, int(text) if text.isdigit() else float(text))

    def _string(self, span: Span, text: Token) -> syntax.String:
        return syntax.String(span, tuple(_string_parts(text[1:-1], span)))

    _pipe = staticmethod(syntax.Pipe)
    _loop = staticmethod(syntax.Loop)
    _conditional = staticmethod(syntax.Conditional)
    _comprehension = staticmethod(syntax.Comprehension)
    _index = staticmethod(syntax.Index)


def _string_parts(text: str, span: Span) -> Iterator[str | syntax.Expression]:
    """Splits the inside of a string literal into text, with its escapes resolved, and parsed `{...}` fields."""
    for part in _STRING_PART.finditer(text):
        column = span.column + 1 + part.start()
        here = Span(span.line, column, span.line, column + len(part[0]))
        if part["field"] is not None:
            yield _parse(part["field"], "expression", Span(span.line, column + 1, span.line, column + 1))
        elif part["code"]:
            yield chr(int(part["code"][1:], 16))
        elif part["escape"] in _ESCAPES:
            yield _ESCAPES[part["escape"]]
        elif part["brace"] or part["text"]:
            yield part["text"] or part["brace"][0]
        elif part["escape"]:
            raise Mistake(Code.SYNTAX, f"unknown escape `{part[0]}`", r"write `\\` for a backslash", here)
        else:
            raise Mistake(Code.SYNTAX, f"unmatched `{part[0]}` in a string", "double a brace to keep it", here)
