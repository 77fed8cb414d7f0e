"""Remembers how each of the module's loops is to be traced, as the traces that fail show."""

from collections import defaultdict
from dataclasses import dataclass, field
from enum import Enum, Flag, auto

from cgraph.compiler.importers.from_torch.places import shown
from cgraph.compiler.importers.refusals import failure
from cgraph.grammar.diagnostics import CompileError

_FEWEST = 4  # steps, in a fixed loop that becomes a cell
_MOST_PEELED, _MOST_HINTS = 2, 8  # each costs a trace
_HELP = (
    "make its steps alike: choose with `torch.where` on a tensor such as `torch.arange(T)[t]`, and move a special step "
    "out of the loop; or leave the length fixed, and the loop is unrolled"
)


class Hint(Enum):
    """What a trace has shown of a variable, which the first step does not."""

    CHANGES = "a step changes it"
    READ = "a step reads what the step before left in it, though that is no tensor"
    PREPENDS = "a step adds to the front of this list"


@dataclass(eq=False)
class Plan:
    """How to trace one `for` statement.

    place: its file and line.
    is_dynamic: whether its number of steps has been seen to follow from a dynamic size.
    draws: whether its steps draw from Python's or NumPy's own random numbers.
    peeled: how many steps run as they are, before the one that stands for all the rest.
    hints: each with the path of its variable.
    doubt: why it is unrolled, if it is.
    """

    place: str = ""
    is_dynamic: bool = False
    draws: bool = False
    peeled: int = 1
    hints: set[tuple[Hint, str]] = field(default_factory=set)
    doubt: "Doubt | None" = None


class Doubt(BaseException):
    """A loop's steps are not proved alike. It is no `Exception`, since the module's own code might catch that.

    place: the line that gave rise to it, if that is not the loop's own.
    may_settle: whether the steps may be alike from a later one on.
    hint: what may let the next trace prove them alike.
    """

    def __init__(
        self, plan: Plan, reason: str, place: str = "", may_settle: bool = False, hint: tuple[Hint, str] | None = None
    ) -> None:
        super().__init__(reason)
        self.plan, self.reason, self.place, self.may_settle, self.hint = plan, reason, place, may_settle, hint


class Length(Flag):
    """The kinds of a sequence's length."""

    FIXED = auto()
    DYNAMIC = auto()


class Plans:
    """The plans of a module's loops.

    rolled: the lengths of the loops that may become cells.
    used: those of the sequences that a trace has had a stand-in for, and so may have failed on account of.
    """

    def __init__(self, rolled: Length) -> None:
        self.rolled, self.used = rolled, Length(0)
        self.by_site: dict[object, Plan] = defaultdict(Plan)

    def rolls(self, count: object) -> bool:
        """Whether a loop of so many steps may become a cell."""
        return _length(count) in self.rolled and not (isinstance(count, int) and count < _FEWEST)

    def use(self, count: object) -> None:
        self.used |= _length(count)

    def learn(self, doubt: Doubt) -> None:
        """Changes the plan of a loop, for the next trace."""
        plan = doubt.plan
        if doubt.hint and doubt.hint not in plan.hints and len(plan.hints) < _MOST_HINTS:
            plan.hints.add(doubt.hint)
        elif doubt.may_settle and plan.peeled < _MOST_PEELED:
            plan.peeled, plan.hints = plan.peeled + 1, set()
        else:
            plan.doubt = doubt.with_traceback(None)

    def explained(self, error: CompileError, title: str) -> CompileError:
        """The error, or a better one if it is at a loop that could neither be a cell nor be unrolled."""
        for plan in self.by_site.values():
            if plan.doubt and plan.is_dynamic and {*shown(plan.place)} & {*error.diagnostics[0].notes}:
                message = f"cannot import `{title}`: a loop of dynamic length cannot be a cell: {plan.doubt.reason}"
                return failure(message, _HELP, dict.fromkeys([*shown(plan.doubt.place), *shown(plan.place)]))
        return error


def _length(count: object) -> Length:
    return Length.FIXED if isinstance(count, int) else Length.DYNAMIC
