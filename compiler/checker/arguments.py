"""Ties a mistake in a call to the source text: which argument to underline, and which edit would fix it."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence

from cgraph.compiler.checker.cell_body import Keywords
from cgraph.compiler.checker.scope import Scope
from cgraph.compiler.ir.graph import Value
from cgraph.compiler.ir.sizes import Size
from cgraph.compiler.ir.trees import as_padded
from cgraph.compiler.library import OPERATIONS
from cgraph.compiler.ops import suggestions
from cgraph.compiler.ops.cast import Cast
from cgraph.compiler.ops.registry import Operation
from cgraph.grammar import syntax
from cgraph.grammar.diagnostics import Code, Diagnostic, Mistake
from cgraph.grammar.frozen import frozen
from cgraph.grammar.text import Edit, Source, Span


@frozen
class Piped:
    """The value that a pipe passes to a stage. Only the first stage's has an `expression` in the source."""

    value: object
    expression: syntax.Expression | None = None


@frozen
class Arguments:
    """The evaluated arguments of one call, beside the syntax that they came from.

    `positional` starts with the piped value, if there is one.
    """

    source: Source
    call: syntax.Call
    piped: Piped | None
    positional: list[object]
    keywords: Keywords

    @property
    def values(self) -> list[object]:
        return [*self.positional, *(value for _, value in self.keywords)]

    def locate(self, mistake: Mistake, parameters: Sequence[str], aliases: Mapping[str, str]) -> None:
        """Gives a mistake the narrowest span that this call offers: a tensor, an argument, or else the whole call.

        `parameters` are those that the callee takes by position, and `aliases` are its other names for parameters.
        """
        if mistake.span:
            return
        mistake.span = self.call.span
        if mistake.stage and [mistake.about] == self.positional[:1]:
            mistake.fix = self._before_the_call(mistake.stage)
        if isinstance(mistake.about, Value):
            self._point_at_tensor(mistake, mistake.about)
        elif written := self._written_for(mistake.argument, parameters, aliases):
            # Of an argument that is given twice, the first is the one that was checked, and the last is one too many.
            self._point_at_argument(mistake, written[-1] if mistake.code == Code.ARGUMENTS else written[0])
        elif mistake.code in (Code.SHAPE, Code.RANK) and isinstance(input := next(iter(self.values), None), Value):
            self._point_at_tensor(mistake, input)

    def unknown(self, known: Collection[str]) -> Mistake:
        """The mistake for a callee that does not exist.

        If it is another framework's name for one of our operations, the call's keywords are checked against that too.
        """
        mistake = suggestions.unknown_operation(self.call.name, known)
        mistake.span = self.call.span.first(len(self.call.name))
        if mistake.respelling == "" and self.piped:
            mistake.fix = self._removal(self.call.span, "|>")
        if operation := OPERATIONS.get(suggestions.our_name(self.call.name, known) or ""):
            keywords = dict(self.keywords)
            if suggestions.has_constructor_arguments(self.call.name, operation.name, self.positional, keywords):
                mistake.help = f"write `{operation.name}`, without the input size, which is inferred"
                mistake.fix, mistake.respelling = (), None
                # Until the input is known, so that the number can be checked, the name is not mended either.
                if isinstance(self.positional[0], Value) and (removal := self._removal(self._after_input[0].span, ",")):
                    mistake.fix = (Edit(mistake.span, operation.name), *removal)
            parameters = [*operation.signature.parameters, *operation.aliases]
            unknown = (keyword for keyword in self.call.keywords if keyword.name not in parameters)
            mistake.companions = [self._unknown_keyword(keyword, operation) for keyword in unknown]
        return mistake

    def input_size_warning(self, scope: Scope) -> Diagnostic | None:
        """A warning, if the first number looks like the input size that PyTorch's constructors start with."""
        if "groups" in dict(self.keywords) or not suggestions.leads_with_input_size(self.call.name, self.positional):
            return None
        _, first, second = list(OPERATIONS[self.call.name].signature.parameters)[:3]
        message = f"`{self.call.name}` reads {self.positional[1]} as `{first}`, and {self.positional[2]} as `{second}`"
        help = "input sizes are inferred, so leave the first number out"
        if second != "bias":
            help += f", or else write `{second}=`"
        span, related = self._after_input[0].span, scope.related()
        fix = self._removal(span, ",")
        return Diagnostic(Code.INPUT_SIZE, message, span, help=help, related=related, fix=fix, guess=True)

    def expect_no_spread_list(self) -> None:
        """Refuses `permute(0, 2, 1)`, which PyTorch's methods accept, with the fix `permute([0, 2, 1])`."""
        items, operation = self.positional[1:], OPERATIONS.get(self.call.name)
        if len(items) > 1 and operation and operation.takes_one_list and all(isinstance(item, Size) for item in items):
            span = self._after_input[0].span.to(self._after_input[-1].span)
            message = f"`{self.call.name}` takes one list, found its items"
            fix = Edit(span.first(0), "["), Edit(span.end, "]")
            raise Mistake(Code.ARGUMENTS, message, "put them in square brackets", span, fix=fix)

    @property
    def _after_input(self) -> Sequence[syntax.Expression]:
        """The positional arguments that follow the input, whether that is piped or written in the call."""
        return self.call.arguments if self.piped else self.call.arguments[1:]

    def _unknown_keyword(self, keyword: syntax.Keyword, operation: Operation) -> Mistake:
        mistake = suggestions.unknown_argument(operation.name, keyword.name, operation.signature.parameters)
        self._point_at_argument(mistake, keyword)
        return mistake

    def _written_for(
        self, parameter: str | None, parameters: Sequence[str], aliases: Mapping[str, str]
    ) -> list[syntax.Keyword | syntax.Expression]:
        """The arguments that the call gives for a parameter: by position, by its name, or by an alias."""
        by_position = [each for name, each in zip(parameters, self._expressions()) if each and name == parameter]
        return [*by_position, *(each for each in self.call.keywords if aliases.get(each.name, each.name) == parameter)]

    def _point_at_argument(self, mistake: Mistake, argument: syntax.Keyword | syntax.Expression) -> None:
        """Underlines an argument's value, or its keyword if the mistake is in which arguments are given."""
        if not isinstance(argument, syntax.Keyword):
            mistake.span = argument.span
        elif mistake.code != Code.ARGUMENTS:
            mistake.span = argument.value.span
        else:
            mistake.span = argument.span.first(len(argument.name))
            mistake.fix = self._removal(argument.span, ",") if mistake.respelling == "" else ()

    def _point_at_tensor(self, mistake: Mistake, tensor: Value) -> None:
        """Underlines the argument that holds `tensor`, and labels it with its type.

        A piped tensor from an earlier line is shown at the call, since that is the line to change.
        """
        if isinstance(cast := tensor.node.op, Cast) and tensor.node.span == self.call.span:
            tensor = cast.input  # the call itself converted it
        expressions = [*self._expressions(), *(keyword.value for keyword in self.call.keywords)]
        places = (place for pair in zip(expressions, self.values) for place in _places(*pair, tensor))
        place, type = next(places, None), as_padded(tensor.type)
        if place and place.line >= self.call.span.line:
            mistake.span, mistake.label = place, f"this is {type}"
        elif self.piped and self.piped.value == tensor:
            mistake.label = f"its input is {type}"

    def _expressions(self) -> list[syntax.Expression | None]:
        """The expression for each of `positional`, or `None` for a value piped from an earlier stage."""
        return [*([self.piped.expression] if self.piped else []), *self.call.arguments]

    def _before_the_call(self, stage: str) -> tuple[Edit, ...]:
        """The edit that passes the call's input through `stage` first."""
        if self.piped:
            return (Edit(self.call.span.first(0), f"{stage} |> "),)
        first = self.call.arguments[0].span
        return (Edit(first.end, f" |> {stage}"),)

    def _removal(self, span: Span, separator: str) -> tuple[Edit, ...]:
        """The edit that deletes `span`, with the separator after it or before it.

        There is no edit unless a separator stands right beside it, or it is the call's only argument.
        """
        pattern = rf"\s*{re.escape(separator)}\s*"
        if after := re.match(pattern, self.source.line(span.end_line)[span.end_column - 1 :]):
            return (Edit(span.to(span.end.first(after.end())), ""),)
        if before := re.search(f"{pattern}$", self.source.line(span.line)[: span.column - 1]):
            return (Edit(Span(span.line, before.start() + 1, span.end_line, span.end_column), ""),)
        return (Edit(span, ""),) if separator == "," and len(self.call.arguments + self.call.keywords) == 1 else ()


def _places(expression: syntax.Expression | None, value: object, tensor: Value) -> Iterator[Span]:
    """The spans within `expression`, whose value is `value`, that give `tensor`. It looks inside list literals."""
    if isinstance(expression, syntax.List) and isinstance(value, tuple):
        for pair in zip(expression.items, value):
            yield from _places(*pair, tensor)
    elif expression and value == tensor:
        yield expression.span
