"""Refuses a stateful module: one whose result depends on the calls before, of which a trace sees only the first.

What a call stores is harmless if it changes no later result, as with a cached window or a count that is only kept.
"""

import math
from collections import deque
from collections.abc import Collection, Sequence
from typing import Any, NoReturn

import numpy as np
import torch

from cgraph.compiler.importers.from_torch.eager import Eager
from cgraph.compiler.importers.from_torch.places import place_of, shown
from cgraph.compiler.importers.from_torch.snapshots import Snapshot, Variable, is_array
from cgraph.compiler.importers.refusals import failure
from cgraph.grammar.diagnostics import CompileError, Mistake, quoted

_MOST_CALLS = 256
_HELP = (
    "make the state an argument of `forward` and one of its results, or import a child that takes it so; "
    "or drop it, and run the model with `stream`"
)


def expect_stateless(eager: Eager) -> None:
    """Calls the module several times, and refuses it if what one call stores can change a later result.

    A variable that keeps changing may matter only after many calls, so it is spoilt, to see whether the next call reads
    it. This also sets `settled` and `overwritten` in `eager`.
    """
    try:
        first = eager.run(eager.examples)
    except Mistake as mistake:  # from the twin of a scripted module
        raise failure(mistake.message, mistake.help, shown(place_of(mistake))) from mistake
    except Exception as error:
        message = f"`{eager.root.title}` fails on its example: {type(error).__name__}: {error}"
        raise failure(message, "give an example that the module runs on", shown(place_of(error))) from error
    eager.reset()
    if not _alike(first, eager.attempt(eager.examples)):
        raise state_error(eager.root, [])
    if not eager.stores:
        return
    state = eager.settled = Snapshot(eager.root)
    stored = state.changed_since(eager.start)
    own = {id(each.value) for each in eager.start.variables.values() if isinstance(each.value, torch.Tensor)}
    eager.overwritten = own & {id(state.variables[path].value) for path in stored}
    repeats = _alike(first, eager.attempt(eager.examples))
    moving: dict[str, None] = {}  # the variables that later calls change again, in order
    history = [eager.examples]
    while len(history) < _MOST_CALLS:  # along a delay line, a change moves one place with each call
        history.append(eager.others())
        eager.attempt(history[-1])
        earlier, state = state, Snapshot(eager.root)
        changed = [path for path in state.changed_since(earlier) if path in earlier.variables and path not in moving]
        moving |= dict.fromkeys(changed)
        if not changed:
            break

    def later(spoilt: Collection[str]) -> list[Any] | None:
        """The result for the example, after all the calls so far and with these variables spoilt."""
        _replay(eager, history)
        if spoilt:
            for path, variable in Snapshot(eager.root).variables.items():
                if path in spoilt:
                    _spoil(variable)
        return eager.attempt(eager.examples)

    if not repeats or (moving and not _alike(first, later(moving))):
        usual = later([])
        read = [path for path in moving if not _alike(usual, later([path]))]
        raise state_error(eager.root, read or [path for path in stored if path not in moving] or stored)
    expect_forgotten(eager, history[1])


def stores_the_same(eager: Eager, others: Sequence[Any]) -> bool:
    """Whether a call on `others` stores what one on the example does, as where a weight is worked out afresh."""
    _replay(eager, [others])
    state = Snapshot(eager.root)
    return not (state.changed_since(eager.settled) or eager.settled.changed_since(state))


def expect_forgotten(eager: Eager, others: Sequence[Any]) -> None:
    """Refuses the module if a call on `others` changes its next result for the example, or the other way round.

    Both orders are tried, since a module may keep something of its first input or of its largest.
    """
    eager.reset()
    other_alone, example_after = eager.attempt(others), eager.attempt(eager.examples)
    eager.reset()
    example_alone, other_after = eager.attempt(eager.examples), eager.attempt(others)
    for earlier, inputs, alone, after in (
        (others, eager.examples, example_alone, example_after),
        (eager.examples, others, other_alone, other_after),
    ):
        if alone is not None and after is not None and not _alike(alone, after):
            _replay(eager, [earlier, inputs])
            state = Snapshot(eager.root)
            _replay(eager, [inputs])
            raise state_error(eager.root, state.changed_since(Snapshot(eager.root)) or state.changed_since(eager.start))


def _replay(eager: Eager, history: Sequence[Sequence[Any]]) -> list[Any] | None:
    """The result of the last of these calls, when they are the module's first."""
    eager.reset()
    return [eager.attempt(inputs) for inputs in history][-1]


def state_error(root: Any, paths: Collection[str]) -> CompileError:
    """The error for a module that keeps a state in these variables."""
    names = [root.own_name(path) for path in paths]
    cause = f"it changes {quoted(names)} as it runs, and a later call's result may depend on that"
    return failure(f"cannot import `{root.title}`: {cause if names else 'two calls on one input differ'}", _HELP)


class _Unknown:
    """Stands for a number, a string or a container that may be added to and printed, but not looked at."""

    def _absorb(self, *others: object) -> "_Unknown":
        return self

    def _ignore(self, *others: object) -> None:
        pass

    def _refuse(self, *others: object) -> NoReturn:
        raise TypeError("the state is read")

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = _absorb
    append = extend = add = update = clear = __setitem__ = _ignore
    __bool__ = __eq__ = __ne__ = __hash__ = _refuse

    def __format__(self, specification: str) -> str:
        return "?"


def _spoil(variable: Variable) -> None:
    """Gives a variable a value that should make a call that reads it fail, or give another result."""
    value = variable.value
    spoilt: Any = None
    if isinstance(value, int | float | np.generic | str | list | deque | set | dict):
        spoilt = _Unknown()
    elif is_array(value) and isinstance(value, np.ndarray):  # Python compares these, and NaN would pass for small
        spoilt = np.full_like(value, np.iinfo(value.dtype).max if value.dtype.kind in "iu" else math.inf)
    elif is_array(value):
        is_integer = not (value.is_floating_point() or value.is_complex() or value.dtype == torch.bool)
        spoilt = torch.full_like(value, torch.iinfo(value.dtype).max if is_integer else math.nan)
    if variable.assign and spoilt is not None:
        variable.assign(spoilt)


def _alike(first: Sequence[Any] | None, second: Sequence[Any] | None) -> bool:
    """Whether two calls gave the same, but for the last bits, in which a GPU's kernels may differ from run to run."""
    if first is None or second is None or list(map(type, first)) != list(map(type, second)):
        return first is second
    for a, b in zip(first, second):
        if isinstance(a, torch.Tensor):
            margin = 0
            if a.is_floating_point() and a.numel():
                margin = max(1e-5, 4 * torch.finfo(a.dtype).eps) * a.nan_to_num(0, 0, 0).abs().max().item()
            if (a.shape, a.dtype) != (b.shape, b.dtype) or not torch.allclose(a, b, 0, margin, equal_nan=True):
                return False
        elif isinstance(a, int | float) and a != b:
            return False
    return True
