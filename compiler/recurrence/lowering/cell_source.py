"""Sorts the loop of a split cell into products and the arithmetic between them, and writes that arithmetic as CUDA.

Every identifier is made up here: no name from a program reaches the source.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from cgraph.compiler.ir.cell import Cell, State, width_of
from cgraph.compiler.ir.graph import Node, Value
from cgraph.compiler.ir.types import DType
from cgraph.compiler.kernels.epilogue import Fusable
from cgraph.compiler.kernels.headers import quick_math, table
from cgraph.compiler.kernels.resident.narrowing import OPERAND_SCALE, WEIGHT_SCALE
from cgraph.compiler.kernels.resident.shape import CellShape, NotResident, Product
from cgraph.compiler.kernels.target import MmaType
from cgraph.compiler.ops.dense import Linear
from cgraph.grammar.frozen import frozen

_MAX_TENSORS, _MAX_OPERATIONS = 60, 512  # a launch has 4 KB of arguments


@frozen
class Ends:
    """The states whose initial values are given, and those whose final values are wanted, with their stored types."""

    initial: Mapping[State, DType]
    final: Mapping[State, DType]


class CellSource:
    """Writes the `Cell` structure of a resident kernel (see `cell.cuh`). Raises `NotResident` if there can be none.

    The kernel's tensors are the step inputs, the gates' weights, the output, any lengths, the constants, the initial
    states and the final states, in that order. The output is dense within a step, with the directions side by side.

    products: the loop's `linear` nodes, by the operand that they multiply.
    gates: all of those nodes, product by product.
    step_inputs: the supplied values that change with time.
    constants: the other supplied values that the arithmetic reads.
    """

    def __init__(self, cell: Cell, loop: Sequence[Node], supplied: Sequence[Value]) -> None:
        self._cell, self._loop, self.dtype = cell, loop, cell.sequences[0].dtype
        stepwise, self._phases = cell.stepwise(), defaultdict[Value, int](int)
        self.products: dict[Value, list[Node]] = {}
        for node in loop:
            self._phases[Value(node)] = max(self._phases[operand] for operand in node.op.operands)
            if isinstance(node.op, Linear):
                self._phases[Value(node)] += 1
                self.products.setdefault(node.op.input, []).append(node)
            elif not isinstance(node.op, Fusable):
                raise NotResident(f"`{node.op.name}` on line {node.span.line} needs a whole row at every step")
        self.gates = [node for nodes in self.products.values() for node in nodes]
        pointwise = {*cell.results, *(v for node in loop if isinstance(node.op, Fusable) for v in node.op.operands)}
        read = pointwise | set(self.products)
        self.step_inputs = [value for value in supplied if value.node in stepwise]
        self.constants = [value for value in supplied if value.node not in stepwise and value in read]
        self._fed = [value for value in self.step_inputs if value in self.products and value not in pointwise]
        self._values = [*self.step_inputs, *self.constants, *(s.before for s in cell.states), *map(Value, loop)]
        self._stages = max([1, *self._phases.values()])
        self._check()

    def shape(self, directions: int, mma: MmaType, has_lengths: bool, in_vectors: bool = True) -> CellShape:
        """The outline that schedules are chosen by."""
        widths = {operand: [width_of(Value(node)) for node in nodes] for operand, nodes in self.products.items()}
        products = (
            Product(self._phases[operand], len(gates), width_of(operand), max(gates), operand in self._fed)
            for operand, gates in widths.items()
        )
        values = [*self._values, *self._cell.results]
        operations = [node.op for node in self._loop if isinstance(node.op, Fusable)]
        return CellShape(
            units=max(map(width_of, values)),
            unfed_units=max(width_of(value) for value in values if value not in self._fed),
            input_weights=sum(width_of(value) * sum(widths.get(value, ())) for value in self.step_inputs),
            directions=directions,
            stored_bytes=self.dtype.bytes,
            mma=mma,
            products=tuple(products),
            output_bytes=len(self._cell.output) * self._cell.output[0].dtype.bytes,
            step_inputs=len(self.step_inputs),
            constants=len(self.constants),
            kept=len(self._cell.states) + sum(self._phases[Value(node)] < self._stages for node in self.gates),
            plain_operations=sum(op.is_cheap for op in operations),
            functions=sum(not op.is_cheap for op in operations),
            is_one_step=self._stages == 1 and not self._cell.lag and not self._operands_read_inputs(),
            is_joined=self._is_joined(),
            has_lengths=has_lengths,
            in_vectors=in_vectors,
        )

    def source(self, mma: MmaType, backwards: Sequence[bool], ends: Ends, has_lengths: bool) -> str:
        """The text of the structure. `backwards` says of each direction whether it runs in reverse."""
        shape, names = self.shape(len(backwards), mma, has_lengths), {v: f"v{k}" for k, v in enumerate(self._values)}
        first = len(self.step_inputs) + len(self.gates) + (2 if has_lengths else 1)
        count = first + len(self.constants) + len(ends.initial) + len(ends.final)
        numbers = iter(range(first, count))

        def read(value: Value, stored: DType) -> str:
            by_row = str(value.rank == 2 and value.shape[0] != 1).lower()
            types = f"{value.dtype.compute_type.c_type}, {stored.c_type}"
            return f"at.read<{types}, {width_of(value)}, {by_row}>({next(numbers)})"

        start = [f"{names[value]} = {read(value, value.dtype)};" for value in self.constants]
        for state in self._cell.states:
            given = read(state.before, ends.initial[state]) if state in ends.initial else 0
            start.append(f"{names[state.before]} = {given};")
        finish = [
            f"at.write<{dtype.c_type}, {width_of(state.before)}>({next(numbers)}, {names[state.before]});"
            for state, dtype in ends.final.items()
        ]
        methods = {"start(const Place& at)": start}
        for phase, lines in enumerate(self._phase_lines(names, mma.dtype != self.dtype, has_lengths)):
            methods[f"run(Phase<{phase}>, const float* input, const float* gate, float* operand, Clock now)"] = lines
        methods["finish(const Place& at)"] = finish
        states = (state.before for state in self._cell.states)
        visits = " ".join(f"f({names[state]}, {k}, {width_of(state)});" for k, state in enumerate(states))
        lines = [*self._traits(shape, backwards, count, has_lengths), ""]
        for dtype in dict.fromkeys(value.dtype.compute_type for value in names):
            lines.append(f"{dtype.c_type} {', '.join(n for v, n in names.items() if v.dtype.compute_type == dtype)};")
        lines += ["float output[PARTS];", ""]
        for head, body in methods.items():
            lines += [f"__device__ void {head} {{", *(f"  {line}" for line in body), "}"]
        lines.append(f"template <class F> __device__ void each_state(F f) {{ {visits} }}")
        return "\n".join(
            [quick_math(self.dtype, mma), "", "struct Cell {", *(f"  {line}".rstrip() for line in lines), "};"]
        )

    def _traits(self, shape: CellShape, backwards: Sequence[bool], tensors: int, has_lengths: bool) -> Iterator[str]:
        """The structure's types and compile-time constants, which the templates read."""
        gates = [product.gates for product in shape.products]
        inputs = [self.step_inputs.index(operand) if operand in self._fed else -1 for operand in self.products]
        rows = [
            f"{{{p.stage}, {sum(gates[:k])}, {p.gates}, {p.width}, {inputs[k]}}}" for k, p in enumerate(shape.products)
        ]
        widths = [width_of(value) for value in (*self.step_inputs, *map(Value, self.gates), *self._cell.output)]
        yield f"using Stored = {self.dtype.c_type};"
        yield f"using Result = {self._cell.output[0].dtype.c_type};"
        yield f"using Weight = {shape.mma.dtype.c_type};"
        yield f"using Operand = {shape.mma.value};"
        yield (
            f"static constexpr int UNITS = {shape.units}, DIRECTIONS = {shape.directions}, TENSORS = {tensors}, "
            f"STEP_INPUTS = {shape.step_inputs}, STATES = {len(self._cell.states)}, STAGES = {self._stages};"
        )
        yield (
            f"static constexpr int PRODUCTS = {len(rows)}, WIDEST = {shape.widest}, GATES = {sum(gates)}, "
            f"MOST_GATES = {shape.most_gates};"
        )
        row = shape.directions * sum(map(width_of, self._cell.output))
        yield f"static constexpr int PARTS = {len(self._cell.output)}, OUTPUT_ROW = {row}, LAG = {self._cell.lag};"
        yield f"static constexpr bool HAS_LENGTHS = {str(has_lengths).lower()};"
        yield f"static constexpr bool JOINED = {str(shape.is_joined).lower()};"
        yield table("Product", "product", rows)
        yield table("int", "width", widths)
        if has_lengths:
            yield table("bool", "reversed", [str(each).lower() for each in backwards])

    def _phase_lines(self, names: dict[Value, str], narrows: bool, has_lengths: bool) -> Iterator[list[str]]:
        """The statements of each phase, which is the arithmetic before, between or after the stages of products.

        A value is computed in the first phase that needs it. Step inputs are read again rather than kept. If the kernel
        `narrows` to f16, operands are scaled up and gates back down.
        """
        done: set[Node] = set(self.gates)
        scale = f" * {OPERAND_SCALE}" if narrows else ""
        unscale = f" * (1.0f / {OPERAND_SCALE * WEIGHT_SCALE})" if narrows else ""
        for phase in range(self._stages + 1):
            operands = {k: value for k, value in enumerate(self.products) if self._phases[value] == phase}
            results = self._cell.results if phase == self._stages else ()
            needed = self._cell.graph.needed_for(
                [*operands.values(), *results], past=lambda node: node in self._loop and node not in done
            )
            lines = [f"{names[v]} = input[{k}];" for k, v in enumerate(self.step_inputs) if v.node in needed]
            for k, gate in enumerate(map(Value, self.gates)):
                if self._phases[gate] == phase:
                    lines.append(f"{names[gate]} = gate[{k}]{unscale};")
            for node in needed:
                if node in self._loop and node not in done and isinstance(node.op, Fusable):
                    lines.append(f"{names[Value(node)]} = {node.op.cuda(names)};")
            done.update(needed)
            lines += [f"operand[{k}] = {names[value]}{scale};" for k, value in operands.items()]
            if results:
                lines += [f"output[{k}] = {names[value]};" for k, value in enumerate(self._cell.output)]
                states = self._cell.states
                lines += [f"const float next{k} = {names[state.after]};" for k, state in enumerate(states)]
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
        operands = [operand for operand in self.products if operand not in self._fed]
        needed = self._cell.graph.needed_for(operands, past=self._loop.__contains__)
        return any(value.node in needed for value in self.step_inputs)

    def _check(self) -> None:
        """Raises `NotResident` for a type or a size that the kernel does not have."""
        if any(value.dtype == DType.F64 for value in self._values):
            raise NotResident("the tensor cores' kernel has no f64")
        # Masks and outputs pass through a float, which holds them exactly.
        misfits = [value for value in self.products if value.dtype != self.dtype]
        misfits += [value for value in self.step_inputs if value.dtype not in (self.dtype, DType.BOOL)]
        misfits += [value for value in self._cell.output if value.dtype.is_integer]
        if misfits:
            value = f"the {misfits[0].type} of line {misfits[0].node.span.line}"
            raise NotResident(f"a cell of {self.dtype} cannot read or multiply {value} at each step")
        tensors = len(self.step_inputs) + len(self.gates) + len(self.constants) + 2 * len(self._cell.results)
        if tensors > _MAX_TENSORS or len(self._loop) > _MAX_OPERATIONS:
            raise NotResident(f"the cell has over {_MAX_TENSORS} tensors or {_MAX_OPERATIONS} operations")
