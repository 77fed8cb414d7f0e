"""Checks a call's lengths on the host, and finds the dimensions that they measure."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from cgraph.compiler.ir.branches import has_branches, reaches
from cgraph.compiler.ir.graph import Graph, Input, Node, Value, Weight
from cgraph.compiler.ir.interpreter import Routine, rounded
from cgraph.compiler.ir.sizes import Dims, Size, substitute, symbols
from cgraph.compiler.ir.trees import with_dims
from cgraph.compiler.ir.types import Array
from cgraph.compiler.lengths.checks import Checks, Demand, Reading
from cgraph.compiler.passes.widening import widen_halves
from cgraph.grammar.text import Source
from cgraph.runtime.constants import on_numpy
from cgraph.runtime.inputs.binding import checked_dims, located, on_host, where
from cgraph.runtime.inputs.predicates import PredicateReader

_REMEMBERED_SHAPES, _REMEMBERED_ROWS, _REMEMBERED_ROUTINES = 1 << 10, 1 << 14, 1 << 6
_REMEMBERED_CALLS, _REMEMBERED_BYTES = 1 << 10, 1 << 12  # the bytes are those of one call's lengths


class LengthReader:
    """Makes a program's `Checks` for each call, before anything runs.

    Lengths that the program computes are computed here too, by NumPy, so that no kernel runs on wrong ones. `sources`
    has the nodes that compute each reading's lengths. Unless it `has_work`, `read` only gives back its dimensions.
    """

    def __init__(self, graph: Graph, checks: Checks, weights: Mapping[str, Array], source: Source) -> None:
        self._graph, self._weights, self._source = graph, weights, source
        self._has_demands = bool(checks.demands)
        self._positions = {value.node: position for position, value in enumerate(graph.inputs.values())}
        part = widen_halves(graph.part_for([reading.lengths for reading in checks.readings]), fused=False)
        self._lengths = dict(zip(checks.readings, part.outputs.values()))
        self.sources = {reading: part.needed_for([lengths]) for reading, lengths in self._lengths.items()}
        self._reach = reaches(graph, on_host=True) if has_branches(graph) else {}
        self._predicates = PredicateReader(graph, self._reach, source) if self._reach else None
        self.has_work = bool(self.sources or self._predicates)
        self._limits = functools.lru_cache(_REMEMBERED_SHAPES)(_limits)
        self._routine = functools.lru_cache(_REMEMBERED_ROUTINES)(_routine)
        self._first_unmet = functools.lru_cache(_REMEMBERED_ROWS)(functools.partial(_first_unmet, checks.demands))
        self._checked = functools.lru_cache(_REMEMBERED_SHAPES)(functools.partial(checked_dims, graph, source))
        # If the checks always read the same vectors, a call with the same values need not be checked again.
        needed = set(part.needed_for(part.outputs.values()))
        read = {name: value for name, value in part.inputs.items() if value.node in needed}
        vectors = {} if self._reach or any(value.rank != 1 for value in read.values()) else read
        self._vectors = [(self._positions[value.node], name, value.dtype) for name, value in vectors.items()]
        self._passed: dict[Hashable, Dims] = {}

    def read(self, inputs: Sequence[Any], dims: Dims) -> Dims:
        """Checks the lengths, and gives `dims` with the dimensions that they, and any predicates, measure.

        A check that needs a missing dimension is left out.
        """
        if not self._vectors:
            return self._read(inputs, dims)
        contents = [on_host(name, inputs[place], dtype).tobytes() for place, name, dtype in self._vectors]
        if (found := self._passed.get(key := (*dims.items(), *contents))) is None:
            copies = list(inputs)
            for (place, _, dtype), data in zip(self._vectors, contents):
                copies[place] = np.frombuffer(data, dtype.numpy)
            found = self._read(copies, dims)
            if len(self._passed) >= _REMEMBERED_CALLS:
                self._passed.clear()  # most lengths never come again, so keeping an order of use would not pay
            if sum(map(len, contents)) <= _REMEMBERED_BYTES:
                self._passed[key] = found
        return found

    def _read(self, inputs: Sequence[Any], dims: Dims) -> Dims:
        known: dict[Value, Array] = {}
        rows: dict[str, list[int]] = {}
        if self._predicates:
            dims = self._predicates.read(lambda value, nodes, at: self._compute(value, nodes, inputs, {}, at), dims)
        for reading, nodes in self.sources.items():
            if self._reach and not reading.defines and substitute(self._reach.get(reading.lengths.node, 1), dims) == 0:
                continue
            lengths = self._compute(self._lengths[reading], nodes, inputs, known, dims).tolist()
            self._check(reading, lengths, dims)
            if reading.symbol:
                rows[reading.symbol] = lengths
            if name := reading.longest_name or reading.total_name:
                measured = max([1, *lengths]) if reading.longest_name else sum(lengths)
                dims = self._checked((*dims.items(), (name, measured)))
        for count in sorted({*map(len, rows.values())}) if self._has_demands else ():
            # Batches of different sizes never meet, though a single row broadcasts.
            batch = {name: each * count if len(each) == 1 else each for name, each in rows.items()}
            self._check_rows({name: each for name, each in batch.items() if len(each) == count}, dims)
        return dims

    def _compute(
        self, lengths: Value, nodes: Sequence[Node], inputs: Sequence[Any], known: dict[Value, Array], dims: Dims
    ) -> Array:
        """A tensor of lengths on the host. `known` keeps the values that several readings share."""
        if isinstance(given := lengths.node.op, Input):
            return on_host(given.label, inputs[self._positions[lengths.node]], lengths.dtype)
        for value, op in ((Value(node), node.op) for node in nodes if Value(node) not in known):
            if isinstance(op, Input):
                known[value] = rounded(on_host(op.label, inputs[self._positions[value.node]], value.dtype), value.dtype)
            elif isinstance(op, Weight):
                known[value] = rounded(self._weights[op.label], value.dtype)
        if lengths not in known:
            left = tuple(node for node in nodes if Value(node) not in known)
            known |= on_numpy(lambda: self._routine(left, lengths, *dims.items())(known))
        return np.asarray(known[lengths])

    def _check(self, reading: Reading, lengths: list[int], dims: Dims) -> None:
        """Raises if a length is negative or too large, or if their sum is wrong."""
        most, total = self._limits(reading, (*dims.items(),))
        if min(lengths, default=0) < 0:
            complaint = f"row {lengths.index(min(lengths))} has the negative length {min(lengths)}"
        elif isinstance(most, int) and max(lengths, default=0) > most:
            complaint = (
                f"row {lengths.index(max(lengths))} has the length {max(lengths)}, but the padded size is {most}"
            )
        elif isinstance(total, int) and sum(lengths) != total:
            complaint = f"the lengths add up to {sum(lengths)}, but the packed data has {total} elements"
        else:
            return
        raise located(self._source, reading.span, complaint)

    def _check_rows(self, rows: Mapping[str, list[int]], dims: Dims) -> None:
        """Raises if some row fails a demand. `rows` has each ragged symbol's value in every row."""
        shared = (*dims.items(),)
        for number, row in enumerate(zip(*rows.values())):
            if demand := self._first_unmet(shared, (*zip(rows, row),)):
                condition = demand.condition
                values = where(symbols(condition.slack), {**dims, **dict(zip(rows, row))})
                raise located(self._source, condition.span, f"in row {number}, {condition.message}{values}")


def _routine(nodes: Sequence[Node], wanted: Value, *dims: tuple[str, int]) -> Routine:
    return Routine(nodes, {wanted}, dict(dims))


def _limits(reading: Reading, dims: tuple[tuple[str, int], ...]) -> tuple[Size | None, Size | None]:
    return with_dims((reading.most, reading.total), dict(dims))


def _first_unmet(demands: Sequence[Demand], *values: tuple[tuple[str, int], ...]) -> Demand | None:
    """The first demand that a row fails and is not excused from. Its `values` come as pairs, to be cached."""
    dims = {name: value for part in values for name, value in part}
    for demand in demands:
        if demand.condition.fails(dims):
            excuse = substitute(demand.excuse, dims)
            if not (isinstance(excuse, int) and excuse < 0):
                return demand
    return None
