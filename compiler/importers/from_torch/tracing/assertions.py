"""Lets a trace pass the module's assertions on values, which a program leaves out as `python -O` does.

A test of values is an assertion if one of its outcomes raises an exception, or if it only leads to a message.
Any other is a branch, and is refused unless it is on a size that a call measures from its lengths.
"""

import contextlib
import dis
import itertools
from collections.abc import Callable, Sequence
from types import FrameType
from typing import TypeVar
from unittest import mock

import torch
from torch._subclasses import FakeTensor

from cgraph.compiler.importers.from_torch.places import current_place, in_library, module_frames
from cgraph.compiler.importers.from_torch.tracing.statements import quiet_outcome

Result = TypeVar("Result")


class ValueBranch(Exception):
    """The module branches on a tensor's values. Its argument is the place."""


class Assertions:
    """Finds the outcome that passes each test of values, by tracing up to it and trying both.

    choices: the outcomes of the branches on measured sizes, in order. Those that are not given are true.
    """

    def __init__(self, choices: Sequence[bool] = ()) -> None:
        self.choices: list[bool] = []
        self._given = iter(choices)
        self._choosable: int | None = None  # the number of the test that is being tried, if it is on a measured size
        self._outcomes: dict[object, bool] = {}  # by a test's number in the call, or for an `assert` by its stack
        self._count = 0
        self._guess = False
        self._frames: dict[FrameType, int] = {}  # the stack at the test that is being tried, with its lines
        self._stack: object = None
        self._place = ""
        self._patches = contextlib.ExitStack()

    def passed(self, trace: Callable[[], Result]) -> Result:
        """The result of `trace`, which is run again until each test that it asks `outcome` about has one."""
        while True:
            for self._guess in (False, True):
                self._count, self._frames = 0, {}
                try:
                    with self._patches:
                        result = trace()
                except Exception as error:
                    if not self._frames:
                        raise
                    if self._learn(error):
                        break
                if not self._frames:
                    return result
            else:
                if self._choosable is None:
                    raise ValueBranch(self._place)
                self.choices.append(next(self._given, True))
                self._outcomes[self._choosable] = self.choices[-1]

    def outcome(self, is_measured: bool = False) -> bool:
        """The answer to the test of values, or of a measured size, that the module is making."""
        frames = [*module_frames()]
        quiet = quiet_outcome(next(itertools.filterfalse(in_library, frames), frames[0]))
        if quiet is not None and not is_measured:
            return quiet
        self.expect_no_guess()
        self._count += 1
        stack = tuple((frame.f_code, frame.f_lasti) for frame in frames)
        if (known := self._outcomes.get(stack, self._outcomes.get(self._count))) is not None:
            return known
        self._frames, self._stack, self._place = {frame: frame.f_lineno for frame in frames}, stack, current_place()
        self._choosable = self._count if is_measured else None
        for kind in (FakeTensor, torch.SymInt, torch.SymFloat):  # the exception's message may show values
            self._patches.enter_context(mock.patch.object(kind, "__format__", lambda *_: "?"))
        return self._guess

    @property
    def is_guessing(self) -> bool:
        """Whether an outcome is being tried, so that an exception is expected."""
        return bool(self._frames)

    def expect_no_guess(self) -> None:
        """Ends a trace that reaches another test after a guess, which then was not sure to raise an exception."""
        if self._frames:
            raise ValueBranch(self._place)

    def _learn(self, error: Exception) -> bool:
        """Notes the other outcome, and says so, if the guess led the test's function or a caller to a `raise`."""
        last = error.__traceback__
        while last and last.tb_next:
            last = last.tb_next
        assert last
        frame = last.tb_frame
        if frame not in self._frames or dis.opname[frame.f_code.co_code[last.tb_lasti]] != "RAISE_VARARGS":
            return False
        is_assert = isinstance(error, AssertionError) and last.tb_lineno == self._frames[frame]
        self._outcomes[self._stack if is_assert else self._count] = not self._guess
        return True
