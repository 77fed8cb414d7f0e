"""The counts of every push that a stream can make, as tables by position.

Each count is the difference of two marks: one for where a push starts, and one for where it ends. So a row looks up
two entries, however many frames it brings.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cgraph.compiler.ir.sizes import Size, substitute, symbol, symbols, terms
from cgraph.compiler.ir.trees import with_dims
from cgraph.compiler.ir.types import Array
from cgraph.compiler.streams.frame_counts import ENDING, DelayCounts, FrameCounts, Rate
from cgraph.grammar.frozen import frozen

MAX_POSITIONS = 1 << 16


class Positions:
    """The marks of each position at which a stream can stand. A table has a column for each of the `names`.

    A stream's `index` is 0 before its first push, and then one more than its position. Positions repeat, so there are
    only `count` indices. The `end` of a push is the position at which it starts, plus its frames.

    first_steady: the index from which a stream is past its start.
    """

    def __init__(self, counts: FrameCounts) -> None:
        self._counts, limit = counts, counts.warm + counts.period
        self.count, self.first_steady = limit + 1, counts.warm + 1
        marks = [counts.marks(position) for position in (None, *range(limit + 1))]
        self.names = list(marks[0])
        before, after, last = np.array([[*each.values()] for each in marks], np.int64).transpose(2, 0, 1)
        self._before, self._after, self._last = before[:-1], after[1:], last[:-1]

    def pushes(self, frames: int, is_ragged: bool, is_steady: bool = False) -> Envelope:
        """The pushes of so many frames, or if `is_ragged` of up to so many, by any stream or only by steady ones."""
        warm, period = self._counts.warm, self._counts.period
        ends = np.arange(self.count + frames)
        laps = np.maximum(ends - warm, 0) // period
        after = self._after[ends - laps * period] + laps[:, None] * (self._after[-1] - self._after[warm])
        indices = np.arange(self.first_steady if is_steady else 0, self.count)
        lengths = {0, min(1, frames), frames} if is_ragged else {frames}  # what is the same for 0 and 1 always is
        samples = [after[np.maximum(indices - 1, 0) + length] - self._before[indices] for length in lengths]
        return Envelope(self, self._before, after, np.concatenate(samples), ends - laps * period + 1, False)

    def flushes(self) -> Envelope:
        """The flushes. The `end` of one is the stream's index."""
        return Envelope(self, self._before, self._last, self._last - self._before, np.arange(self.count), True)

    def sizes(self, envelope: Envelope) -> dict[str, int]:
        """The padded size for each symbol of the push graph.

        A stage has at least one frame, since shape rules take no empty windows. A delay buffer has the same room in
        every push.
        """
        most, held = (dict(zip(self.names, each.max(0).tolist())) for each in (envelope.samples, -self._before))
        sizes = {name: max(count, 1) for name, count in most.items()} | {str(ENDING): int(envelope.is_ending)}
        for number, delay in enumerate(self._counts.delay_buffers):
            own = DelayCounts.of(number)
            count = with_dims(delay.target.count, sizes) if delay.target else 1
            sizes |= dict.fromkeys(map(str, (own.held, own.kept)), held[str(own.held)])
            sizes[str(own.length)] = with_dims((count - 1) * delay.tap.stride + delay.tap.reach, sizes)
        return sizes

    def in_marks(self, size: Size, is_ending: bool) -> Size:
        """A size of the push graph in terms of the `names`. `skip` then has a sign, and so needs no `lead`."""
        known: dict[str, Size] = {str(ENDING): int(is_ending)}
        for name in symbols(size):
            number, _, field = name.removeprefix("#").partition(".")
            if field == "lead":
                known[name] = 0
            elif field == "length" and (delay := self._counts.delay_buffers[int(number)]).target:
                known[name] = (delay.target.count - 1) * delay.tap.stride + delay.tap.reach
        return substitute(size, known)


class Count(NamedTuple):
    """A number of frames: a part that is the `same` in every push, plus the named counts times their `weights`."""

    same: int
    weights: tuple[int, ...]


@frozen(eq=False)
class Envelope:
    """A kind of push, which one graph serves.

    before, after: the marks by index, and by end.
    samples: the counts of enough of its pushes to show which vary, and how large they get.
    following: for each end, the stream's next index.
    is_ending: whether it is the flush.
    """

    positions: Positions
    before: Array
    after: Array
    samples: Array
    following: Array
    is_ending: bool

    @property
    def frames(self) -> tuple[int, ...]:
        """The most frames that each stage gives."""
        names, most = self.positions.names, self.samples.max(0).tolist()
        return tuple(count for name, count in zip(names, most) if "." not in name)

    def count(self, size: Size) -> Count | None:
        """A size of the push graph as a `Count`, if it is one. The other dimensions have to be fixed."""
        names, first = self.positions.names, self.samples[0].tolist()
        size = self.positions.in_marks(size, self.is_ending)
        columns = {name: names.index(name) for name in symbols(size) if name in names}
        steady = {name: first[k] for name, k in columns.items() if not np.ptp(self.samples[:, k])}
        size, weights = substitute(size, steady), np.zeros(len(names), np.int64)
        for monomial, factor in terms(size):
            if len(monomial) == 1 and (name := monomial[0].text) in columns:
                weights[columns[name]], size = factor, size - factor * symbol(name)
        if not isinstance(size, int):
            return None
        values = self.samples @ weights
        return Count(size, (*weights.tolist(),)) if np.ptp(values) else Count(size + int(values[0]), (0,) * len(names))

    def marks(self, counts: Sequence[Count]) -> tuple[Array, Array]:
        """Tables by index and by end, with a column for each count. It is the second less the first."""
        weights = np.array([count.weights for count in counts], np.int64).reshape(-1, len(self.positions.names)).T
        return self.before @ weights, self.after @ weights + np.array([count.same for count in counts], np.int64)


FRAMES = str(Rate().count)
"""The name of the count of frames that a push brings."""
