"""Refuses a program in which padding could change a row by way of a tensor that has no mark.

Padding lies along each axis that comes to be marked, from the input on, and along any other of the same dimension.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from cgraph.compiler.ir.graph import Graph, Input, Node, Value
from cgraph.compiler.ir.sizes import Size, is_ragged, minimum, padded, ragged_symbols, symbols
from cgraph.compiler.lengths.formulas import formula
from cgraph.compiler.lengths.tracks import LENGTH, Track, along, is_move, reshaped, sizes_read
from cgraph.compiler.ops.normalization import TrainingBatchNorm
from cgraph.compiler.ops.sequences import LengthsOf, Pack, Unpack, WithLengths
from cgraph.compiler.ops.shape import Reshape
from cgraph.compiler.recurrence.along_time import AlongTime
from cgraph.grammar.diagnostics import Code, Mistake
from cgraph.grammar.frozen import frozen


@frozen
class _Leak:
    """A way in which a value would be wrong, if some axis turns out to have padding.

    origin: that axis, as one of a track's `origins`.
    batch: if given, the leak comes from mixing or moving the rows along this origin, and counts only if that is a
        batch.
    if_empty: whether only the first element is read, so that only an empty row goes wrong. A marked tensor does not
        show that.
    """

    origin: str
    batch: str | None = None
    if_empty: bool = False


_Leaks = Mapping[_Leak, Node]
"""Leaks, each with the operation that is to blame for it."""


def expect_no_leaks(graph: Graph) -> None:
    """Raises a located `Mistake` if padding could change a row of some output."""
    if any(isinstance(node.op, WithLengths | Unpack) for node in graph):
        _Follower(graph).run()


class _Follower:
    """Follows every axis of every input, since only a later mark tells which of them have padding."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._tracks: dict[Value, list[Track]] = {}
        self._leaks: dict[Value, _Leaks] = {}
        self._padded: set[str] = set()  # the origins that turn out to have padding
        self._batches: set[str] = set()  # the origins that turn out to be a batch
        self._marked: set[tuple[Size, Size]] = set()  # `whole` and `clean` of the tracks that were cut and then marked
        given = [op.lengths for op in (node.op for node in graph) if isinstance(op, WithLengths | Unpack)]
        self._rows = {lengths.shape[0] for lengths in given}
        # Lengths say what is padding, so they may come from all of it, as the sum of a mask does.
        sources = map(Value, graph.needed_for(given))
        self._counts = {value for value in sources if value.rank == 1 and value.shape[0] in self._rows}
        moves = (value.node.op for value in self._counts if not isinstance(value.node.op, Reshape))
        self._lengths_move = any(map(is_move, moves))

    def run(self) -> None:
        for node in self._graph:
            self._visit(node)
        with_padding = self._padded - self._batches
        for name, value in self._graph.outputs.items():
            spoilt = (track for track in self._tracks[value] if not track.covers(track.whole))
            for leak, culprit in {**self._leaks[value], **_blamed(spoilt, value.node)}.items():
                if leak.origin in with_padding and leak.batch in (None, *self._batches):
                    raise _refusal(leak, culprit, name)

    def _visit(self, node: Node) -> None:
        """Works out the tracks and the leaks of a node's results from those of its operands."""
        op, result = node.op, Value(node)
        leaks = {_Leak(name): node for name in sizes_read(op)}
        tracks: list[Track] = []
        of_states: dict[_Leak, Node] = {}  # leaks into a recurrent layer's final states alone
        for position, operand in enumerate(op.operands if not isinstance(op, LengthsOf | Unpack) else ()):
            for track in self._tracks[operand] if not isinstance(op, Pack) else ():
                kept, reads_padding, works_along = _followed(node, position, track)
                if kept and not is_ragged(size := result.shape[kept.axis]):
                    tracks.append(kept)
                elif kept and padded(size) == operand.shape[track.axis] and not self._meets_mark(node, kept):
                    leaks |= _blamed([kept], node)
                if reads_padding:
                    leaks |= {_Leak(origin, if_empty=track.is_first_element): node for origin in track.origins}
                if works_along and not (is_move(op) and self._lengths_move):
                    others = (origin for each in self._tracks[operand] if each != track for origin in each.origins)
                    leaks |= {_Leak(other, batch): node for other in others for batch in track.origins}
                if works_along and isinstance(op, AlongTime) and not op.lengths:
                    of_states |= {_Leak(origin): node for origin in track.origins}
        for operand in op.operands if not isinstance(op, LengthsOf) else ():
            leaks |= self._leaks[operand]  # the first to let padding in stays to blame
        if isinstance(op, WithLengths | Unpack) and is_ragged(op.size):
            self._padded |= symbols(padded(op.size))
            batch = op.batch_dim if isinstance(op, WithLengths) else 1
            # One frame that is picked from a sequence leaves its track on the next axis, which may be the batch.
            on_batch = (t for t in tracks if t.axis == batch and not t.is_one_element)
            self._batches |= symbols(result.shape[batch]).union(*(track.origins for track in on_batch))
        if any(map(is_ragged, result.shape)):
            leaks = {leak: culprit for leak, culprit in leaks.items() if not leak.if_empty}
        count = op.sequence_results if isinstance(op, AlongTime) else 1
        self._record(result, tracks, leaks)
        for sequence in node.results[1:count]:
            self._record(sequence, [track for track in tracks if track.axis < 2], leaks)
        for state in node.results[count:]:  # a recurrent layer's states have its batch on axis 1
            rows = [replace(t, axis=1) for t in tracks if isinstance(op, AlongTime) and t.axis == op.time_major[1]]
            self._record(state, rows, of_states | leaks)

    def _meets_mark(self, node: Node, track: Track) -> bool:
        """Notes that the track has padding, and says whether all that the mark calls real is free of it."""
        op = node.op
        extent = track.whole, track.clean
        if track.outer == 1 and (isinstance(op, WithLengths) or track.has_rows):
            self._padded |= track.origins
        if not isinstance(op, WithLengths):
            size = node.types[0].shape[track.axis]
            own = [name for name, bound in ragged_symbols(size).items() if bound == track.full]
            if own and track.outer == 1:
                return extent in self._marked or any(track.covers(size, name) for name in own)
            return extent in self._marked or track.covers(track.whole)
        if track.outer != 1 or extent == (LENGTH, LENGTH):
            return track.outer == 1
        self._marked.add(extent)
        # Lengths that are given as they are may count the input's elements, or else this tensor's.
        length = formula(self._graph, op.lengths)
        return track.covers(length) and (length != LENGTH or track.clean == LENGTH or track.covers(track.whole))

    def _record(self, value: Value, tracks: Sequence[Track], leaks: _Leaks) -> None:
        self._tracks[value] = _merged([*tracks, *self._new_tracks(value, {track.axis for track in tracks})])
        self._leaks[value] = {} if value in self._counts else leaks

    def _new_tracks(self, value: Value, taken: set[int]) -> Iterator[Track]:
        """The tracks that start at a value: an input's axes, and any axis that is made to the size of a dimension."""
        op = value.node.op
        has_rows = not self._rows.isdisjoint(value.shape)
        for axis, size in enumerate(value.shape):
            origins = frozenset(symbols(size))
            if not origins and isinstance(op, Input) and size not in (0, 1):
                origins = frozenset({f"{op.label} {axis}"})
            if origins and axis not in taken and not is_ragged(size):
                yield Track(axis, origins, size, has_rows and isinstance(op, Input))


