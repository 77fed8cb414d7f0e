"""Diagnostics: the errors and warnings that point into a program's source, and the exceptions that carry them."""

from __future__ import annotations

import difflib
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import StrEnum

from cgraph.grammar.text import START, Edit, Paint, Source, Span, plain, printable

POISON = object()
"""Stands for a value that could not be computed because of a mistake, so that its uses are not reported too."""


class Code(StrEnum):
    """Stable names for the kinds of mistake. A code is never reused."""

    UNREADABLE = "E0001"
    OPTION = "E0002"
    SYNTAX = "E0101"
    UNKNOWN_NAME = "E0102"
    DUPLICATE = "E0103"
    ARGUMENTS = "E0104"
    VALUE = "E0105"
    RESULTS = "E0106"
    RECURSION = "E0107"
    LIMIT = "E0108"
    DTYPE = "E0201"
    SHAPE = "E0202"
    RANK = "E0203"
    DECLARED_TYPE = "E0204"
    SYMBOLIC = "E0205"
    SHARED_WEIGHT = "E0206"
    CELL = "E0207"
    LENGTHS = "E0208"
    STREAM = "E0209"
    BATCH = "E0210"
    GRADIENT = "E0211"
    IMPORT = "E0301"
    SHARED_IN_LOOP = "W0001"
    INPUT_SIZE = "W0003"  # W0002 is retired


@dataclass(frozen=True)
class Related:
    """Another place that explains a mistake, such as the call of the block that it is in."""

    message: str
    span: Span


@dataclass(frozen=True)
class Diagnostic:
    """One error or warning, located in the source.

    message: the headline, which stands alone.
    span: what is underlined.
    notes: facts that explain it.
    help: advice on what to do.
    label: the text beside the underline.
    related: the calls and loop iterations that led to it.
    fix: the edits that carry out the `help`.
    guess: whether the fix may not be what the author meant.
    """

    code: Code
    message: str
    span: Span = START
    notes: tuple[str, ...] = ()
    help: str | None = None
    label: str | None = None
    related: tuple[Related, ...] = ()
    fix: tuple[Edit, ...] = ()
    guess: bool = False

    @property
    def line(self) -> int:
        return self.span.line

    @property
    def column(self) -> int:
        return self.span.column

    @property
    def severity(self) -> str:
        return "warning" if self.code.startswith("W") else "error"

    def render(self, source: Source | None, paint: Paint = plain) -> str:
        """The text that a user sees: the headline, an excerpt of `source` if there is one, notes and help."""
        margin = " " * len(str(self.line))
        remarks = [("note", note) for note in (*self.notes, *(each.message for each in self.related))]
        remarks += [("help", self.help)] if self.help else []
        lines = [
            paint(self.severity, f"{self.severity}[{self.code}]") + paint("strong", f": {printable(self.message)}")
        ]
        lines += [source.excerpt(self.span, self.label, paint, self.severity)] if source and self.span != START else []
        lines += [
            f"{margin} {paint('frame', '=')} {paint('strong', kind)}: {printable(text)}" for kind, text in remarks
        ]
        return "\n".join(lines)


class Error(Exception):
    """The base of every error that cgraph raises."""


class CompileError(Error):
    """The program, or an option for compiling it, is wrong."""

    def __init__(self, diagnostics: Iterable[Diagnostic], source: Source | None = None) -> None:
        self.diagnostics = list(diagnostics)
        self.source = source
        super().__init__(self.diagnostics, source)

    def __str__(self) -> str:
        return "\n\n".join(diagnostic.render(self.source) for diagnostic in self.diagnostics)


class ProgramWarning(UserWarning):
    """The program compiles, but probably does not mean what its author did."""

    def __init__(self, diagnostic: Diagnostic, source: Source) -> None:
        self.diagnostic, self.source = diagnostic, source
        super().__init__(diagnostic, source)

    def __str__(self) -> str:
        return f"{self.diagnostic.message}; {self.diagnostic.help}"


def warn(diagnostic: Diagnostic, source: Source) -> None:
    """Issues a diagnostic as a Python warning, attributed to its line of the program."""
    warnings.warn_explicit(ProgramWarning(diagnostic, source), ProgramWarning, source.name, diagnostic.line)


