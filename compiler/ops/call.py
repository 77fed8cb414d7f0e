"""What an operation can do while a call of it is checked: validate its arguments, and own weights."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NoReturn

from cgraph.compiler.ir.graph import Builder, Called, Graph, Op, Value, Weight
from cgraph.compiler.ir.initializers import SCALED_BY_FAN, ZEROS, Initializer
from cgraph.compiler.ir.sizes import Shape, fits_64_bits, product
from cgraph.compiler.ir.types import DType, TensorType
from cgraph.compiler.ops.cast import converted
from cgraph.grammar import limits
from cgraph.grammar.diagnostics import Code, Mistake, counted
from cgraph.grammar.text import Span

Ints = int | tuple[int, ...]


@dataclass
class Prefix:
    """One entry into a named block. Entering it again counts its unnamed layers anew, so they are shared too."""

    text: str = ""
    unnamed: Counter[str] = field(default_factory=Counter)

    def qualify(self, name: str) -> str:
        if not name:
            raise Mistake(Code.VALUE, "a name cannot be empty", argument="name")
        return f"{self.text}.{name}" if self.text else name


class Call(Builder):
    """`claim` is told the full name of every layer or weight that the call uses, and `count` of every node."""

    def __init__(
        self,
        name: str,
        graph: Graph,
        span: Span,
        default_float: DType,
        prefix: Prefix,
        claim: Callable[[str], None],
        count: Callable[[Span], None] = lambda span: None,
    ) -> None:
        super().__init__(graph, span, default_float)
        self.name, self._prefix, self._claim, self._count = name, prefix, claim, count
        self.called = Called(name, self.nodes)

    def emit_all(self, op: Op) -> tuple[Value, ...]:
        results = super().emit_all(op)
        self._count(self.span)
        if not all(fits_64_bits(size) for result in results for size in result.shape):
            raise Mistake(Code.LIMIT, f"a size of the result of `{op.name}` does not fit in 64 bits")
        if len(self.nodes) == 1:
            self.graph.calls.append(self.called)
        return results

    @property
    def spatial_rank(self) -> int:
        """The 2 of `conv2d`."""
        return int(self.name[-2])

    def expect(
        self, holds: bool, complaint: str, help: str | None = None, code: Code = Code.VALUE, argument: str | None = None
    ) -> None:
        """Raises a `Mistake` unless the condition `holds`.

        `complaint` continues a sentence that starts with the operation's name. `argument` is the one to underline.
        """
        if not holds:
            raise Mistake(code, f"`{self.name}` {complaint}", help, argument=argument)

    def expect_at_least(self, least: int, **arguments: float) -> None:
        """Checks a lower bound on arguments, each given under the name of its parameter."""
        for name, value in arguments.items():
            self.expect(value >= least, f"needs `{name}` to be at least {least}, found {value}", argument=name)

    def expect_float(self, input: Value) -> None:
        if not input.dtype.is_float:
            self._refuse(input, Code.DTYPE, f"a floating-point input, found {input.type}", "cast(f32)")

    def expect_rank(self, input: Value, least: int, most: int | None, layout: str, stage: str | None = None) -> None:
        """`stage` would bring the input into that `layout`, if one is known."""
        if not least <= input.rank <= (input.rank if most is None else most):
            rank = f"a rank-{least} input" if least == most else f"an input of rank {least} or {most or 'more'}"
            self._refuse(input, Code.RANK, f"{rank}, found rank {input.rank}", stage, layout)

    def _refuse(self, input: Value, code: Code, need: str, stage: str | None, layout: str | None = None) -> NoReturn:
        notes, help = [f"`{self.name}` reads {layout}"] if layout else [], stage and f"insert `{stage}`"
        raise Mistake(code, f"`{self.name}` needs {need}", help, about=input, notes=notes, stage=stage)

    def axis(self, dim: int, rank: int) -> int:
        self.expect(-rank <= dim < rank, f"has no axis {dim} in a tensor of rank {rank}", code=Code.RANK)
        return dim % rank

    def axes(self, dims: Ints, rank: int) -> tuple[int, ...]:
        axes = tuple(self.axis(dim, rank) for dim in (dims if isinstance(dims, tuple) else (dims,)))
        self.expect(len(set(axes)) == len(axes), f"is given an axis twice in {list(axes)}")
        return axes

    def per_axis(self, name: str, value: Ints, least: int = 1) -> tuple[int, ...]:
        values = value if isinstance(value, tuple) else (value,) * self.spatial_rank
        complaint = f"needs {counted(self.spatial_rank, 'value')} for `{name}`, found {len(values)}"
        self.expect(len(values) == self.spatial_rank, complaint, argument=name)
        self.expect_at_least(least, **{name: min(values)})
        return values

    def fixed_size(
        self, input: Value, axis: int, role: str, layout: str | None = None, stage: str | None = None
    ) -> int:
        if not isinstance(size := input.shape[axis], int):
            need = f"a fixed number of {role}, found `{size}` on axis {axis} of {input.type}"
            self._refuse(input, Code.SYMBOLIC, need, stage, layout)
        return size

    def layer(self, name: str | None, init: Initializer | None, dtype: DType) -> LayerWeights:
        if name is not None:
            self.graph.layers.add(self._prefix.qualify(name))
        else:
            name = f"{self.name}_{self._prefix.unnamed[self.name]}"
            self._prefix.unnamed[self.name] += 1
        full_name = self._prefix.qualify(name)
        self._claim(full_name)
        self.called.layer = full_name
        return LayerWeights(self, full_name, init, dtype)

    def own_weight(self, name: str, type: TensorType, init: Initializer) -> Value:
        full_name = self._prefix.qualify(name)
        self._claim(full_name)
        self.called.layer = full_name
        return self.weight(full_name, type, init)

    def weight(self, full_name: str, type: TensorType, init: Initializer) -> Value:
        if shared := self.graph.weights.get(full_name):
            if shared.type != type:
                message = f"the weight `{full_name}` is {type} here, but {shared.type} on line {shared.node.span.line}"
                raise Mistake(Code.SHARED_WEIGHT, message, "the same name shares weights; use another")
            return shared
        size = product(type.shape)
        if not all(isinstance(each, int) for each in type.shape) or not isinstance(size, int):
            raise Mistake(Code.SYMBOLIC, f"the weight `{full_name}` needs a fixed shape, found {type}")
        if size * type.dtype.bytes > limits.WEIGHT_BYTES:
            raise Mistake(Code.LIMIT, f"the weight `{full_name}`, {type}, is over {limits.WEIGHT_BYTES >> 30} GiB")
        if size * type.dtype.bytes + self.graph.weight_bytes > limits.MODEL_BYTES:
            total = f"{limits.MODEL_BYTES >> 30} GiB"
            raise Mistake(Code.LIMIT, f"with `{full_name}`, {type}, the model's weights are over {total}")
        if init.kind in SCALED_BY_FAN and len(type.shape) < 2:
            raise Mistake(Code.VALUE, f"`{init.kind}` needs a weight of rank 2 or more, but `{full_name}` is {type}")
        return self.emit(Weight(full_name, type, init))


@dataclass(frozen=True)
class LayerWeights:
    call: Call
    name: str
    init: Initializer | None
    dtype: DType

    def tensor(self, suffix: str, shape: Shape, given: Value | None, init: Initializer) -> Value:
        """The tensor that was `given`, or else a weight of the layer's own."""
        if given is None:
            self.call.graph.layers.add(self.name)
            init = replace(init, explicit=self.init is not None)
            return self.call.weight(f"{self.name}.{suffix}", TensorType(self.dtype, shape), init)
        self.call.require_shape(given, shape, f"`{suffix}` of `{self.call.name}`")
        complaint = f"needs a floating-point `{suffix}`, found {given.type}"
        self.call.expect(given.dtype.is_float, complaint, code=Code.DTYPE, argument=suffix)
        return converted(self.call, given, self.dtype)

    def weight(self, shape: Shape, given: Value | None, default: Initializer, suffix: str = "weight") -> Value:
        return self.tensor(suffix, shape, given, self.init or default)

    def bias(
        self, shape: Shape, given: Value | bool | None, default: Initializer, suffix: str = "bias"
    ) -> Value | None:
        if given is None or given is False:
            return None
        init = ZEROS if self.init and self.init.kind in SCALED_BY_FAN else self.init or default
        return self.tensor(suffix, shape, None if given is True else given, init)
