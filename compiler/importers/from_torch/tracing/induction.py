"""Traces one step of a loop so that it stands for all that are left, and proves that it does.

The step's number is a symbol, and each variable that the step before changed is replaced: a tensor by a placeholder, a
list that grew by `Steps`, and a number by what nothing may read. If the step never looks at its number, and leaves the
variables in the same form, then by induction every later step runs the same operators.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, NoReturn

import sympy
import torch

from cgraph.compiler.importers.from_torch.plans import Hint
from cgraph.compiler.importers.from_torch.tracing.memory import Borrowing, Memory, is_packed
from cgraph.compiler.importers.from_torch.tracing.steps import Looper, Run, Steps, run_of
from cgraph.compiler.importers.from_torch.tracing.variables import SYMBOLIC, Unknown, Variables, is_tensor, spelt

_ops = torch.ops.cgraph
_VOLATILE = int, float, *SYMBOLIC, Steps, Unknown
TESTS_IDENTITY = "it may test which object a tensor is, as with `is`"
Doubting = Callable[..., NoReturn]
"""Raises a `Doubt` about the loop. It takes the reason, and the keywords of that."""


@dataclass
class _Carried:
    """A tensor that the variables at these `paths` hand from step to step, and the `placeholder` for it."""

    paths: list[str]
    initial: Any
    placeholder: Any = None


@dataclass
class _Collected:
    """A list to which each step adds one tensor.

    earlier: its items before the last step that ran as it is. That added the tensor which is `last`.
    given: its parts as the step that stands for the rest begins.
    """

    paths: list[str]
    original: Any
    earlier: list[Any]
    last: _Carried
    appends: bool
    given: Sequence[Any] = ()

    def around(self, *added: Any) -> list[Any]:
        """The parts of the list once these have been added, in this order."""
        return [*self.earlier, *added] if self.appends else [*added[::-1], *self.earlier]


class Induction:
    """The step of a loop that stands for all from the number `first` on, of `count`.

    It is made before the step just before those, which runs as it is, and shows what a step changes.

    variables: as they are then.
    hints: what earlier traces have shown of them.
    """

    def __init__(
        self,
        looper: Looper,
        variables: Variables,
        doubt: Doubting,
        hints: Collection[tuple[Hint, str]],
        first: int,
        count: Any,
    ) -> None:
        self._looper, self._doubt, self._hints = looper, doubt, hints
        self._first, self._count = first, count
        self._earlier, self._memory = variables, Memory()
        self._carried: list[_Carried] = []
        self._collected: list[_Collected] = []
        self._hidden: dict[str, Any] = {}  # for each variable that is taken not to be read, its summary
        self._numbers: dict[str, Any] = {}  # the integers that have changed
        self._counters: dict[str, Any] = {}  # what those that are read should be after the step

    def begin(self, loop: int, name: Callable[[Any], None]) -> Any:
        """Replaces the variables, and gives the number of the step, once it has told `name` of it."""
        self._step = _ops.step_number(torch.zeros((), dtype=torch.int64), loop, self._first, self._count)
        self._index = self._step.item()
        torch._check(self._index >= self._first)
        if isinstance(self._count, int):
            torch._check(self._index < self._count)
        name(self._index)
        self._replace_lists(self._earlier.later())
        now, earlier = self._earlier.later(), self._earlier.variables
        for path in now.opaque:
            self._doubt(f"it may change `{spelt(path)}`, whose state cannot be seen")
        grown = {path for each in self._collected for path in each.paths}
        kept = []
        for path, variable in now.variables.items():
            value = variable.value
            is_kept = path in earlier and earlier[path].summary == variable.summary
            if is_kept and (Hint.CHANGES, path) not in self._hints:
                kept += [value] if is_tensor(value) else []
            elif is_tensor(value):
                self._assign(now, path, self._carry(now, value, [path]).placeholder)
            elif path not in grown and not (value is None or type(value) is bool or now.is_container(value)):
                self._replace_plain(now, path)
        self._buffers = [_Carried([], each) for each in self._memory.written_among(kept)]
        for each in self._buffers:
            each.placeholder = _ops.carried(each.initial, self._step, "buffer")
            each.initial.copy_(each.placeholder)
        self._given, self._memory = self._earlier.later(), Memory()
        return self._index

    def end(self) -> Borrowing:
        """Checks the variables after the step, and gives them their values after the loop.

        The result tells which later writes in place would reach other tensors than they do in a call.
        """
        if not self._memory.writes_only([each.initial for each in self._buffers]):
            self._doubt("it writes in place to a tensor that an earlier step made", may_settle=True)
        now = self._earlier.later()
        outputs = [self._added(now, each) for each in self._collected]
        self._expect_same_form(now)
        afters = [self._after(now, each, outputs) for each in self._carried]
        if self._has_aliases(afters) and now.tells_tensors_apart():
            self._doubt(TESTS_IDENTITY)
        handed = (*afters, *(each.initial for each in self._carried))  # their placeholders are all packed
        if not all(map(is_packed, handed)) and now.tells_layouts_apart():
            self._doubt("it may test the strides of a tensor that it hands on")
        befores = [each.placeholder for each in (*self._carried, *self._buffers)]
        firsts, buffers = [each.last.initial for each in self._collected], [each.initial for each in self._buffers]
        results = _ops.loop(self._step, befores, [*afters, *buffers], firsts, outputs, self._count - self._first + 1)
        finals, stacks = results[: len(afters)], results[len(befores) :]
        for carried, final in zip(self._carried, finals):
            for path in carried.paths:
                self._assign(now, path, final)
        for buffer, final in zip(buffers, results[len(afters) :]):
            buffer.copy_(final)
        for each, stack in zip(self._collected, stacks):
            run = run_of(stack) if each.appends else run_of(stack).reversed()
            now.variables[each.paths[0]].value.parts = each.around(run)
        for path in now.variables:
            self._settle(now, path)
        initials = [each.initial for each in self._carried]
        loans = [*zip(initials, afters, befores, finals), *zip(firsts, outputs, stacks, stacks)]
        return self._memory.borrowing(loans)

    def _carry(self, now: Variables, tensor: Any, paths: list[str]) -> _Carried:
        """Notes that these variables carry a tensor. Those that hold one object share a placeholder."""
        if not (carried := next((each for each in self._carried if each.initial is tensor), None)):
            names = [spelt(path) for path, each in now.variables.items() if each.value is tensor]
            name = min(names, key=len)
            self._carried.append(carried := _Carried([], tensor, _ops.carried(tensor, self._step, name)))
        carried.paths += paths
        return carried

    def _has_aliases(self, afters: Sequence[Any]) -> bool:
        """Whether a placeholder stands, at some step, for an object that another variable holds too."""
        others = {id(each.value) for each in self._given.variables.values()} | {*map(id, self._given.tensor_keys())}
        others -= {id(each.placeholder) for each in self._carried}
        held = {*map(id, afters), *(id(each.initial) for each in self._carried)}
        return len({*map(id, afters)}) < len(afters) or not others.isdisjoint(held)

    def _replace_lists(self, now: Variables) -> None:
        """Puts `Steps` in place of each list that has gained a tensor at one end."""
        for path, items in now.lists.items():
            value = now.variables[path].value
            earlier = self._earlier.lists.get(path, [] if (Hint.CHANGES, path) in self._hints else None)
            if earlier is None or len(items) != len(earlier) + 1 or any(path in each.paths for each in self._collected):
                continue
            ends = (end for end, rest in ((-1, items[:-1]), (0, items[1:])) if _are_same(rest, earlier))
            if (end := next(ends, None)) is None or not is_tensor(items[end]):
                continue
            paths = [other for other, each in now.variables.items() if each.value is value]
            appends = end == -1 if earlier else (Hint.PREPENDS, path) not in self._hints
            self._collected.append(each := _Collected(paths, value, earlier, self._carry(now, items[end], []), appends))
            unread = Run(self._index - self._first, lambda _: self._doubt("it reads what earlier steps have collected"))
            each.given = each.around(unread, each.last.placeholder)
            steps = Steps(self._looper, each.given, getattr(value, "kind", type(value)))
            for other in paths:
                self._assign(now, other, steps)
            if isinstance(value, list):  # whatever else holds it must not take it for the whole
                getattr(value, "parts", value)[:] = [self._unknown(path, torch.Tensor)]

    def _replace_plain(self, now: Variables, path: str) -> None:
        """Replaces what is no tensor and has changed. If it is read, it has to be a counter, or to change no more."""
        variable, earlier = now.variables[path], self._earlier.variables.get(path)
        if is_integer := type(variable.value) in (int, torch.SymInt):
            self._numbers[path] = variable.value
        # Any other object is more often made once, as a cache is.
        may_differ = type(variable.value) in _VOLATILE or (Hint.CHANGES, path) in self._hints
        if may_differ and not _is_token(variable.value) and (Hint.READ, path) not in self._hints:
            self._hidden[path] = variable.summary
            self._assign(now, path, self._unknown(path, _kind(variable.value)))
        elif is_integer and earlier and type(earlier.value) in (int, torch.SymInt):
            stride = variable.value - earlier.value
            self._assign(now, path, counter := variable.value + stride * (self._index - self._first))
            self._counters[path] = _expression(counter + stride)

    def _added(self, now: Variables, collected: _Collected) -> Any:
        """The tensor that the step has added to a list."""
        steps, *others = (each.value if (each := now.variables.get(path)) else None for path in collected.paths)
        is_untouched = not isinstance(collected.original, list) or len(collected.original) == 1
        if type(steps) is Steps and is_untouched and all(each is steps for each in others):
            *rest, added = steps.parts[:: 1 if collected.appends else -1] or [None]
            if _are_same(rest[:: 1 if collected.appends else -1], collected.given) and _fits(added, collected.last):
                return added
        reason = f"its steps do not each add one tensor of one shape to `{spelt(collected.paths[0])}`"
        self._doubt(reason, may_settle=True, hint=None if collected.earlier else (Hint.PREPENDS, collected.paths[0]))

    def _after(self, now: Variables, carried: _Carried, outputs: Sequence[Any]) -> Any:
        """What the step has left in the variables that carry a tensor."""
        values = [each.value if (each := now.variables.get(path)) else None for path in carried.paths]
        values += (output for each, output in zip(self._collected, outputs) if each.last is carried)
        if any(each is not values[0] for each in values) or not _fits(values[0], carried):
            reason = f"the shape or the type of `{spelt(carried.paths[0])}` changes from step to step"
            self._doubt(reason, may_settle=True)
        return values[0]

    def _expect_same_form(self, now: Variables) -> None:
        """Checks that all else is as it was before the step. A new local cannot have been read."""
        given, new = self._given.variables, now.unread_since(self._given)
        replaced = {path for each in self._carried for path in each.paths}
        replaced.update(path for each in self._collected for path in each.paths)
        for path in given | now.variables:
            before, after = given.get(path), now.variables.get(path)
            if not (before and after):
                is_inside = any(path.startswith(f"{each}[") for each in self._hidden)
                is_same = not before and (is_inside or _local_of(path) in new)
            elif path in self._counters:
                is_same = _expression(after.value) == self._counters[path]
            elif path in self._hidden:  # its class can be told without using it
                is_same = _kind(before.value) is _kind(after.value)
            else:
                is_same = path in replaced or before.summary == after.summary
            if not is_same:
                self._doubt(f"`{spelt(path)}` changes from step to step", may_settle=True, hint=(Hint.CHANGES, path))

    def _settle(self, now: Variables, path: str) -> None:
        """Gives a variable that holds no carried tensor its value after the loop, whether or not this step ran."""
        variable = now.variables[path]
        if path in self._hidden and variable.summary == self._hidden[path]:
            return
        if path in self._numbers and (expression := _expression(variable.value)) is not None:
            index, number = self._index.node.expr, self._numbers[path]
            stride = sympy.expand(expression.subs(index, index + 1) - expression)
            if stride.is_Integer and sympy.expand(expression.subs(index, self._first - 1)) == _expression(number):
                self._assign(now, path, number + int(stride) * (self._count - self._first))
                return
        is_new = path in now.locals - self._given.locals and variable.value is not None
        if is_new or path in self._hidden or path in self._counters:
            self._assign(now, path, self._unknown(path, _kind(variable.value)))

    def _unknown(self, path: str, kind: type) -> Unknown:
        reason = f"`{spelt(path)}` changes from step to step"
        return Unknown(kind, lambda: self._doubt(reason, may_settle=True, hint=(Hint.READ, path)))

    def _assign(self, variables: Variables, path: str, value: Any) -> None:
        if not (assign := variables.variables[path].assign):
            self._doubt(f"`{spelt(path)}` changes from step to step")
        assign(value)


def _are_same(some: Sequence[Any], others: Sequence[Any]) -> bool:
    return [*map(id, some)] == [*map(id, others)]


def _fits(value: Any, carried: _Carried) -> bool:
    """Whether a value is a tensor of the same type as one that is carried."""
    if not is_tensor(value) or value.dtype != carried.initial.dtype:
        return False
    return [*map(_expression, value.shape)] == [*map(_expression, carried.initial.shape)]


def _expression(value: Any) -> Any:
    """An integer in SymPy, or `None` for anything else."""
    if type(value) is torch.SymInt:
        return sympy.expand(value.node.expr)
    return sympy.Integer(value) if type(value) is int else None


def _is_token(value: Any) -> bool:
    """Whether a value is of a kind that code reads with `is`, which an `Unknown` cannot notice."""
    kind = _kind(value)
    return (
        kind is object or issubclass(kind, Enum | torch.dtype) or any("__call__" in vars(each) for each in kind.__mro__)
    )


def _kind(value: Any) -> type:
    kinds: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
    return value.kind if type(value) in (Unknown, Steps) else kinds.get(type(value), type(value))


def _local_of(path: str) -> str:
    return path.replace("[", ".").partition(".")[0]