class Mistake(Exception):
    """An error in a program, raised by code that may not know where in the source it is. The checker locates it.

    span: what to underline, if that is known. Otherwise `about` or `argument` picks it out of the call being checked.
    about: the tensor at fault.
    argument: the parameter whose argument is at fault. It is ignored if the call does not give that argument.
    respelling: a fix that replaces the underlined text. "" removes the argument, or the stage of the pipe.
    stage: a fix that inserts this stage into the pipe, before the call.
    companions: further mistakes that were found with it. Iterating gives this one, and then those.

    The other fields are those of a `Diagnostic`.
    """

    def __init__(
        self,
        code: Code,
        message: str,
        help: str | None = None,
        span: Span | None = None,
        *,
        about: object = None,
        argument: str | None = None,
        notes: Sequence[str] = (),
        respelling: str | None = None,
        stage: str | None = None,
        fix: Sequence[Edit] = (),
    ) -> None:
        super().__init__(message)
        self.code, self.message, self.help, self.span, self.notes = code, message, help, span, tuple(notes)
        self.about, self.argument = about, argument
        self.respelling, self.stage, self.fix = respelling, stage, tuple(fix)
        self.label: str | None = None
        self.guess = stage is not None
        self.companions: Sequence[Mistake] = ()

    def __iter__(self) -> Iterator[Mistake]:
        return iter((self, *self.companions))

    def place_at(self, span: Span) -> None:
        """Gives it and its companions this span, unless they already have a narrower one."""
        for mistake in self:
            mistake.span = mistake.span or span

    def diagnostic(self, span: Span = START, related: tuple[Related, ...] = ()) -> Diagnostic:
        """The `Diagnostic` that reports it, at `span` if it has none of its own."""
        span = self.span or span
        fix = self.fix or ((Edit(span, self.respelling),) if self.respelling else ())
        return Diagnostic(self.code, self.message, span, self.notes, self.help, self.label, related, fix, self.guess)


def raise_together(mistakes: Sequence[Mistake]) -> None:
    """Raises the first of the mistakes, if there are any, with the others as its companions."""
    if mistakes:
        mistakes[0].companions = mistakes[1:]
        raise mistakes[0]


@contextmanager
def located(span: Span) -> Iterator[None]:
    """Places a `Mistake` raised within at `span`, unless it already has a span."""
    try:
        yield
    except Mistake as mistake:
        mistake.place_at(span)
        raise


@contextmanager
def blaming(argument: str) -> Iterator[None]:
    """Attributes a `Mistake` raised within to an argument of the call, for code that does not know which it checks."""
    try:
        yield
    except Mistake as mistake:
        mistake.argument = mistake.argument or argument
        raise


@contextmanager
def reported(source: Source) -> Iterator[None]:
    """Turns a `Mistake` into a `CompileError`. It is for the stages after the checker, whose mistakes have spans."""
    try:
        yield
    except Mistake as mistake:
        raise CompileError([mistake.diagnostic()], source) from None


def nearest(word: str, known: Iterable[str]) -> str | None:
    """The name among `known` that is closest to `word` whatever its case, if any is close."""
    by_lower_case = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    return by_lower_case[close[0]] if close else None


def suggest(word: str, known: Iterable[str]) -> str | None:
    """A spelling suggestion, if one of `known` is close."""
    return (close := nearest(word, known)) and f"did you mean `{close}`?"


def misspelt(
    code: Code, message: str, word: str, known: Iterable[str], otherwise: str | None = None, argument: str | None = None
) -> Mistake:
    """A mistake whose fix replaces `word` by the nearest of `known`. If none is near, its help is `otherwise`."""
    close = nearest(word, known)
    help = f"did you mean `{close}`?" if close else otherwise
    mistake = Mistake(code, message, help, argument=argument, respelling=close)
    mistake.guess = close is not None and close.lower() != word.lower()
    return mistake


def quoted(names: Iterable[object]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def counted(count: int, noun: str) -> str:
    """A number with its noun, as in "1 item" or "2 items"."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
