"""A call as its author wrote it, so that a mistake can underline the argument at fault, and be mended there."""

import itertools
import math
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from cgraph.compiler.checker.cell_body import Keywords
from cgraph.compiler.checker.scope import Scope
from cgraph.compiler.ir.graph import Value
from cgraph.compiler.ir.sizes import Size
from cgraph.compiler.ir.trees import as_padded
from cgraph.compiler.library import OPERATIONS
from cgraph.compiler.ops import suggestions as habits
from cgraph.compiler.ops.cast import Cast
from cgraph.compiler.ops.registry import Operation
from cgraph.grammar import syntax
from cgraph.grammar.diagnostics import Code, Diagnostic, Mistake
from cgraph.grammar.text import Edit, Source, Span

_SIZE_KEYWORDS = {"out_channels", "kernel_size", "out_features", "hidden_size"}
_TAKE_A_LIST = ("permute", "reshape", "expand", "flip")


@dataclass(frozen=True)
class Piped:
    """What a pipe gives to a stage. Only the first stage has an `expression` for it."""

    value: object
    expression: syntax.Expression | None = None


@dataclass(frozen=True)
class Arguments:
    """`positional` starts with the piped value, if there is one."""

    source: Source
    call: syntax.Call
    piped: Piped | None
    positional: list[object]
    keywords: Keywords

    @property
    def values(self) -> list[object]:
        return [*self.positional, *(value for _, value in self.keywords)]

    def locate(self, mistake: Mistake, parameters: Sequence[str]) -> None:
        """`parameters` are the callee's, in order."""
        if mistake.span:
            return
        mistake.span = self.call.span
        if mistake.stage and [mistake.about] == self.positional[:1]:
            mistake.fix = self._before_the_call(mistake.stage)
        if isinstance(mistake.about, Value):
            self._point_at_tensor(mistake, mistake.about)
        elif named := self._named(mistake, parameters):
            self._point_at_argument(mistake, named)
        elif mistake.code in (Code.SHAPE, Code.RANK) and isinstance(input := next(iter(self.values), None), Value):
            self._point_at_tensor(mistake, input)

    def unknown(self, known: Collection[str]) -> Mistake:
        """For a callee that does not exist. If it is an operation by another name, its keywords are checked too."""
        mistake = habits.unknown_operation(self.call.name, known)
        mistake.span = self.call.span.first(len(self.call.name))
        if mistake.respelling == "" and self.piped:
            mistake.fix = self._removal(self.call.span, "|>")
        if operation := OPERATIONS.get(habits.our_name(self.call.name, known) or ""):
            if self._has_class_arguments(operation.name):
                mistake.help = f"write `{operation.name}`, without the input size, which is inferred"
                # Until the input is known, so that the number can be checked, the name is not mended either.
                removal = self._removal(self._first_number(), ",") if isinstance(self.positional[0], Value) else ()
                mistake.fix, mistake.respelling = (
                    (Edit(mistake.span, operation.name), *removal) if removal else (),
                    None,
                )
            parameters = [*operation.signature.parameters, *operation.aliases]
            unknown = (keyword for keyword in self.call.keywords if keyword.name not in parameters)
            mistake.companions = [self._unknown_keyword(keyword, operation) for keyword in unknown]
        return mistake

    def input_size(self, scope: Scope) -> Diagnostic | None:
        """A warning, if the first number looks like the input size that PyTorch's constructors start with."""
        if "groups" in dict(self.keywords) or not habits.leads_with_input_size(self.call.name, self.positional):
            return None
        _, first, second = list(OPERATIONS[self.call.name].signature.parameters)[:3]
        message = f"`{self.call.name}` reads {self.positional[1]} as `{first}`, and {self.positional[2]} as `{second}`"
        help = "input sizes are inferred, so leave the first number out"
        help += f", or else write `{second}=`" * (second != "bias")
        span, related = self._first_number(), scope.related()
        fix = self._removal(span, ",")
        return Diagnostic(Code.INPUT_SIZE, message, span, help=help, related=related, fix=fix, guess=True)

    def expect_no_spread_list(self) -> None:
        """PyTorch's methods take `permute(0, 2, 1)` for `permute([0, 2, 1])`."""
        items, written = self.positional[1:], self.call.arguments[self.piped is None :]
        if self.call.name in _TAKE_A_LIST and items[1:] and all(isinstance(item, Size) for item in items):
            span, message = written[0].span.to(written[-1].span), f"`{self.call.name}` takes one list, found its items"
            fix = Edit(span.first(0), "["), Edit(span.end, "]")
            raise Mistake(Code.ARGUMENTS, message, "put them in square brackets", span, fix=fix)

    def _has_class_arguments(self, operation: str) -> bool:
        """As in `Conv1d(80, 128, 5)`. Keras, whose names end in `D`, starts with the output size."""
        needed = 2 if "conv" in operation else 1 if operation in ("linear", "lstm", "gru", "rnn") else math.inf
        input, *others = self.positional or [None]
        numbers = [*itertools.takewhile(lambda each: type(each) in (int, tuple), others)]
        named = _SIZE_KEYWORDS.intersection(dict(self.keywords))
        is_pytorch = self.call.name[0].isupper() and "D" not in self.call.name
        if not (is_pytorch and numbers and len(numbers) + len(named) > needed):
            return False
        return not isinstance(input, Value) or numbers[0] in input.shape[1:]

    def _first_number(self) -> Span:
        return self.call.arguments[self.piped is None].span

    def _unknown_keyword(self, keyword: syntax.Keyword, operation: Operation) -> Mistake:
        mistake = habits.unknown_argument(operation.name, keyword.name, operation.signature.parameters)
        self._point_at_argument(mistake, keyword)
        return mistake

    def _named(self, mistake: Mistake, parameters: Sequence[str]) -> syntax.Keyword | syntax.Expression | None:
        """The first argument that the message names, unless it also names one that is missing."""
        given: dict[str, syntax.Keyword | syntax.Expression | None] = dict(zip(parameters, self._expressions()))
        given |= {keyword.name: keyword for keyword in self.call.keywords}
        words = re.findall(r"`(\w+)`", mistake.message.replace(f"`{self.call.name}`", "", 1))
        found = [given.get(word) for word in words if word in given or word in parameters]
        return found[0] if found and all(found) else None

    def _point_at_argument(self, mistake: Mistake, argument: syntax.Keyword | syntax.Expression) -> None:
        if not isinstance(argument, syntax.Keyword):
            mistake.span = argument.span
        elif mistake.code != Code.ARGUMENTS:
            mistake.span = argument.value.span
        else:
            mistake.span = argument.span.first(len(argument.name))
            mistake.fix = self._removal(argument.span, ",") if mistake.respelling == "" else ()

    def _point_at_tensor(self, mistake: Mistake, tensor: Value) -> None:
        """A piped tensor from an earlier line is shown at the call, since that is the line to change."""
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
        return [*([self.piped.expression] if self.piped else []), *self.call.arguments]

    def _before_the_call(self, stage: str) -> tuple[Edit, ...]:
        if self.piped:
            return (Edit(self.call.span.first(0), f"{stage} |> "),)
        first = self.call.arguments[0].span
        return (Edit(first.end, f" |> {stage}"),)

    def _removal(self, span: Span, separator: str) -> tuple[Edit, ...]:
        """With the separator after it or before it. There is none unless that stands right beside it."""
        pattern = rf"\s*{re.escape(separator)}\s*"
        if after := re.match(pattern, self.source.line(span.end_line)[span.end_column - 1 :]):
            return (Edit(span.to(span.end.first(after.end())), ""),)
        if before := re.search(f"{pattern}$", self.source.line(span.line)[: span.column - 1]):
            return (Edit(Span(span.line, before.start() + 1, span.end_line, span.end_column), ""),)
        return (Edit(span, ""),) if separator == "," and len(self.call.arguments + self.call.keywords) == 1 else ()


def _places(expression: syntax.Expression | None, value: object, tensor: Value) -> Iterator[Span]:
    if isinstance(expression, syntax.List) and isinstance(value, tuple):
        for pair in zip(expression.items, value):
            yield from _places(*pair, tensor)
    elif expression and value == tensor:
        yield expression.span
