"""Counts frames: how many of each tensor a push can compute, and which ones must be kept for later pushes.

The push graph has a symbol for each count, so it is lowered once, and planned for each pattern of counts.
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

_FAR = 1 << 40  # a position later than any that a stream reaches
_NEVER = 1 << 128  # stands for infinity
_MAX_SAMPLES = 1 << 12


@dataclass(frozen=True)
class Rate:
    """Which frames a tensor has in each push: `scale` of them for each frame of a stage.

    Tensors of equal rates are in step, and can be combined without delaying either. `stage` is an index into
    `PushGraph.stages`; stage 0 is the streamed dimension itself.
    """

    stage: int = 0
    scale: Size = 1

    @property
    def count(self) -> Size:
        """The symbolic number of frames in one push."""
        return symbol(f"#{self.stage}") * self.scale


@dataclass(frozen=True)
class Tap:
    """A sliding window through which a stage reads earlier frames.

    The stage's frame `k` reads `reach` frames of the `source`, from `k * stride - before` on. `before` may depend on
    the length of a short stream. The stage's needs then hold it back until `before` has settled.
    """

    source: Rate
    reach: Size = 1
    stride: Size = 1
    before: Size = 0


@dataclass(frozen=True)
class Need:
    """A condition for a stage to start: at least this many `frames` of the `source` are ready."""

    source: Rate
    frames: Size


@dataclass(frozen=True)
class Stage:
    """A point of the graph at which frames become ready, and the rule that says how many are.

    total: how many frames it has in a whole run. It never gives more than a stream that ended now would have.
    taps: the windows that it reads through. A frame is ready once all that it reads has arrived.
    needs: what must have arrived before it gives any frame.
    """

    total: Size
    taps: tuple[Tap, ...] = ()
    needs: tuple[Need, ...] = ()


@dataclass(frozen=True)
class DelayBuffer:
    """State that keeps a tensor's frames from one push to the next, for as long as a window still needs them.

    tap: the window that reads it, whose source is the tensor's rate.
    target: the rate of the frames that the window gives, or `None` if the buffer serves only `last` or `first`.
    last: how many of the latest frames it keeps in any case, as reflected padding at the end needs.
    first: if given, it keeps just this many frames from the start of the stream.
    primed: whether it starts out holding the zero padding, so that early pushes have the same counts as later ones.
    """

    tap: Tap
    target: Rate | None = None
    last: Size = 0
    first: Size | None = None
    primed: bool = False


class DelayCounts(NamedTuple):
    """The symbols that describe one delay buffer in one push.

    Positions count through the frames that were held, and then the new ones.

    held: how many frames it has as the push starts.
    dropped, kept: the position of the first frame that it keeps for the next push, and how many it keeps.
    skip, lead: how far after or before position 0 the tap starts to read. They are two because a symbol is never
        negative. What lies before position 0 is padding.
    length: how many frames the tap reads, with any padding.
    """

    held: Size
    dropped: Size
    kept: Size
    skip: Size
    lead: Size
    length: Size

    @staticmethod
    def of(number: int) -> DelayCounts:
        return DelayCounts(*(symbol(f"#{number}.{name}") for name in DelayCounts._fields))

    @property
    def start(self) -> Size:
        """The position of the first frame that the tap reads."""
        return self.skip - self.lead


class Marks(NamedTuple):
    """What a position adds to a count: less `before` if a push starts there, and `after` if one ends there.

    last: takes the place of `after` for the flush.
    """

    before: int
    after: int
    last: int


ENDING = symbol("#ending")
"""The symbol that is 1 at the flush, and 0 in every push before it."""


class FrameCounts:
    """Gives the push graph's symbols their values for each push, once the other dimensions are known.

    A `position` is the number of input frames pushed so far, or `None` before any push. A `ready` list has the number
    of frames that each stage has given up to some position. From the position `warm` on, the counts repeat every
    `period` input frames.
    """

    def __init__(self, stages: Sequence[Stage], delay_buffers: Sequence[DelayBuffer], dim: str, dims: Dims) -> None:
        self._stages, self.delay_buffers = with_dims((tuple(stages), tuple(delay_buffers)), dims)
        self._dim = dim
        self._totals = [Growth(stage.total, dim) for stage in self._stages]
        self._peak = functools.cache(lambda size: max(Growth(size, dim).values()))
        self._ready = functools.lru_cache(64)(self._count_ready)
        self._slopes: list[Fraction] = []  # each stage's frames per input frame, in the long run
        for stage, total in zip(self._stages, self._totals):
            fed = (self._slopes[tap.source.stage] * fixed(tap.source.scale) / fixed(tap.stride) for tap in stage.taps)
            self._slopes.append(next(fed, total.slope))
        self.period = math.lcm(*(total.period for total in self._totals), *(r.denominator for r in self._slopes))
        self._eventual = self._ready(_FAR)
        warm = max(self._first(self._is_warm), *(total.horizon for total in self._totals))
        # Pushes do not repeat if frames pile up.
        self.warm = warm if self._backlog(warm) == self._backlog(warm + _FAR * self.period) else _NEVER

    def repeated(self, position: int | None) -> int | None:
        """The earliest position from which pushes have the same counts as they do from this one."""
        if position is None or position < self.warm:
            return position
        return self.warm + (position - self.warm) % self.period

    def counts(self, position: int | None, frames: int, ending: bool) -> dict[str, int]:
        """The value of each symbol for a push of this many input frames, or for the flush if `ending`."""
        end = (position or 0) + frames
        before = [0] * len(self._stages) if position is None else self._ready(position)
        after = [total.at(end) for total in self._totals] if ending else self._ready(end)
        counts = {str(Rate(k).count): new - old for k, (old, new) in enumerate(zip(before, after))}
        for number, delay in enumerate(self.delay_buffers):
            start, stop = self._held(delay, before)
            next_start, next_stop = self._held(delay, after)
            first = length = 0
            if delay.target and (count := _frames(delay.target, after) - _frames(delay.target, before)):
                first = self._next_read(delay, before, end) - start
                length = fixed((count - 1) * delay.tap.stride + delay.tap.reach)
            held, dropped = stop - start, next_start - start
            kept = 0 if ending else next_stop - next_start
            counts |= zip(
                map(str, DelayCounts.of(number)), (held, dropped, kept, max(first, 0), max(-first, 0), length)
            )
        assert min(counts.values()) >= 0, "a stream has given frames that its whole run does not have"
        return counts | {str(ENDING): int(ending)}

    def marks(self, position: int | None) -> dict[str, Marks]:
        """The marks of a position, from which `counts` follow by subtraction.

        They leave out `length`, and `lead`, for which `skip` goes below 0. A push that reads nothing may skip any.
        """
        now = position or 0
        ready = [0] * len(self._stages) if position is None else self._ready(now)
        totals = (total.at(now) for total in self._totals)
        marks = {str(Rate(k).count): Marks(count, count, total) for k, (count, total) in enumerate(zip(ready, totals))}
        for number, delay in enumerate(self.delay_buffers):
            own, (start, stop) = DelayCounts.of(number), self._held(delay, ready)
            read = _frames(delay.target, ready) * fixed(delay.tap.stride) if delay.target else start
            padding = evaluate(delay.tap.before, {self._dim: now})
            marks[str(own.held)], marks[str(own.kept)] = Marks(start - stop, 0, 0), Marks(0, stop - start, 0)
            marks[str(own.dropped)] = Marks(start, start, start)
            marks[str(own.skip)] = Marks(start - read, -padding, -padding)
        return marks

    def latency(self, rates: Sequence[Rate]) -> int:
        """The most input frames that an output frame waits for, after the one at which it starts."""
        stages = [k for k, slope in enumerate(self._slopes) if slope and self._eventual[k]]
        starts = [self._first(lambda ready, k=k: ready[k] > 0) for k in stages]  # type: ignore[misc]
        steady = max(starts)
        positions = [*(max(t - 1, 0) for t in starts), *range(steady, steady + min(self.period, _MAX_SAMPLES))]
        wanted = {rate.stage for rate in rates}.intersection(stages)
        waiting = ((t, k) for t in positions for k in wanted if self._ready(t)[k] < self._eventual[k])
        return max([0, *(t - self._ready(t)[k] // self._slopes[k] for t, k in waiting)])

    def _count_ready(self, position: int) -> list[int]:
        """How many frames each stage has given by this position."""
        ready: list[int] = []
        now = {self._dim: position}
        for stage, total in zip(self._stages, self._totals):
            fed = (evaluate((_frames(t.source, ready) + t.before - t.reach) // t.stride + 1, now) for t in stage.taps)
            waits = any(_frames(need.source, ready) < evaluate(need.frames, now) for need in stage.needs)
            ready.append(0 if waits else max(min([total.at(position), *fed]), 0))
        return ready

    def _next_read(self, delay: DelayBuffer, ready: Sequence[int], position: int) -> int:
        """The first source frame that the target's next frame reads, or `_NEVER` if it will read no more."""
        if not delay.target:
            return _NEVER
        total = self._totals[delay.target.stage]
        if not total.slope and ready[delay.target.stage] == self._peak(total.size):
            return _NEVER
        return evaluate(_frames(delay.target, ready) * delay.tap.stride - delay.tap.before, {self._dim: position})

    def _held(self, delay: DelayBuffer, ready: Sequence[int]) -> tuple[int, int]:
        """The start and the stop of the source frames that a delay buffer holds. Padding is below 0."""
        frames = _frames(delay.tap.source, ready)
        if delay.first is not None:
            return 0, min(frames, self._peak(delay.first))
        if delay.target and not ready[delay.target.stage] and not isinstance(delay.tap.before, int):
            return 0, frames  # where the first read falls is not known yet
        start = min(self._next_read(delay, ready, ready[0]), frames - self._peak(delay.last))
        return start if delay.primed else max(start, 0), frames

    def _backlog(self, position: int) -> list[int]:
        """How many frames each delay buffer holds at this position."""
        return [
            stop - start for start, stop in (self._held(delay, self._ready(position)) for delay in self.delay_buffers)
        ]

    def _is_warm(self, ready: Sequence[int]) -> bool:
        """Whether every stage has started, or stopped for good, and the stream's start is out of every window."""
        for total, count, eventual in zip(self._totals, ready, self._eventual):
            if not (count > 0 if total.slope else count == eventual):
                return False
        return all(self._is_past_start(delay, ready) for delay in self.delay_buffers)

    def _is_past_start(self, delay: DelayBuffer, ready: Sequence[int]) -> bool:
        """Whether the start of the stream no longer shows in a delay buffer's counts."""
        source = delay.tap.source
        if not (self._totals[source.stage].slope and source.scale):
            return True
        start, stop = self._held(delay, ready)
        if delay.first is not None:
            return stop == self._peak(delay.first)
        return delay.primed or start > 0

    def _first(self, is_true: Callable[[Sequence[int]], bool]) -> int:
        """The least position from which a test of the ready counts is true."""
        bound = 1
        while bound < _FAR and not is_true(self._ready(bound)):
            bound *= 2
        return bisect.bisect_left(range(bound), True, key=lambda position: is_true(self._ready(position)))


def _frames(rate: Rate, ready: Sequence[int]) -> int:
    """How many frames a tensor of this rate has had so far."""
    return ready[rate.stage] * fixed(rate.scale)
