"""The pointwise operations that a kernel applies to its result before storing it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import field, replace

from cgraph.compiler.ir.graph import Value
from cgraph.compiler.ir.traits import Elementwise
from cgraph.compiler.kernels.cudnn_graph import CudnnExpr, Operand, Unfusable
from cgraph.compiler.kernels.loops import Element, Job, jobs_kernel
from cgraph.compiler.kernels.program import CudaKernel
from cgraph.compiler.kernels.views import View
from cgraph.compiler.kernels.writer import Index, Writer, c_literal
from cgraph.grammar.frozen import frozen

_MAX_FUSED = 32


@frozen
class Fusable(Elementwise):
    """An elementwise operation that can be written as a C expression, and perhaps as cuDNN operations."""

    @property
    def is_cheap(self) -> bool:
        """Whether it takes about one instruction."""
        raise NotImplementedError

    def cuda(self, operands: Mapping[Value, str]) -> str:
        """Its C expression, given that of each operand."""
        raise NotImplementedError

    def cudnn(self, operands: Mapping[Value, Operand]) -> Operand:
        """Its cuDNN expression, given that of each operand. Raises `Unfusable` if cuDNN has none."""
        raise NotImplementedError


@frozen
class Epilogue:
    """The elementwise operations that are fused after a kernel's leading operation.

    head: the leading operation's result, or `None` if the whole kernel is elementwise.
    operations: pairs of a result and its operation, in running order.
    views: where the other operands lie, with the output's rank.
    bias: what is added to the head first, if anything.
    stores: where it also stores some results before the last.
    """

    head: Value | None
    operations: tuple[tuple[Value, Fusable], ...]
    views: Mapping[Value, View]
    bias: View | None = None
    stores: Mapping[Value, View] = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        names = [op.name for _, op in self.operations]
        return names if self.bias is None else ["bias", *names]

    @property
    def instructions(self) -> int:
        """About how many instructions it takes for one element."""
        return 1 + sum(1 if op.is_cheap else 8 for _, op in self.operations)

    def with_bias(self, bias: View | None) -> Epilogue:
        return replace(self, bias=bias)

    def before_mask(self) -> Epilogue:
        """This epilogue without its final mask, or itself if it has none.

        A final mask is a last `where` that only puts a number where a given tensor is false.
        """
        if not self.operations or self.stores or (last := self.operations[-1][1]).name != "where":
            return self
        mask, kept, fill = last.arguments().values()
        before = self.operations[-2][0] if len(self.operations) > 1 else self.head
        if mask not in self.views or kept != before or isinstance(fill, Value):
            return self
        read = {operand for _, op in self.operations[:-1] for operand in op.operands}
        return replace(self, operations=self.operations[:-1], views={v: self.views[v] for v in self.views if v in read})

    @property
    def final_mask(self) -> View | None:
        """Where the condition of its final mask lies, if it has one."""
        return None if self.before_mask() is self else self.views[self.operations[-1][1].operands[0]]

    def masking(self, output: View) -> CudaKernel:
        """The kernel that applies the final mask to an `output` that was stored `before_mask`.

        It reads none of the output, and writes only what is masked.
        """
        value, op = self.operations[-1]
        condition, kept = op.operands
        mask = self.views[condition]

        def blank(writer: Writer, index: Index) -> None:
            with writer.block(f"if (!*({writer.address(mask, index)}))"):
                fill = op.cuda({condition: "false", kept: c_literal(0, value.dtype)})
                writer.store(output, index, writer.variable(value.dtype, fill))

        return jobs_kernel("mask", Job(output, blank, [axis for axis, size in enumerate(mask.shape) if size == 1]))

    def write(self, writer: Writer, index: Index, head: str | None, known: Mapping[Value, str] | None = None) -> str:
        """Writes the code for one index, starting from the C expression `head`. Gives the result's variable.

        The `known` operands are in variables already.
        """
        variables = {value: (known or {}).get(value) or writer.load(view, index) for value, view in self.views.items()}
        if self.head and head:
            if self.bias:
                head = writer.variable(self.head.dtype, f"{head} + {writer.load(self.bias, index)}")
            variables[self.head] = head
        for value, op in self.operations:
            head = variables[value] = writer.variable(value.dtype, op.cuda(variables))
            if value in self.stores:
                writer.store(self.stores[value], index, head)
        assert head is not None
        return head

    def after(self, element: Element) -> Element:
        """The element that applies this epilogue to the value of `element`."""
        return lambda writer, index: self.write(writer, index, element(writer, index))

    def fuse(self, head: CudnnExpr, tensor: Callable[[View], View]) -> CudnnExpr:
        """Continues the cuDNN expression `head` with this epilogue, or raises `Unfusable`.

        `tensor` brings a view into that graph's shape and layout.
        """
        assert self.head is not None
        if len(self.operations) > _MAX_FUSED:
            raise Unfusable(f"it has more than {_MAX_FUSED} operations")
        if self.stores:
            raise Unfusable("it has several results")
        result: Operand = head + tensor(self.bias) if self.bias else head
        operands: dict[Value, Operand] = {self.head: result}
        last = self.operations[-1][0] if self.operations else self.head
        for value in (last, *self.views):
            if not value.dtype.is_float or value.dtype.compute_type != self.head.dtype.compute_type:
                raise Unfusable(f"it reads or writes {value.dtype}")
        operands |= {value: tensor(view) for value, view in self.views.items()}
        for value, op in self.operations:
            # cuDNN works in f32 throughout, and rounds only as it stores.
            rounds = op.name == "cast" and "lazy" not in op.arguments()
            if rounds and value != last and value.dtype != self.head.dtype.compute_type:
                raise Unfusable(f"it converts to {value.dtype} on the way")
            result = operands[value] = op.cudnn(operands)
        if not isinstance(result, CudnnExpr):
            raise Unfusable("its result does not come from cuDNN")
        return result
