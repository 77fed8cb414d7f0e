"""Counts frames: how many of each tensor a push can compute, and which ones must be held for later pushes.

A step's graph has a symbol for each count, so it is lowered once, and planned for each pattern of counts.
"""

from __future__ import annotations

import bisect
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

from cgraph.compiler.ir.growth import Growth
from cgraph.compiler.ir.sizes import Dims, Size, evaluate, fixed, symbol
from cgraph.compiler.ir.trees import with_dims

_FAR, _NEVER, _MAX_SAMPLES = 1 << 40, 1 << 128, 1 << 12


@dataclass(frozen=True)
class Rate:
    """Frames that come `scale` at a time with those of a stage. Stage 0 is the streamed dimension itself."""

    stage: int = 0
    scale: Size = 1

    @property
    def count(self) -> Size:
        """In one push."""
        return symbol(f"#{self.stage}") * self.scale


@dataclass(frozen=True)
class Tap:
    """Frame `k` reads `reach` frames of the `source`, from `k * stride - before` on.

    `before` may depend on the length of a short stream. The stage's needs then wait until it has settled.
    """

    source: Rate
    reach: Size = 1
    stride: Size = 1
    before: Size = 0


@dataclass(frozen=True)
class Need:
    source: Rate
    frames: Size


@dataclass(frozen=True)
class Stage:
    """It gives frames as its `taps` allow, once its `needs` are met, up to the `total` of a stream that ended now."""

    total: Size
    taps: tuple[Tap, ...] = ()
    needs: tuple[Need, ...] = ()


@dataclass(frozen=True)
class DelayBuffer:
    """Keeps the frames that a tap has yet to read for its `target`, and the `last` ones. Or else just the `first`.

    A `primed` hold starts with the zeros that pad the stream, so early pushes have the same counts as later ones.
    """

    tap: Tap
    target: Rate | None = None
    last: Size = 0
    first: Size | None = None
    primed: bool = False


class Counts(NamedTuple):
    """A hold's symbols. Positions count through the frames that were `held`, and then the new ones."""

    held: Size
    dropped: Size
    kept: Size
    skip: Size
    lead: Size
    length: Size

    @staticmethod
    def of(number: int) -> Counts:
        return Counts(*(symbol(f"#{number}.{name}") for name in Counts._fields))

    @property
    def start(self) -> Size:
        """Of the `length` frames that the tap reads."""
        return self.skip - self.lead


ENDING = symbol("#ending")
"""1 at the flush, and 0 before."""


