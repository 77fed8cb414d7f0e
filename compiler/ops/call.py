"""What an operation's function is given to check its arguments, create its weights and emit its nodes."""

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
from cgraph.grammar.frozen import frozen
from cgraph.grammar.text import Span

Ints = int | tuple[int, ...]


@dataclass
class Prefix:
    """The namespace of the layers and weights within one call of a named block.

    text: the block's full name, or "" outside any.
    unnamed: how many layers of each operation have been given a default name. Another call with the same name counts
        anew, so it shares the unnamed layers too.
    """

    text: str = ""
    unnamed: Counter[str] = field(default_factory=Counter)

    def qualify(self, name: str) -> str:
        if not name:
            raise Mistake(Code.VALUE, "a name cannot be empty", argument="name")
        return f"{self.text}.{name}" if self.text else name


class Call(Builder):
    """The `Builder` for one call in a program. It adds checks of arguments, and named weights.

    name: the operation or cell that is called.
    called: the graph's record of the call.

    The callback `claim` is told the full name of every layer or weight that the call uses, and `count` is called for
    every node.
    """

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
        """The number of spatial axes, from the operation's name: the 2 of `conv2d`."""
        return int(next(filter(str.isdigit, self.name)))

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
        """Checks that the input's rank is from `least` to `most`, which is `None` for no limit.

        `layout` names the axes for the error. `stage` would bring the input into that layout, if one is known.
        """
        if not least <= input.rank <= (input.rank if most is None else most):
            rank = f"a rank-{least} input" if least == most else f"an input of rank {least} or {most or 'more'}"
            self._refuse(input, Code.RANK, f"{rank}, found rank {input.rank}", stage, layout)

    def _refuse(self, input: Value, code: Code, need: str, stage: str | None, layout: str | None = None) -> NoReturn:
        """Raises the mistake that `input` is not what the operation needs, with `stage` as its fix."""
        notes = [f"`{self.name}` reads {layout}"] if layout else []
        help = stage and f"insert `{stage}`"
        raise Mistake(code, f"`{self.name}` needs {need}", help, about=input, notes=notes, stage=stage)

    def axis(self, dim: int, rank: int) -> int:
        """Checks `dim`, which may count from the end, and returns it as an axis from 0."""
        self.expect(-rank <= dim < rank, f"has no axis {dim} in a tensor of rank {rank}", code=Code.RANK)
        return dim % rank

    def axes(self, dims: Ints, rank: int) -> tuple[int, ...]:
        """Checks one axis or several, which must differ, and returns them counted from 0."""
        axes = tuple(self.axis(dim, rank) for dim in (dims if isinstance(dims, tuple) else (dims,)))
        self.expect(len(set(axes)) == len(axes), f"is given an axis twice in {list(axes)}")
        return axes

    def per_axis(self, name: str, value: Ints, least: int = 1) -> tuple[int, ...]:
        """The argument `name` as one value for each spatial axis. A single integer is repeated."""
        values = value if isinstance(value, tuple) else (value,) * self.spatial_rank
        complaint = f"needs {counted(self.spatial_rank, 'value')} for `{name}`, found {len(values)}"
        self.expect(len(values) == self.spatial_rank, complaint, argument=name)
        self.expect_at_least(least, **{name: min(values)})
        return values

    def fixed_size(
        self, input: Value, axis: int, role: str, layout: str | None = None, stage: str | None = None
    ) -> int:
        """The size of an axis that may not be symbolic. `role` says what it counts, such as "channels"."""
        if not isinstance(size := input.shape[axis], int):
            need = f"a fixed number of {role}, found `{size}` on axis {axis} of {input.type}"
            self._refuse(input, Code.SYMBOLIC, need, stage, layout)
        return size

    def layer(self, name: str | None, init: Initializer | None, dtype: DType) -> LayerWeights:
        """Names this call's layer, and returns what creates its weights. The default name is like `conv2d_0`."""
        if name is not None:
            self.graph.layers.add(self._prefix.qualify(name))
        else:
            name = f"{self.name}_{self._prefix.unnamed[self.name]}"
            self._prefix.unnamed[self.name] += 1
        full_name = self._prefix.qualify(name)
        self._claim(full_name)
        self.called.layer, self.span = full_name, replace(self.span, layer=full_name)
        return LayerWeights(self, full_name, init, dtype)

    def own_weight(self, name: str, type: TensorType, init: Initializer, requires_grad: bool) -> Value:
        """A weight that belongs to no layer, as a `weight` statement declares."""
        full_name = self._prefix.qualify(name)
        self._claim(full_name)
        self.called.layer = full_name
        return self.weight(full_name, type, init, requires_grad)

    def weight(self, full_name: str, type: TensorType, init: Initializer, requires_grad: bool = True) -> Value:
        """The graph's weight of this name. It is created at its first use, and shared from then on."""
        if shared := self.graph.weights.get(full_name):
            if shared.type != type:
                message = f"the weight `{full_name}` is {type} here, but {shared.type} on line {shared.node.span.line}"
                raise Mistake(Code.SHARED_WEIGHT, message, "the same name shares weights; use another")
            if not requires_grad and isinstance(first := shared.node.op, Weight) and first.requires_grad:
                message = f"the weight `{full_name}` is frozen here, but not on line {shared.node.span.line}"
                raise Mistake(Code.SHARED_WEIGHT, message, "declare it before its first use")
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
        return self.emit(Weight(full_name, type, init, requires_grad))


@frozen
class LayerWeights:
    """Provides one layer's tensors: those that the call gives, or else weights called `name.suffix`.

    `init` is the call's own initializer, if it has one, and `dtype` is the type that the tensors get.
    """

    call: Call
    name: str
    init: Initializer | None
    dtype: DType

    def tensor(self, suffix: str, shape: Shape, given: Value | None, init: Initializer) -> Value:
        """The tensor that was `given`, checked and converted, or else a weight of the layer's own."""
        if given is None:
            self.call.graph.layers.add(self.name)
            init = replace(init, explicit=self.init is not None)
            return self.call.weight(f"{self.name}.{suffix}", TensorType(self.dtype, shape), init)
        self.call.require_shape(given, shape, f"`{suffix}` of `{self.call.name}`")
        complaint = f"needs a floating-point `{suffix}`, found {given.type}"
        self.call.expect(given.dtype.is_float, complaint, code=Code.DTYPE, argument=suffix)
        return converted(self.call, given, self.dtype)

    def weight(self, shape: Shape, given: Value | None, default: Initializer, suffix: str = "weight") -> Value:
        """The weight that was `given`, or else one of the layer's own, from the call's initializer or `default`."""
        return self.tensor(suffix, shape, given, self.init or default)

    def bias(
        self, shape: Shape, given: Value | bool | None, default: Initializer, suffix: str = "bias"
    ) -> Value | None:
        """The bias, if there is one: `given` is a tensor, true for a weight of the layer's own, or false or `None`.

        An initializer that is scaled by fan-in or fan-out does not apply to a vector, so with one the bias is zeros.
        """
        if given is None or given is False:
            return None
        init = ZEROS if self.init and self.init.kind in SCALED_BY_FAN else self.init or default
        return self.tensor(suffix, shape, None if given is True else given, init)
