"""Explains a token that the grammar does not allow, and finds where parsing can go on after it."""

from collections.abc import Collection, Sequence

from lark import Token

from cgraph.grammar.diagnostics import Code, Mistake, misspelt
from cgraph.grammar.frozen import frozen
from cgraph.grammar.text import Edit, Span

DEFINITIONS = ("graph", "block", "cell")
_MODULES = ("nn", "F", "torch", "functional", "keras", "layers", "tf", "np")
_CLOSERS = {"(": ")", "[": "]", "{": "}"}
_PUNCTUATION = ("(", ")", "]", "{", "}", ",", ":", "=", "->", "..", "|>", "in", "else")
_COMMENT_WORDS = 12  # how many tokens to look back for a `//` that was meant as a comment
_HEAD = "graph _() -> (_) {"  # stands in for the start of a definition when parsing resumes inside it
_NOTHING = Token("NOTHING", "", 0, 0, 0, 0, 0, 0)  # what lies beyond either end of the tokens
_STRAYS = {
    ";": "statements need no separator",
    "@": "multiply matrices with `matmul(a, b)`",
    "?": "give the dimension a name, as in `f32[N, 80]`",
    "!": "write `not`",
    "|": "the pipe is `|>`, and conditions are joined with `or`",
    "&": "write `and`",
    "^": "raise to a power with `**`",
    **dict.fromkeys("“”‘’", 'write a string in straight quotes: "..."'),
}


def span_of(token: Token) -> Span:
    line, column = token.line or 1, token.column or 1
    return Span(line, column, token.end_line or line, token.end_column or column)


def wrong_word(token: Token, words: Sequence[str], rule: str, otherwise: str | None = None) -> Mistake:
    """A mistake for a name that is not one of `words`. It suggests the nearest, or else its help is `otherwise`."""
    mistake = misspelt(Code.SYNTAX, f"{rule}, found `{token}`", token, words, otherwise)
    mistake.span = span_of(token)
    return mistake


def wrong_definition(kind: Token) -> Mistake:
    example = "a program looks like `graph net(x: f32[N, 8]) -> (y) { y = x |> linear(4) }`"
    return wrong_word(kind, DEFINITIONS, "a definition starts with `graph`, `block` or `cell`", example)