class FrameCounts:
    """Once the other dimensions are known. A `position` counts the frames pushed, and is `None` before any push."""

    def __init__(self, stages: Sequence[Stage], holds: Sequence[DelayBuffer], name: str, dims: Dims) -> None:
        self._stages, self._holds = with_dims((tuple(stages), tuple(holds)), dims)
        self._name, self._totals = name, [Growth(stage.total, name) for stage in self._stages]
        self._peak = functools.cache(lambda size: max(Growth(size, name).values()))
        self._ready = functools.lru_cache(64)(self._count_ready)
        self._rates: list[Fraction] = []
        for stage, total in zip(self._stages, self._totals):
            fed = (self._rates[tap.source.stage] * fixed(tap.source.scale) / fixed(tap.stride) for tap in stage.taps)
            self._rates.append(next(fed, total.rate))
        self.period = math.lcm(*(total.period for total in self._totals), *(r.denominator for r in self._rates))
        self._eventual = self._ready(_FAR)
        warm = max(self._first(self._is_warm), *(total.horizon for total in self._totals))
        # Pushes do not repeat if frames pile up.
        self.warm = warm if self._backlog(warm) == self._backlog(warm + _FAR * self.period) else _NEVER

    def repeated(self, position: int | None) -> int | None:
        """The earliest position from which pushes go as they do from this one."""
        return (
            position if position is None or position < self.warm else self.warm + (position - self.warm) % self.period
        )

    def counts(self, position: int | None, frames: int, ending: bool) -> dict[str, int]:
        """The symbols of a push."""
        end = (position or 0) + frames
        before = [0] * len(self._stages) if position is None else self._ready(position)
        after = [total.at(end) for total in self._totals] if ending else self._ready(end)
        counts = {str(Rate(k).count): new - old for k, (old, new) in enumerate(zip(before, after))}
        for number, hold in enumerate(self._holds):
            (start, stop), (next_start, next_stop) = self._held(hold, before), self._held(hold, after)
            first, length, tap = 0, 0, hold.tap
            if hold.target and (count := _frames(hold.target, after) - _frames(hold.target, before)):
                first, length = self._next_read(hold, before, end) - start, fixed((count - 1) * tap.stride + tap.reach)
            values = stop - start, next_start - start, (next_stop - next_start) * (not ending)
            counts |= zip(map(str, Counts.of(number)), (*values, max(first, 0), max(-first, 0), length))
        assert min(counts.values()) >= 0, "a stream has given frames that its whole run does not have"
        return counts | {str(ENDING): int(ending)}

    def latency(self, rates: Sequence[Rate]) -> int:
        """The most input frames that come after the one where an output frame starts, before that is given."""
        stages = [k for k, rate in enumerate(self._rates) if rate and self._eventual[k]]
        starts = [self._first(lambda ready, k=k: ready[k] > 0) for k in stages]  # type: ignore[misc]
        steady = max(starts)
        positions = [*(max(t - 1, 0) for t in starts), *range(steady, steady + min(self.period, _MAX_SAMPLES))]
        wanted = {rate.stage for rate in rates}.intersection(stages)
        waiting = ((t, k) for t in positions for k in wanted if self._ready(t)[k] < self._eventual[k])
        return max([0, *(t - self._ready(t)[k] // self._rates[k] for t, k in waiting)])

    def _count_ready(self, position: int) -> list[int]:
        ready, now = list[int](), {self._name: position}
        for stage, total in zip(self._stages, self._totals):
            fed = (evaluate((_frames(t.source, ready) + t.before - t.reach) // t.stride + 1, now) for t in stage.taps)
            waits = any(_frames(need.source, ready) < evaluate(need.frames, now) for need in stage.needs)
            ready.append(0 if waits else max(min([total.at(position), *fed]), 0))
        return ready

    def _next_read(self, hold: DelayBuffer, ready: Sequence[int], position: int) -> int:
        if not hold.target:
            return _NEVER
        total = self._totals[hold.target.stage]
        if not total.rate and ready[hold.target.stage] == self._peak(total.size):
            return _NEVER
        return evaluate(_frames(hold.target, ready) * hold.tap.stride - hold.tap.before, {self._name: position})

    def _held(self, hold: DelayBuffer, ready: Sequence[int]) -> tuple[int, int]:
        frames = _frames(hold.tap.source, ready)
        if hold.first is not None:
            return 0, min(frames, self._peak(hold.first))
        if hold.target and not ready[hold.target.stage] and not isinstance(hold.tap.before, int):
            return 0, frames  # where the first read falls is not known yet
        start = min(self._next_read(hold, ready, ready[0]), frames - self._peak(hold.last))
        return start if hold.primed else max(start, 0), frames

    def _backlog(self, position: int) -> list[int]:
        return [stop - start for start, stop in (self._held(hold, self._ready(position)) for hold in self._holds)]

    def _is_warm(self, ready: Sequence[int]) -> bool:
        """Whether every stage flows or has stopped for good, and the start of the stream is out of every window."""
        flows = [bool(total.rate) for total in self._totals]
        stages = zip(ready, flows, self._eventual)
        return all(count > 0 if flowing else count == eventual for count, flowing, eventual in stages) and all(
            hold.primed or self._held(hold, ready)[0] > 0
            if hold.first is None
            else self._held(hold, ready)[1] == self._peak(hold.first)
            for hold in self._holds
            if flows[hold.tap.source.stage] and hold.tap.source.scale
        )

    def _first(self, holds: Callable[[Sequence[int]], bool]) -> int:
        """The least position from which something `holds` of the frames that are ready."""
        bound = 1
        while bound < _FAR and not holds(self._ready(bound)):
            bound *= 2
        return bisect.bisect_left(range(bound), True, key=lambda position: holds(self._ready(position)))


def _frames(rate: Rate, ready: Sequence[int]) -> int:
    return ready[rate.stage] * fixed(rate.scale)
