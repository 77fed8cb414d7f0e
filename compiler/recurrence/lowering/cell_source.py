"""Sorts the loop of a split cell into products and the arithmetic between them, and writes that arithmetic as CUDA.

Every identifier is made up here: no name from a program reaches the source.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from cgraph.compiler.ir.cell import Cell, State, width_of
from cgraph.compiler.ir.graph import Node, Value
from cgraph.compiler.ir.sizes import fixed, product
from cgraph.compiler.ir.types import DType
from cgraph.compiler.kernels.epilogue import Fusable
from cgraph.compiler.kernels.headers import quick_math, table
from cgraph.compiler.kernels.resident.narrowing import OPERAND_SCALE, WEIGHT_SCALE
from cgraph.compiler.kernels.resident.shape import CellShape, Fold, NotResident, Product
from cgraph.compiler.kernels.target import MmaType
from cgraph.compiler.kernels.writer import c_literal
from cgraph.compiler.ops.dense import Linear
from cgraph.compiler.ops.indexing import TakeAlongDim
from cgraph.compiler.ops.pointwise import Pointwise
from cgraph.compiler.recurrence.unit_ops import BlockLinear, Statistic, not_resident
from cgraph.grammar.frozen import frozen

_MAX_TENSORS, _MAX_OPERATIONS = 60, 512  # a launch has 4 KB of arguments


@frozen
class Ends:
    """The states whose initial values are given, and those whose final values are wanted, with their stored types."""

    initial: Mapping[State, DType]
    final: Mapping[State, DType]


class CellSource:
    """Writes the `Cell` structure of a resident kernel (see `cell.cuh`). Raises `NotResident` if there can be none.

    The kernel's tensors are the step inputs, the gates' weights, the outputs, any lengths, the constants, the tables,
    the initial states and the final states, in that order. An output is dense within a step, with its parts and then
    the directions side by side. The steps of all outputs are as many rows apart.

    products: the loop's products, by the operand that they multiply and the size of their blocks.
    gates: all of those nodes, product by product.
    statistics, lookups: its other nodes that are not pointwise.
    step_inputs: the supplied values that change with time.
    constants: the other supplied values that the arithmetic reads.
    outputs: the parts of each.
    result_type: that of the outputs.
    heads: how many equal parts of the units never meet. The kernel runs each as if it were a further direction.
    """

    def __init__(
        self, cell: Cell, loop: Sequence[Node], supplied: Sequence[Value], directions: int, widths: Sequence[int]
    ) -> None:
        """`widths` are those of the layer's outputs, of which the cell's own are parts."""
        self._cell, self._loop, self.dtype = cell, loop, cell.dtype
        self.outputs = _in_runs(cell.outputs, widths)
        stepwise, self._phases = cell.stepwise(), defaultdict[Value, int](int)
        self.products: dict[tuple[Value, int], list[Node]] = {}
        self.statistics, self.lookups = dict[Node, Statistic](), dict[Node, TakeAlongDim]()
        pointwise = {*cell.results}
        for node in loop:
            op, phase = node.op, max(self._phases[operand] for operand in node.op.operands)
            self._phases |= dict.fromkeys(node.results, phase + isinstance(op, Linear | BlockLinear | Statistic))
            if isinstance(op, Linear | BlockLinear):
                self.products.setdefault((op.input, op.block if isinstance(op, BlockLinear) else 0), []).append(node)
            elif isinstance(op, TakeAlongDim):
                self.lookups[node] = op
                pointwise.add(op.indices)
            elif isinstance(op, Fusable | Statistic):
                self.statistics |= {node: op} if isinstance(op, Statistic) else {}
                pointwise.update(op.operands)
            else:
                raise not_resident(node, "cannot be done within a resident step")
        self.gates = [node for nodes in self.products.values() for node in nodes]
        self._operands = [operand for operand, _ in self.products]
        read = pointwise.union(self._operands)
        self.step_inputs = [value for value in supplied if value.node in stepwise]
        self.constants = [value for value in supplied if value.node not in stepwise and value in read]
        self._fed = [value for value in self.step_inputs if value in self._operands and value not in pointwise]
        computed = (value for node in loop for value in node.results)
        self._values = [*self.step_inputs, *self.constants, *(state.before for state in cell.states), *computed]
        self._stages = max([1, *self._phases.values()])
        self._partials = [*self._paired()]
        types = {value.dtype for value in cell.outputs}
        self.result_type = types.pop() if len(types) == 1 else DType.F32
        self._check()
        self.heads = self._independent_heads(directions)

    def _paired(self) -> Iterator[list[Node]]:
        """The statistics of each partial that is sent. Two sums of one stage share one."""
        sums = defaultdict[int, list[Node]](list)
        for node, op in self.statistics.items():
            if op.fold == Fold.SUM:
                sums[self._phases[Value(node)]].append(node)
            else:
                yield [node]
        yield from (nodes[k : k + 2] for nodes in sums.values() for k in range(0, len(nodes), 2))

    def _independent_heads(self, directions: int) -> int:
        """The most parts that have a like number of the blocks of every product, and room in the arguments."""
        ops, widths = [node.op for node in self.gates], {*map(width_of, self._values)} - {1}
        blocks = [op.blocks for op in ops if isinstance(op, BlockLinear) and op.block == width_of(op.weight)]
        are_whole = all([*map(width_of, parts)] == [*widths] for parts in self.outputs)
        if len(blocks) < len(ops) or self.statistics or self.lookups or not are_whole:
            return 1
        common, room = math.gcd(*blocks), 2 * _MAX_TENSORS // (directions * self._most_tensors)
        return max((count for count in range(1, min(common, room) + 1) if common % count == 0), default=1)

    def _width(self, value: Value) -> int:
        """The units that a value has in one head."""
        return max(width_of(value) // self.heads, 1)

    @property
    def _most_tensors(self) -> int:
        """Of one direction, if every state is given and wanted."""
        read = len(self.step_inputs) + len(self.gates) + len(self.constants) + len(self.lookups)
        return read + 2 * len(self._cell.results)

    def shape(self, directions: int, mma: MmaType, has_lengths: bool, in_vectors: bool = True) -> CellShape:
        """The outline that schedules are chosen by."""
        values = [*self._values, *self._cell.results]
        units, products = max(map(self._width, values)), []
        for (operand, block), nodes in self.products.items():
            widths, depth = [self._width(Value(node)) for node in nodes], width_of(nodes[0].op.operands[1])
            stage, is_fed, rows = self._phases[operand], operand in self._fed, units if 1 in widths else max(widths)
            width = self._width(operand)
            block = block if depth < width else 0
            products.append(Product(stage, len(nodes), width, max(widths), is_fed, depth, rows, block))
        for first, *second in self._partials:
            widest = max(self._width(part) for node in (first, *second) for part in node.op.operands)
            fold = Fold.POWERS if second else self.statistics[first].fold  # which merges as two sums do
            products.append(Product(self._phases[Value(first)] - 1, 0, widest, widest, False, 0, 0, fold=fold))
        operations = [node.op for node in self._loop if isinstance(node.op, Fusable)]
        input_products = (node for node in self.gates if node.op.operands[0] in self.step_inputs)
        only_multiplies = not (self.statistics or self.lookups or any(each.block for each in products))
        early = (node for node in (*self.gates, *self.statistics) if self._phases[Value(node)] < self._stages)
        return CellShape(
            units=units,
            unfed_units=max(self._width(value) for value in values if value not in self._fed),
            input_weights=sum(fixed(product(node.op.operands[1].shape)) for node in input_products) // self.heads,
            directions=directions * self.heads,
            stored_bytes=self.dtype.bytes,
            mma=mma,
            products=tuple(products),
            outputs=len(self.outputs),
            output_bytes=len(self._cell.outputs) * self.result_type.bytes,
            step_inputs=len(self.step_inputs),
            constants=len(self.constants),
            kept=len(self._cell.states) + len([*early]),
            plain_operations=sum(op.is_cheap for op in operations),
            functions=sum(not op.is_cheap for op in operations),
            is_one_step=self._stages == 1 and only_multiplies and not (self._cell.lag or self._operands_read_inputs()),
            is_joined=self._is_joined(),
            lookups=len(self.lookups),
            has_lengths=has_lengths,
            in_vectors=in_vectors,
        )

    def source(self, mma: MmaType, backwards: Sequence[bool], ends: Ends, has_lengths: bool) -> str:
        """The text of the structure. `backwards` says of each direction whether it runs in reverse."""
        shape, names = self.shape(len(backwards), mma, has_lengths), {v: f"v{k}" for k, v in enumerate(self._values)}
        first = len(self.step_inputs) + len(self.gates) + len(self.outputs) + has_lengths
        count = first + len(self.constants) + len(self.lookups) + len(ends.initial) + len(ends.final)
        numbers = iter(range(first, count))

        def read(value: Value, stored: DType) -> str:
            by_row = str(value.rank == 2 and value.shape[0] != 1).lower()
            types = f"{value.dtype.compute_type.c_type}, {stored.c_type}"
            return f"at.read<{types}, {self._width(value)}, {by_row}>({next(numbers)})"

        start = [f"{names[value]} = {read(value, value.dtype)};" for value in self.constants]
        tables = {node: f"table{k}" for k, node in enumerate(self.lookups)}
        start += [f"at.open({name}, {next(numbers)}, {self._width(Value(node))});" for node, name in tables.items()]
        start += ["unit = at.unit;"] if self.statistics else []
        for state in self._cell.states:
            given = read(state.before, ends.initial[state]) if state in ends.initial else 0
            start.append(f"{names[state.before]} = {given};")
        finish = [
            f"at.write<{dtype.c_type}, {self._width(state.before)}>({next(numbers)}, {names[state.before]});"
            for state, dtype in ends.final.items()
        ]
        methods = {"start(const Place& at)": start}
        for phase, lines in enumerate(self._phase_lines(names, tables, mma.dtype != self.dtype, has_lengths)):
            methods[f"run(Phase<{phase}>, const float* input, const float* gate, float* operand, Clock now)"] = lines
        methods["finish(const Place& at)"] = finish
        states = (state.before for state in self._cell.states if state.before.dtype.is_float)
        visits = " ".join(f"f({names[state]}, {k}, {self._width(state)});" for k, state in enumerate(states))
        lines = [*self._traits(shape, backwards, count, has_lengths), ""]
        for dtype in dict.fromkeys(value.dtype.compute_type for value in names):
            lines.append(f"{dtype.c_type} {', '.join(n for v, n in names.items() if v.dtype.compute_type == dtype)};")
        for name, op in zip(tables.values(), self.lookups.values()):
            lines.append(f"Table<{op.input.dtype.c_type}, {op.size}, {str(op.negative).lower()}> {name};")
        lines += ["int unit;", "Partial partial[larger(PRODUCTS, 1)];", "float output[PARTS];", ""]
        for head, body in methods.items():
            lines += [f"__device__ void {head} {{", *(f"  {line}" for line in body), "}"]
        lines.append(f"template <class F> __device__ void each_state(F f) {{ {visits} }}")
        return "\n".join(
            [quick_math(self.dtype, mma), "", "struct Cell {", *(f"  {line}".rstrip() for line in lines), "};"]
        )

    def _traits(self, shape: CellShape, backwards: Sequence[bool], tensors: int, has_lengths: bool) -> Iterator[str]:
        """The structure's types and compile-time constants, which the templates read."""
        gates = [each.gates for each in shape.products]
        inputs = [self.step_inputs.index(operand) if operand in self._fed else -1 for operand in self._operands]
        rows = [
            f"{{{p.stage}, {sum(gates[:k])}, {p.gates}, {p.width}, {input}, "
            f"{p.depth}, {p.rows}, {p.block}, Fold::{p.fold.name}}}"
            for k, (p, input) in enumerate(zip(shape.products, [*inputs, *[-1] * len(self._partials)]))
        ]
        widths = [self._width(value) for value in (*self.step_inputs, *map(Value, self.gates))]
        yield f"using Stored = {self.dtype.c_type};"
        yield f"using Result = {self.result_type.c_type};"
        yield f"using Weight = {shape.mma.dtype.c_type};"
        yield f"using Operand = {shape.mma.value};"
        yield (
            f"static constexpr int UNITS = {shape.units}, DIRECTIONS = {shape.directions}, TENSORS = {tensors}, "
            f"STEP_INPUTS = {shape.step_inputs}, STATES = {len(self._cell.states)}, STAGES = {self._stages};"
        )
        yield (
            f"static constexpr int PRODUCTS = {len(rows)}, MATRICES = {len(self.products)}, WIDEST = {shape.widest}, "
            f"GATES = {sum(gates)}, MOST_GATES = {shape.most_gates};"
        )
        outputs = [[*map(self._width, parts)] for parts in self.outputs]
        parts = [f"{{{k}, {sum(own[:n])}, {width}}}" for k, own in enumerate(outputs) for n, width in enumerate(own)]
        yield f"static constexpr int OUTPUTS = {len(outputs)}, PARTS = {len(parts)}, LAG = {self._cell.lag};"
        yield f"static constexpr bool HAS_LENGTHS = {str(has_lengths).lower()};"
        yield f"static constexpr bool JOINED = {str(shape.is_joined).lower()};"
        yield table("Product", "product", rows)
        yield table("Part", "part", parts)
        yield table("int", "width", widths)
        yield table("int", "output_row", [shape.directions * sum(own) for own in outputs])
        if has_lengths:
            yield table("bool", "reversed", [str(each).lower() for each in backwards for _ in range(self.heads)])

    def _phase_lines(
        self, names: dict[Value, str], tables: Mapping[Node, str], narrows: bool, has_lengths: bool
    ) -> Iterator[list[str]]:
        """The statements of each phase, which is the arithmetic before, between or after the stages of products.

        A value is computed in the first phase that needs it. Step inputs are read again rather than kept. If the kernel
        `narrows` to f16, operands are scaled up and gates back down.
        """
        done = {*self.gates, *self.statistics}
        scale = f" * {OPERAND_SCALE}" if narrows else ""
        unscale = f" * (1.0f / {OPERAND_SCALE * WEIGHT_SCALE})" if narrows else ""
        partials = defaultdict[int, list[tuple[str, list[Node]]]](list)  # by the phase that gets their totals
        for k, nodes in enumerate(self._partials, len(self.products)):
            partials[self._phases[Value(nodes[0])]].append((f"partial[{k}]", nodes))
        for phase in range(self._stages + 1):
            operands = {k: value for k, value in enumerate(self._operands) if self._phases[value] == phase}
            folded = [op for node, op in self.statistics.items() if self._phases[Value(node)] == phase + 1]
            results = self._cell.results if phase == self._stages else ()
            needed = self._cell.graph.needed_for(
                [*operands.values(), *(part for op in folded for part in op.parts), *results],
                past=lambda node: node in self._loop and node not in done,
            )
            lines = [f"{names[v]} = input[{k}];" for k, v in enumerate(self.step_inputs) if v.node in needed]
            for k, gate in enumerate(map(Value, self.gates)):
                if self._phases[gate] == phase:
                    lines.append(f"{names[gate]} = gate[{k}]{unscale};")
            for partial, nodes in partials[phase]:
                totals = _totals(partial, self.statistics[nodes[0]])
                lines += [f"{names[v]} = {text};" for v, text in zip((v for n in nodes for v in n.results), totals)]
            for node in (node for node in needed if node in self._loop and node not in done):
                text = (
                    node.op.cuda(names)
                    if isinstance(node.op, Fusable)
                    else f"{tables[node]}[{names[node.op.operands[1]]}]"
                )
                lines.append(f"{names[Value(node)]} = {text};")
            for partial, (first, *second) in partials[phase + 1]:
                lines += _share(partial, self.statistics[first], names)
                for node in second:
                    terms = (f"(unit < {width_of(part)} ? {names[part]} : 0)" for part in node.op.operands)
                    lines.append(f"{partial}[1] = {' + '.join(terms)};")
            done.update(needed)
            lines += [f"operand[{k}] = {names[value]}{scale};" for k, value in operands.items()]
            if results:
                lines += [f"output[{k}] = {names[value]};" for k, value in enumerate(self._cell.outputs)]
                states = self._cell.states
                lines += [f"const auto next{k} = {names[state.after]};" for k, state in enumerate(states)]
                for k, state in enumerate(states):
                    guard = f"if (now.is_real({state.delay})) " if has_lengths or self._cell.lag else ""
                    lines.append(f"{guard}{names[state.before]} = next{k};")
            yield lines

    def _is_joined(self) -> bool:
        """Whether there are two products, whose gates are only added up in pairs. Then one sum can hold each pair."""
        readers = defaultdict[Value, list[Node | None]](list, {value: [None] for value in self._cell.results})
        for node in self._loop:
            for operand in node.op.operands:
                readers[operand].append(node)

        def total(value: Value) -> Value:
            match readers[value]:
                case [Node() as node] if node.op.name == "add" and node.types[0] == value.type:
                    return total(Value(node))
            return value

        totals = [[total(Value(node)) for node in nodes] for nodes in self.products.values()]
        return len(totals) == 2 and totals[0] == totals[1]

    def _operands_read_inputs(self) -> bool:
        """Whether a step input goes into an operand that is not fed."""
        operands = [operand for operand in self._operands if operand not in self._fed]
        needed = self._cell.graph.needed_for(operands, past=self._loop.__contains__)
        return any(value.node in needed for value in self.step_inputs)

    def unchecked_states(self) -> list[tuple[State, Node]]:
        """The states whose first values are for a lookup to check. Raises `NotResident` if other indices can be bad."""
        found, afters = [], {state.before: state for state in self._cell.states}
        for node, op in ((node, op) for node, op in self.lookups.items() if op.check):
            index = op.indices
            match index.node.op:
                case Pointwise(given=(_, (_, Value() as kept), (_, 0))) as masking if masking.name == "where":
                    index = kept
            state = afters.get(index)
            place = self.statistics.get((state.after if state else index).node)
            if not place or sum(map(width_of, place.parts)) > fixed(op.size):
                raise not_resident(node, "has to check its index, which is not the place of a largest element")
            found += [(state, node)] if state else []
        return found

    def _check(self) -> None:
        """Raises `NotResident` for a type or a size that the kernel does not have."""
        if any(value.dtype == DType.F64 for value in self._values):
            raise NotResident("the tensor cores' kernel has no f64")
        # Masks and outputs pass through a float, which holds them exactly. So it does the place of a largest element.
        misfits = [value for value in self._operands if value.dtype != self.dtype]
        misfits += [value for value in self.step_inputs if value.dtype not in (self.dtype, DType.BOOL)]
        misfits += [v for v in self._cell.outputs if v.dtype.is_integer and v.node not in self.statistics]
        misfits += [
            op.input
            for op in self.lookups.values()
            if not op.input.dtype.is_float or op.input.node in self._cell.stepwise()
        ]
        if misfits:
            value = f"the {misfits[0].type} of line {misfits[0].node.span.line}"
            raise NotResident(f"a cell of {self.dtype} cannot read or multiply {value} at each step")
        if self._most_tensors > _MAX_TENSORS or len(self._loop) > _MAX_OPERATIONS:
            raise NotResident(f"the cell has over {_MAX_TENSORS} tensors or {_MAX_OPERATIONS} operations")