@frozen
class ParseFailure:
    """The place where the parser met a token that it does not accept.

    index: where that token is among the `tokens`.
    expected: the spellings that would have been accepted, where a name is "NAME" and a number "NUMBER".
    first: where the enclosing definition begins among the `tokens`, or `None` in a field of a string.
    """

    tokens: Sequence[Token]
    index: int
    expected: Collection[str]
    first: int | None

    def __getitem__(self, offset: int) -> Token:
        """The token at an offset from the unexpected one, which is `self[0]`."""
        index = self.index + offset
        return self.tokens[index] if 0 <= index < len(self.tokens) else _NOTHING

    def mistake(self) -> Mistake:
        """The most specific explanation that fits."""
        if self.first is not None and (kind := self.tokens[self.first]) not in DEFINITIONS and kind.type == "NAME":
            return wrong_definition(kind)  # it explains whatever is odd after it
        return self._comment() or self._stray() or self._pipe() or self._statement() or self._unexpected()

    def resumption(self) -> tuple[int, str] | None:
        """Where parsing can go on, if anywhere: the index of a token, and text to parse as a lead-in to it.

        The token begins the next line that surely starts a definition, a statement or a stage of a pipe.
        """
        if self.first is None:
            return None
        opened, indent = list[Token](), 0
        for index, token in enumerate(self.tokens[self.first : -2], self.first):
            following = self.tokens[index + 1]
            if index >= self.index and index > self.first and self._starts_line(index):
                if token in DEFINITIONS and following.type == "NAME" and self.tokens[index + 2] == "(":
                    return index, ""
                assigns = token.type == "NAME" and following == "=" and self.tokens[index - 1] not in (",", "(")
                if assigns and token.column == indent and sum(each == "{" for each in opened) == 1:
                    return index, _HEAD
                if token == "|>" and opened == ["{"] and index > self.index:
                    return index, _HEAD + "\n".ljust(indent) + "_ = _"
            if token == "{" and not indent:
                indent = span_of(following).column
            _nest(opened, token)
        return None

    def _starts_line(self, index: int) -> bool:
        return index == 0 or self.tokens[index - 1].line != self.tokens[index].line

    def _mistake(self, message: str, help: str | None, span: Span | None = None, fix: str | None = None) -> Mistake:
        """A syntax mistake at `span`, by default the unexpected token's. `fix` is text to put in its place."""
        span = span or span_of(self[0])
        return Mistake(Code.SYNTAX, message, help, span, fix=[] if fix is None else [Edit(span, fix)])

    def _comment(self) -> Mistake | None:
        """Explains a `//` that was meant as a comment.

        It divides, so the parser may fail only at the words after it.
        """
        if self._opener() not in ("{", None):
            return None
        for back in range(-_COMMENT_WORDS, 1):
            token, words = self[back], [self[back + 1], self[back + 2]]
            if token != "//" or span_of(token).line < span_of(self[0]).line - 1:
                continue
            in_prose = all(word.type == "NAME" and word.line == token.line for word in words)
            if back == 0 or (in_prose and (self[back + 3] not in ("=", ",", ":") or self[back + 3].line != token.line)):
                return self._mistake("`//` does not start a comment", "a comment starts with `#`", span_of(token), "#")
        return None

    def _stray(self) -> Mistake | None:
        """Explains text that is no token of the language, such as `.`, `;` or an unclosed string."""
        found = self[0]
        if found.type != "STRAY":
            return None
        if found[0] in "\"'":
            return self._mistake("this string never ends", None, span_of(found).first(1))
        if found == "." and self[-1] in _MODULES:
            last = 0
            while self[last + 1] in _MODULES and self[last + 2] == ".":
                last += 2
            prefix = span_of(self[-1]).to(span_of(self[last]))
            return self._mistake("the language has no modules", "leave the prefix out", prefix, "")
        if found == "." and self[1].type == "NAME":
            help = "write `size(x, dim)`" if self[1] in ("shape", "size") else f"call it, as in `{self[1]}(x)`"
            return self._mistake("a tensor has no attributes or methods", help, span_of(found).to(span_of(self[1])))
        message = f"unexpected character `{found}`"
        if found == "|" and self[1] == ">":
            return self._mistake(message, "the pipe is `|>`, with no space", span_of(found).to(span_of(self[1])), "|>")
        if found[0].isdigit():  # no number ends in a letter
            return self._mistake("this is neither a number nor a name", "a size on two axes is `[3, 3]`, or just `3`")
        if found == ";":
            return self._mistake(message, _STRAYS[found], fix=" " if self[1].line == found.line else "")
        return self._mistake(message, _STRAYS.get(found))

    def _pipe(self) -> Mistake | None:
        """Explains a misplaced `|>`, or arithmetic straight after a pipe."""
        # A pipe at the end of a statement takes the first name of the next one for its stage.
        back = 2 if self[-2] == "|>" and self[0] in ("=", ",", ":") and self[-2].line != self[-1].line else 1
        if self[-back] == "|>" and (back == 2 or self[0] in ("}", ")", ",", "|>") or self[0].type == "$END"):
            help = "add an operation after it, or remove it"
            return self._mistake("this pipe leads nowhere", help, span_of(self[-back]), "")
        if self[0] == "|>" and self[-1] == "=":
            return self._mistake("this pipe has no input", "put a tensor before it, as in `y = x |> relu`")
        if self[0] == "|>" and self[-1] == "{" and "for" in self.expected:
            return self._mistake("the first stage of a `for` needs no pipe", "remove it", fix="")
        if self[0] in ("+", "-", "*", "/") and "|>" in self.expected:
            help = f"the pipe binds loosest, so put it in parentheses: `(x |> f) {self[0]} y`"
            return self._mistake(f"`{self[0]}` cannot follow a pipe", help)
        return None

    def _statement(self) -> Mistake | None:
        """Explains a habit from Python, such as `return` or `+=`, or a call whose result goes nowhere."""
        found, before, in_body = self[0], self[-1], self._opener() == "{"
        if in_body and (word := next((each for each in (before, self[-2]) if each == "return"), None)):
            help = "the results are the names after `->`, so assign to those"
            return self._mistake("the language has no `return`", help, span_of(word))
        if found.type == "STRING" and before == "f" and before.end_pos == found.start_pos:
            return self._mistake("a string takes no prefix", "every string interpolates", span_of(before), "")
        if found == "for" and in_body:
            return self._mistake("`for` is a stage of a pipe", "write it like `y = x |> for i in 0..3 { relu }`")
        if ".." in self.expected and before == ")":
            return self._mistake(f"expected `..`, found `{found}`", "a range looks like `0..3`, and excludes its end")
        if found == "(" and before == ")" and "->" not in self.expected:
            return self._mistake("a layer is not called twice", "pipe its input into it, as in `x |> linear(10)`")
        if found == "(" and before == "," and in_body:
            return self._mistake("results are not nested", "name them in a row, as in `y, h, c = lstm(x, 64)`")
        if not (in_body and before.type == "NAME" and {"=", ":"} <= {*self.expected}):
            return None
        if self[1] == "=" and found in ("+", "-", "*", "/"):
            help = f"write `{before} = {before} {found} ...`"
            return self._mistake(f"the language has no `{found}=`", help, span_of(found).to(span_of(self[1])))
        if found in ("(", "|>", "}"):
            help = "put `|>` before it to go on with a pipe, or assign it, as in `y = ...`"
            return self._mistake(f"`{before}` is neither in a pipe nor assigned", help, span_of(before))
        return None

    def _unexpected(self) -> Mistake:
        """The general "expected ..., found ..." mistake, with a hint if the cause can be guessed."""
        found, opener, expected = self[0], self._opener(), self.expected
        shown = "the end of the text" if found.type == "$END" else f"`{found}`"
        mistake = self._mistake(f"expected {self._expectation()}{self._construct()}, found {shown}", None)
        closable = opener is not None and _CLOSERS[opener] in expected
        if (
            opener is not None
            and closable
            and (found.line not in (opener.line, self[-1].line) or found.type in ("$END", "RBRACE"))
        ):
            mistake.notes = (f"the `{opener}` on line {opener.line} is still open",)
        elif closable and "," in expected and found.type in ("NAME", "NUMBER", "STRING"):
            mistake.help, mistake.fix = "put a comma before it", (Edit(span_of(self[-1]).end, ","),)
        elif opener == "[" and found in (":", ",", ".."):
            mistake.help = "take part of a tensor with `slice(x, dim, start, stop)` or `select(x, dim, index)`"
        elif found == "(" and self[-2] == ":":
            mistake.help = "a type's shape is in square brackets, as in `f32[N, 80]`"
        elif "->" in expected or self[-1] == "->":
            mistake.help = "name the results in parentheses, as in `-> (y)`"
        return mistake

    def _expectation(self) -> str:
        """What the parser expected, in words."""
        if "NUMBER" in self.expected:
            return "a value"
        if "for" in self.expected and "NAME" in self.expected and "|>" not in self.expected:
            return "an operation or `for`"
        if self.first is None and not self._opener():
            return "the end of the field"
        # `(` and `|>` would only extend a value that is already complete, so they are seldom what is missing.
        options = [each for each in _PUNCTUATION if each in self.expected]
        options = [each for each in options if each not in ("(", "|>")] or options
        words = [f"`{each}`" for each in options]
        if "NAME" in self.expected:
            words.append("a name")
        return " or ".join(words or ["`[`"])

    def _construct(self) -> str:
        """A phrase for the parentheses around the failure, such as " in the arguments of `f`", or ""."""
        opener = self._opener()
        if opener != "(":
            return ""
        index = next(k for k, token in enumerate(self.tokens) if token is opener)
        owner = self.tokens[index - 1] if index else _NOTHING
        if owner.type == "NAME":
            return f" in the {'parameters' if index - 2 == self.first else 'arguments'} of `{owner}`"
        return " in the results" if owner == "->" else ""

    def _opener(self) -> Token | None:
        """The innermost bracket that is open."""
        opened: list[Token] = []
        for token in self.tokens[self.first : self.index]:
            _nest(opened, token)
        return opened[-1] if opened else None


def _nest(opened: list[Token], token: Token) -> None:
    """Updates the stack of open brackets for one more token."""
    if token in _CLOSERS:
        opened.append(token)
    elif opened and token == _CLOSERS[opened[-1]]:
        opened.pop()
