"""Makes `Steps` of what a loop may go over, and takes them in where PyTorch's functions are given one.

That is a `range`, the slices of a tensor, and `enumerate`, `zip`, `list` or `tuple` of those.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils import _pytree as pytree

from cgraph.compiler.importers.from_torch.plans import Plans
from cgraph.compiler.importers.from_torch.tracing.loops import Loops
from cgraph.compiler.importers.from_torch.tracing.steps import Run, Steps, run_of
from cgraph.compiler.importers.from_torch.tracing.variables import Unknown, is_tensor

_JOINS = {torch.stack: True, torch.cat: False, torch.concat: False, torch.concatenate: False}  # whether it stacks
_MOST_AXES = 8


class Sequences(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """A function mode that has to be the innermost, so that no other sees `Steps`."""

    def __init__(self, loops: Loops, plans: Plans) -> None:
        super().__init__()
        self._loops, self._plans = loops, plans

    @property
    def builtins(self) -> dict[Any, Callable[..., Any]]:
        """The forms of some builtins for `Steps`, each of which may give `NotImplemented`."""
        copies = {kind: functools.partial(self._copy, kind) for kind in (list, tuple)}
        return {range: self._range, enumerate: self._enumerate, zip: self._zip, **copies} if self._plans.rolled else {}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "").partition(".")[0]
        if function in _JOINS and args and type(args[0]) is Steps and kwargs.keys() <= {"dim", "axis"}:
            dim = next(iter((*args[1:], *kwargs.values())), 0)
            if (joined := args[0].joined(dim, _JOINS[function])) is not None:
                return joined
        if self._plans.used and {Steps, Unknown} & {*map(type, pytree.tree_leaves((args, kwargs)))}:
            args, kwargs = pytree.tree_map(_plain, (args, kwargs))
        if (dim := _sliced_axis(name, args, kwargs)) is not None and self._plans.rolls(args[0].shape[dim]):
            items = function(*args, **kwargs) if isinstance(args[0].shape[dim], int) else None
            return self._made(run_of(args[0] if name == "unbind" else args[0].unsqueeze(dim + 1), dim, items), tuple)
        if name == "narrow" and len(args) == 4 and self._loops.has_step(args[2]):
            return torch.ops.aten.slice(*args[:3], args[2] + args[3])
        try:
            return function(*args, **kwargs)
        except Exception as error:
            self._loops.failed(error)
            raise

    def _made(self, run: Run, kind: type) -> Steps:
        self._plans.use(run.count)
        return Steps(self._loops, [run], kind)

    def _range(self, *bounds: Any) -> Any:
        start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
        if not {type(start), type(stop)} <= {int, torch.SymInt} or type(step) is not int or not step or bounds[3:]:
            return NotImplemented
        span = stop - start if step > 0 else start - stop
        count = (span + abs(step) - 1) // abs(step) if abs(step) > 1 else span
        count = int(count) if isinstance(count, torch.SymInt) and count.node.expr.is_number else count
        if not self._plans.rolls(count):
            return NotImplemented
        return self._made(Run(count, lambda k: start + k * step), range) if self._loops.holds(span > 0) else range(0)

    def _enumerate(self, items: Any, start: Any = 0) -> Any:
        if not (runs := self._runs([items])):
            return NotImplemented
        return self._made(Run(runs[0].count, lambda k: (start + k, runs[0].at(k))), enumerate)

    def _zip(self, *sequences: Any, strict: bool = False) -> Any:
        if not (runs := self._runs(sequences)):
            return NotImplemented
        count = functools.reduce(torch.sym_min, (each.count for each in runs))
        if strict and not all(self._loops.holds(each.count == count) for each in runs):
            raise ValueError("zip() arguments have different lengths")
        return self._made(Run(count, lambda k: tuple(each.at(k) for each in runs)), zip)

    def _copy(self, kind: type, items: Any) -> Any:
        if (
            type(items) is Steps
            and items.kind is range
            and isinstance(items.length, int)
            and items.length <= _MOST_AXES
        ):
            return NotImplemented  # it may list axes, and PyTorch reads those without asking
        if type(items) is Steps:
            return Steps(self._loops, items.taken(), kind)
        return self._made(runs[0], kind) if (runs := self._runs([items])) else NotImplemented

    def _runs(self, sequences: Sequence[Any]) -> list[Run]:
        """The run that each of the sequences is, if they all are long ones, and otherwise nothing."""

        def run(items: Any) -> Run | None:
            return items.run if type(items) is Steps else run_of(items) if is_tensor(items) and items.ndim else None

        runs = [each for each in map(run, sequences) if each and self._plans.rolls(each.count)]
        if len(runs) < len(sequences):
            return []
        return [items.followed() if type(items) is Steps else each for items, each in zip(sequences, runs)]


def _sliced_axis(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> int | None:
    """The axis that a call takes apart, if it is `unbind`, or a `split` or a `chunk` into single indices."""
    if name not in ("unbind", "split", "chunk") or not (args and is_tensor(args[0]) and args[0].ndim):
        return None
    tensor, *given = *args, *(each for key, each in kwargs.items() if key != "dim")
    how = given.pop(0) if given and name != "unbind" else None
    dim: int = kwargs.get("dim", given[0] if given else 0) % tensor.ndim
    wanted = 1 if name == "split" else tensor.shape[dim]
    is_single = name == "unbind" or (isinstance(how, int | torch.SymInt) and statically_known_true(how == wanted))
    return dim if is_single else None


def _plain(value: Any) -> Any:
    if type(value) is Unknown:
        value.used()
    return (tuple if value.kind is tuple else list)(value.spelt_out()) if type(value) is Steps else value
