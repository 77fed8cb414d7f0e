"""The executables of one program, by shape, and the rule for when a shape deserves its best plans."""

from dataclasses import dataclass

from cgraph.compiler.ir.sizes import Dims
from cgraph.runtime.caches.memory import Lru
from cgraph.runtime.cuda.device.capture import capturing_stream, relaxed, release_unused
from cgraph.runtime.cuda.executable import Executable
from cgraph.runtime.cuda.planner import Planner
from cgraph.runtime.cuda.plans.plan import Barred
from cgraph.runtime.errors import DeviceError

_MAX_SHAPES = 256
_PROVISIONAL_CALLS = 128  # so under one call in a hundred waits for planning


@dataclass
class _Shape:
    """A shape's executable, and how many calls it has served while it was provisional."""

    executable: Executable
    calls: int = 0


class Shapes:
    """Plans each shape when it is first met, and keeps the executables of the most recent.

    Most shapes of real traffic seldom come again, so a new one is planned in a hurry. It gets its best plans once it is
    called twice in a row, or often.
    """

    def __init__(self, planner: Planner) -> None:
        self._planner = planner
        self._known: Lru[_Shape] = Lru(_MAX_SHAPES)
        self._last: tuple[Dims, Barred, _Shape] | None = None

    def executable(self, dims: Dims, barred: Barred = (), hurried: bool = False) -> Executable:
        """The executable for a shape. It may be provisional only if the caller is `hurried`."""
        last = self._last
        if last and (last[0] is dims or last[0] == dims) and last[1] == barred:
            shape, hurried = last[2], False
        else:
            shape = self._known.get(
                (frozenset(dims.items()), barred), lambda: _Shape(self._plan(dims, barred, hurried))
            )
            self._last = dims, barred, shape
        if shape.executable.provisional:
            shape.calls += 1
            if not (hurried and shape.calls < _PROVISIONAL_CALLS) and not capturing_stream(self._planner.gpu):
                shape.executable = self._plan(dims, barred, hurried=False)
        return shape.executable

    def clear(self) -> None:
        self._known.clear()
        self._last = None

    def _plan(self, dims: Dims, barred: Barred, hurried: bool) -> Executable:
        """Build an executable. During a caller's capture, only a program with no choice to make can be planned."""
        if not capturing_stream(self._planner.gpu):
            release_unused()
            return self._planner.executable(dims, barred, hurried=hurried)
        if self._planner.has_choices:
            raise DeviceError("call the model once at this shape first: it cannot be planned in a CUDA graph's capture")
        return relaxed(self._planner.executable, dims, barred, False)