def _followed(node: Node, position: int, track: Track) -> tuple[Track | None, bool, bool]:
    """Where the track goes, whether any element may come to depend on its padding, and whether it is worked along."""
    op, operand = node.op, node.op.operands[position]
    if isinstance(op, WithLengths):
        return None if position else track, False, False
    if isinstance(op, TrainingBatchNorm) and not position and track.axis != op.dim:
        return track, True, False
    if isinstance(op, Reshape):
        kept = reshaped(track, operand.shape, op.shape)
        return kept, kept is None, False
    if (axis := node.op.mapped_axis(position, track.axis)) is None:
        return *along(node, position, track), True
    is_stretched = operand.shape[track.axis] == 1 != node.types[0].shape[axis]
    if is_stretched:
        return None, True, True
    return replace(track, axis=axis), False, False


def _merged(tracks: Iterable[Track]) -> list[Track]:
    """One track for each axis and origin. Where branches meet, the one that padding has got furthest into counts."""
    found: dict[object, Track] = {}
    for track in tracks:
        other = found.setdefault(key := (track.axis, track.origins, track.outer), track)
        if (clean := minimum(track.clean, other.clean)) != other.clean:
            found[key] = replace(track, clean=clean)
    return [*found.values()]


def _blamed(tracks: Iterable[Track], node: Node) -> dict[_Leak, Node]:
    """A leak for each origin of these tracks, blamed on the operation that spoilt the track, or else on `node`."""
    return {_Leak(origin): track.changed_by or node for track in tracks for origin in track.origins}


def _refusal(leak: _Leak, culprit: Node, output: str) -> Mistake:
    how = "mixes rows that have no mark" if leak.batch else "works along an axis that has padding but no mark"
    what = "this operation" if is_move(culprit.op) else f"`{culprit.op.name}`"
    message = f"{what} {how}, so padding could change a row of `{output}`"
    help = "use `with_lengths` on the inputs, before any other work, and `lengths_of` for a row's length"
    note = "a program that is meant to read its padding can leave out the mark, and give its layers `lengths=`"
    return Mistake(Code.LENGTHS, message, help, culprit.span, notes=[note])
