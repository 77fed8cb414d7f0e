"""The gradient of a recurrent layer: backpropagation through time.

The forward scan also gives its states and its gates at every step. A scan in reverse then carries the states'
cotangents. With those, the steps no longer depend on one another, so all else is the gradient of one step that is
batched over time. A weight's gradient is thus one large product, with the cotangent that the loop found for its layer.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from cgraph.compiler.batching.batcher import Batcher
from cgraph.compiler.batching.batches import BatchBuilder, Batched, Tensor, unreshaped
from cgraph.compiler.gradients.pullback import Shares, Work, influenced, pullback, rule
from cgraph.compiler.gradients.terms import Term
from cgraph.compiler.ir.cell import Cell, State
from cgraph.compiler.ir.graph import Builder, Graph, Input, Node, Op, Value
from cgraph.compiler.ir.rewrite import Copier, keep
from cgraph.compiler.ir.sizes import Size
from cgraph.compiler.ir.traits import Elementwise, Move
from cgraph.compiler.ir.types import DType, TensorType
from cgraph.compiler.ops.cast import Cast, converted
from cgraph.compiler.ops.normalization import RowNorm
from cgraph.compiler.ops.shape import Reshape
from cgraph.compiler.passes.widening import fragile_states
from cgraph.compiler.recurrence.batched import as_scans
from cgraph.compiler.recurrence.in_f32 import WidenedGraph
from cgraph.compiler.recurrence.recurrent import Recurrent
from cgraph.compiler.recurrence.scan import Scan
from cgraph.grammar.text import Span


def showing(scan: Scan) -> tuple[Scan, dict[Value, int]]:
    """A scan that also gives its gates, and each state as the step begins, and which outputs those are.

    It may be the same one. A half state is given in f32, as it is carried, only if it needs that, since a resident
    kernel of halves reads no f32.
    """
    cell = scan.cell.pruned()
    outputs, places, fragile = [*cell.outputs], {}, {state.before for state in fragile_states(cell)}
    for value in (*(state.before for state in cell.states), *_gates(cell)):
        dtype = value.dtype.compute_type if value in fragile else value.dtype
        places[value] = next((k for k, output in enumerate(outputs) if _shows(output, value, dtype)), len(outputs))
        if places[value] == len(outputs):  # directions are joined along the axis after the batch
            shown = Term(Builder(cell.graph, value.node.span), value).to(dtype)
            outputs.append(shown.reshape((cell.batch, *(value.shape[1:] or (1,)))).value)
    is_same = len(outputs) == len(cell.outputs)
    return scan if is_same else replace(scan, cell=replace(cell, outputs=(*outputs,)).pruned()), places


def _gates(cell: Cell) -> list[Value]:
    """The results of the loop's layers and norms, each with the others that are then added to it.

    Any other term is added again, since it may be an offset so large that the rounded sum would lose the rest.
    """
    loop = cell.stateful()

    def total(value: Value) -> Value:
        match cell.graph.uses(value):
            case [user] if user.op.name == "add" and user.types[0] == value.type and value not in cell.results:
                others = [each.node for each in user.op.operands if each != value]
                if others and _has_weights(others[0].op):
                    return total(Value(user))
        return value

    nodes = (node for node in cell.graph.needed_for(state.after for state in cell.states) if node in loop)
    totals = dict.fromkeys(total(Value(node)) for node in nodes if _has_weights(node.op) and _is_by_row(node, cell))
    return [value for value in totals if cell.graph.users(value)]


def _is_by_row(node: Node, cell: Cell) -> bool:
    return len(node.results) == 1 and node.types[0].shape[:1] == (cell.batch,)


def _shows(output: Value, value: Value, dtype: DType) -> bool:
    """Whether an output is a value in this type, but for its shape."""
    source = output.node.op.input if isinstance(output.node.op, Reshape) else output
    source = source.node.op.input if isinstance(source.node.op, Cast) else source
    return source == value and output.dtype == dtype


def saving_steps(builder: Builder, op: Op, node: Node) -> tuple[Value, ...] | None:
    """The rewrite that has a scan give its states and gates, so that its gradient need not run it again."""
    if not isinstance(op, Scan):
        return None
    results = builder.emit_all(scan := showing(op)[0])
    return *results[: op.sequence_results], *results[scan.sequence_results :]


def as_cells(builder: Builder, op: Op, node: Node) -> tuple[Value, ...] | None:
    """The rewrite that turns built-in recurrent layers into scans, in cells too."""
    if isinstance(op, Scan) and (cell := op.cell.rewritten(as_cells)) is not op.cell:
        return keep(builder.graph, replace(op, cell=cell), node)
    return (*as_scans(builder, op, node.types),) if isinstance(op, Recurrent) else None


@rule(Scan)
def _scan(work: Work, op: Scan, g: Term) -> Shares:
    scan, places = showing(op)
    results = work.node.results if scan is op else work.builder.emit_all(scan)
    for direction in range(op.directions):
        yield from _Direction(work, op, direction, {value: results[k] for value, k in places.items()}).shares()


def _has_weights(op: Op) -> bool:
    return op.is_layer or isinstance(op, RowNorm)


def _new_input(graph: Graph, type: TensorType, span: Span) -> Value:
    return Builder(graph, span).emit(Input(str(len(graph.inputs)), type))


class _Direction:
    """Emits the gradients of one direction of a scan. All sequences here are `[time, batch, ...]`.

    _operands: the layer's operand for each of the cell's inputs but the states.
    _given: the tensor for each of the cell's inputs, which is a sequence if it changes with time.
    _gates: the sequence of each further value that the forward scan has given.
    _seeds: the cell's outputs that have cotangents, with the sequences of those.
    """

    def __init__(self, work: Work, scan: Scan, direction: int, shown: Mapping[Value, Value]) -> None:
        self._work, self._scan, self._direction, cell = work, scan, direction, scan.cell
        self._steps = scan.sequences[0].shape[scan.time_major[0]]
        self._operands = dict(zip((*cell.sequences, *cell.shared), (*scan.sequences, *scan.shared)))
        self._operands |= scan.own_weights(direction)
        self._given = {inner: outer for inner, outer in self._operands.items() if inner not in cell.sequences}
        self._given |= {inner: self._swapped(work[self._operands[inner]]).value for inner in cell.sequences}
        self._gates = {inner: self._own_part(work[each], inner).value for inner, each in shown.items()}
        self._given |= {state.before: self._gates.pop(state.before) for state in cell.states}
        outputs = zip(cell.outputs, work.cotangents)
        self._seeds = [(output, self._real(self._own_part(g, output)).value) for output, g in outputs if g is not None]

    def shares(self) -> Shares:
        scan, cell, work = self._scan, self._scan.cell, self._work
        steps = _AllSteps(cell, self._steps, self._given, self._gates, work.builder)
        loop = _ReverseStep(cell, self._given, self._seeds, steps, work)
        # What the loop may give has a stand-in at first, since only the gradients show which of them are needed.
        stand_ins = {own: steps.new_sequence(own.type) for own in (*loop.carried.values(), *loop.layers.values())}
        seeds = [(steps[output], steps.enter(g)) for output, g in self._seeds]
        seeds += [(steps[state.after], stand_ins[own]) for state, own in loop.carried.items()]
        known = dict(steps.at_layer(product, stand_ins[own]) for product, own in loop.layers.items())
        sources = {steps.inputs[inner]: inner for inner in self._operands if inner.dtype.is_float}
        found = pullback(steps.graph, [*steps.graph], seeds, sources, work.unused, known=known)
        gradients = {inner: found[source] for source, inner in sources.items() if source in found}
        if loop.carried:
            needed = set(steps.graph.needed_for(gradients.values()))
            outputs = [own for own, each in stand_ins.items() if each.node in needed] or [*loop.carried.values()][:1]
            results = self._scan_in_reverse(loop, outputs)
            steps.outside.known |= zip(map(stand_ins.__getitem__, outputs), results)
            for state, first in zip(loop.carried, results[len(outputs) :]):
                if initial := scan.initial[cell.states.index(state)]:
                    yield initial, work[first].padded(0, self._direction, scan.directions - 1 - self._direction)
        for inner, gradient in gradients.items():
            share = work[steps.outside[gradient]]
            yield self._operands[inner], self._swapped(share) if inner in cell.sequences else share

    def _scan_in_reverse(self, loop: "_ReverseStep", outputs: Sequence[Value]) -> tuple[Value, ...]:
        """Gives the sequences of some of the loop's values, and then the cotangent of each initial state."""
        scan, (cell, operands) = self._scan, loop.cell(outputs)
        finals = dict(zip(scan.cell.states, self._work.cotangents[scan.sequence_results :]))
        lasts = tuple(
            None if g is None else g.narrow(0, self._direction, 1).to(own.dtype).value
            for g, own in zip(map(finals.get, loop.carried), loop.carried.values())
        )
        sequences, shared, weights = (
            tuple(operands[each] for each in role) for role in (cell.sequences, cell.shared, cell.weights)
        )
        reverse = not scan.backwards[self._direction]
        return self._work.builder.emit_all(Scan(cell, sequences, shared, weights, lasts, scan.lengths, reverse=reverse))

    def _swapped(self, sequence: Term) -> Term:
        """Takes a sequence from the layer's order of axes to time first, or back."""
        return sequence.permute(self._scan.swapping(sequence.rank))

    def _own_part(self, sequence: Term, inner: Value) -> Term:
        """This direction's part of a result of the layer, which gives `inner` at each step."""
        own = self._swapped(sequence)
        if self._scan.bidirectional:
            own = own.narrow(2, self._direction * (width := own.shape[2] // 2), width)
        return own.reshape((self._steps, *inner.shape))

    def _real(self, g: Term) -> Term:
        """An output's cotangent without the steps past each row's length, where the output is a constant."""
        if not self._scan.lengths:
            return g
        is_real = self._swapped(g.of(self._scan.real_steps(g.builder, self._scan.lengths)))
        return is_real.reshape((*is_real.shape, *[1] * (g.rank - 2))).where(g, 0)


class _AllSteps:
    """A cell's step, batched over time in a `graph` of its own, in the types that a loop computes in.

    inputs: that graph's input for each of the cell's.
    gates: the program's sequence for some values of the cell, which are therefore not computed again.
    outside: copies that graph's values into the program.
    """

    def __init__(
        self, cell: Cell, steps: Size, given: Mapping[Value, Value], gates: Mapping[Value, Value], builder: Builder
    ) -> None:
        self.graph, self.outside, self._span = Graph("steps"), Copier(builder.graph, {}), builder.span
        self.inputs = {inner: self.enter(outer) for inner, outer in given.items()}
        self._step, self._batcher = Graph("step"), Batcher(BatchBuilder(self.graph, steps, ()), {})
        stepwise = cell.stepwise()

        def source(inner: Value, wanted: DType) -> Value:
            whole = self.inputs[inner]
            own = _new_input(self._step, TensorType(whole.dtype, inner.shape), self._span)
            self._batcher.tensors[own] = Batched(whole, inner.shape, None) if inner.node in stepwise else whole
            return own

        self._widened = WidenedGraph(self._step, (n for n in cell.nodes() if not isinstance(n.op, Input)), source)
        self.gates = gates
        for gate, sequence in gates.items():
            own, arranged = self.at_layer(gate, self.enter(sequence))
            self.outside.known[own] = Term(builder, self.outside[arranged]).reshape(own.shape).to(own.dtype).value

    def __getitem__(self, value: Value) -> Value:
        """The sequence of a value of the cell. It is wide, unless it is a layer's result."""
        return self._batcher.builder.along(self._batched(value), None)

    def enter(self, outer: Value) -> Value:
        """A new input, which stands for a value of the program."""
        self.outside.known[own := _new_input(self.graph, outer.type, self._span)] = outer
        return own

    def new_sequence(self, step: TensorType) -> Value:
        """A new input, which stands for nothing yet."""
        return _new_input(self.graph, replace(step, shape=(self._batcher.builder.rows, *step.shape)), self._span)

    def is_intact(self, product: Value) -> bool:
        """Whether a layer's result is still that of one layer, which all its users read."""
        batched = self._batched(product)
        return isinstance(batched, Batched) and _has_weights(unreshaped(batched.value).node.op)

    def at_layer(self, product: Value, sequence: Value) -> tuple[Value, Value]:
        """The result of such a layer, and a sequence of its shape, such as its cotangent, in the same order."""
        batched = self._batched(product)
        assert isinstance(batched, Batched)
        own = Batched(sequence, product.shape, None)
        return unreshaped(batched.value), self._batcher.builder.along(own, batched.axis)

    def _batched(self, value: Value) -> Tensor:
        own, batcher = self._widened.read(value, is_wide=not value.node.op.is_layer), self._batcher
        for node in self._step.needed_for([own], past=lambda node: Value(node) not in batcher.tensors):
            if Value(node) not in batcher.tensors:
                batcher.builder.span = node.span
                batcher.visit(node)
        return batcher.tensors[own]


class _ReverseStep:
    """The step of the scan in reverse. It does the forward step again, but for its products and gates.

    carried: for each float state, its cotangent as a forward step ends, in the type that the state is saved in.
    layers: the cotangent of each layer's or norm's result that the loop has at hand.
    """

    def __init__(
        self,
        cell: Cell,
        given: Mapping[Value, Value],
        seeds: Sequence[tuple[Value, Value]],
        steps: _AllSteps,
        work: Work,
    ) -> None:
        self._graph, self._span = Graph(f"{cell.graph.name}_backward"), work.node.span
        self._sequences, stepwise = dict[Value, Value](), cell.stepwise()
        self._shared, self._weights = (
            {_new_input(self._graph, each.type, self._span): given[each] for each in role}
            for role in (cell.shared, cell.weights)
        )
        step = Copier(self._graph, dict(zip((*cell.shared, *cell.weights), (*self._shared, *self._weights))))
        stepped = (*cell.sequences, *(state.before for state in cell.states))
        step.known |= {inner: self._stepped(given[inner], inner.dtype) for inner in stepped}
        floats = [state for state in cell.states if state.before.dtype.is_float]
        self.carried = {
            state: _new_input(self._graph, replace(state.before.type, dtype=given[state.before].dtype), self._span)
            for state in floats
        }
        own_seeds = [(step[output], self._stepped(g, output.dtype)) for output, g in seeds]
        own_seeds += [(step[state.after], each) for state, each in self.carried.items()]
        sources = [step[each] for each in (*stepped, *cell.shared, *cell.weights) if each.dtype.is_float]
        found = pullback(self._graph, [*self._graph], own_seeds, sources, work.unused)

        def carrying(state: State, own: Term) -> State:
            earlier = found.get(step[state.before])
            return State(
                state.name, own.value, (own.of(earlier).to(own.dtype) if earlier else own.filled(own.value.type)).value
            )

        builder = Builder(self._graph, self._span)
        self._states = tuple(carrying(state, Term(builder, own)) for state, own in self.carried.items())
        layers = (Value(n) for n in cell.nodes() if n in stepwise and _has_weights(n.op) and _is_by_row(n, cell))
        copies = {step.known[value]: value for value in layers if value in step.known}
        self._steps, self._products = steps, {own: value for own, value in copies.items() if value.node.op.is_layer}
        self._products |= {step[gate]: gate for gate in steps.gates}
        at_hand = self._at_hand()
        self.layers = {v: found[own] for own, v in copies.items() if found.get(own) in at_hand and steps.is_intact(v)}

    def _at_hand(self) -> set[Value]:
        """What the loop can give for little: the cotangents that its states need, and pointwise work on those."""
        stateful = influenced(self._graph, self.carried.values())
        needed, found = set(self._graph.needed_for(state.after for state in self._states)), set[Value]()
        for node in self._graph:
            is_cheap = isinstance(node.op, Elementwise | Move) and found >= stateful.intersection(node.op.operands)
            found.update(stateful.intersection(node.results) if is_cheap or node in needed else ())
        return found

    def cell(self, outputs: Sequence[Value]) -> tuple[Cell, dict[Value, Value]]:
        """The cell with these outputs and just the inputs that it reads, and the program's tensor for each of those."""
        results, steps = (*outputs, *(state.after for state in self._states)), self._steps
        read = self._graph.needed_for(results, past=lambda node: Value(node) not in self._products)
        wanted = {own: self._products[own] for own in map(Value, read) if own in self._products}
        supplied = {
            own: self._stepped(steps.gates.get(value) or steps.outside[steps[value]], own.dtype)
            for own, value in wanted.items()
        }
        first, *_ = self._sequences  # it gives the cell its type
        used = {first, *map(Value, read), *supplied.values()}
        sequences, shared, weights = (
            tuple(filter(used.__contains__, role)) for role in (self._sequences, self._shared, self._weights)
        )
        cell = Cell(self._graph, sequences, shared, weights, self._states, (*outputs,))
        cell = cell.rewritten(lambda builder, op, node: supplied.get(Value(node))).pruned()
        return cell, self._sequences | self._shared | self._weights

    def _stepped(self, sequence: Value, dtype: DType) -> Value:
        """A new input for one step of a sequence, in this type."""
        inner = _new_input(self._graph, TensorType(sequence.dtype, sequence.shape[1:]), self._span)
        self._sequences[inner] = sequence
        return converted(Builder(self._graph, self._span), inner, dtype, lazy=True)