def _in_runs(parts: Sequence[Value], widths: Sequence[int]) -> list[Sequence[Value]]:
    """Parts in a row, divided into runs of these widths."""
    ends = [*itertools.accumulate(map(width_of, parts), initial=0)]
    return [parts[a:b] for a, b in itertools.pairwise(map(ends.index, itertools.accumulate(widths, initial=0)))]


def _share(partial: str, op: Statistic, names: Mapping[Value, str]) -> Iterator[str]:
    """The statements that give a unit's share of a statistic. The widest part goes first, since it has any pivot."""
    fold, starts = f"Fold::{op.fold.name}", itertools.accumulate(map(width_of, op.parts), initial=0)
    for k, (part, start) in enumerate(sorted(zip(op.parts, starts), key=lambda pair: -width_of(pair[0]))):
        own = f"partial_of({fold}, unit < {width_of(part)}, {names[part]}, {start} + unit)"
        yield f"{partial} = merged({fold}, {partial}, {own});" if k else f"{partial} = {own};"


def _totals(partial: str, op: Statistic) -> list[str]:
    """The C expression for each result of a statistic, and of any second sum, once all the units are merged."""
    if not op.fold.normalises:
        return [f"index_of({partial})"] if op.fold == Fold.ARGMAX else [f"{partial}[0]", f"{partial}[1]"]
    arguments = f"Fold::{op.fold.name}, {partial}, {sum(map(width_of, op.parts))}"
    return [f"mean_of({arguments})", f"scale_of({arguments}, {c_literal(op.eps, DType.F32)})"]
