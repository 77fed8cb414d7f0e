"""cuDNN operation graphs, and the means to build them from ordinary arithmetic."""

from __future__ import annotations

from cgraph.compiler.ir.types import DType
from cgraph.compiler.kernels.step import CudnnStep, tensor_of
from cgraph.compiler.kernels.views import View, allocate
from cgraph.grammar.frozen import frozen

_MIRRORED = {"add": "add", "mul": "mul", "max": "max", "min": "min", "cmp_eq": "cmp_eq", "cmp_neq": "cmp_neq"}
_MIRRORED |= {"cmp_lt": "cmp_gt", "cmp_gt": "cmp_lt", "cmp_le": "cmp_ge", "cmp_ge": "cmp_le"}


@frozen
class CudnnOperation:
    """One operation of a cuDNN graph.

    kind: the frontend's method that adds it.
    operands: numbers that count through the graph's inputs, and then its operations' results.
    attributes: the method's other arguments, by name.
    """

    kind: str
    operands: tuple[int, ...]
    attributes: tuple[tuple[str, object], ...] = ()


@frozen
class CudnnGraph(CudnnStep):
    """A convolution or matrix product and its epilogue, as one graph of the cuDNN frontend.

    `algorithm` is the family of engines that may run it: "gemm", "winograd" or "fft".
    """

    kind, title = "cudnn_graph", "cuDNN graph"

    inputs: tuple[View, ...]
    operations: tuple[CudnnOperation, ...]
    output: View
    tensor_cores: bool
    algorithm: str = "gemm"

    @property
    def summary(self) -> str:
        return " > ".join(operation.kind for operation in self.operations)

    def call(self) -> dict[str, object]:
        return {
            "tensor_cores": self.tensor_cores,
            "algorithm": self.algorithm,
            "inputs": [{"id": k, **tensor_of(view)} for k, view in enumerate(self.inputs)],
            "operations": [
                {"id": k, "kind": operation.kind, "operands": operation.operands, **dict(operation.attributes)}
                for k, operation in enumerate(self.operations, start=len(self.inputs))
            ],
            "output": tensor_of(self.output),
        }


class Unfusable(Exception):
    """An epilogue cannot, or should not, join a cuDNN graph. The message says why."""


@frozen(eq=False)
class CudnnExpr:
    """A cuDNN expression: one operation on its operands, with the same shape as the graph's output."""

    kind: str
    operands: tuple[Operand, ...]
    attributes: tuple[tuple[str, object], ...] = ()

    def __add__(self, other: Operand) -> CudnnExpr:
        return apply("add", self, other)

    def __sub__(self, other: Operand) -> CudnnExpr:
        return apply("sub", self, other)

    def __mul__(self, other: Operand) -> CudnnExpr:
        return apply("mul", self, other)

    def __truediv__(self, other: Operand) -> CudnnExpr:
        return apply("div", self, other)

    def __lt__(self, other: Operand) -> CudnnExpr:
        return apply("cmp_lt", self, other)

    def __gt__(self, other: Operand) -> CudnnExpr:
        return apply("cmp_gt", self, other)


Operand = CudnnExpr | View | float


def apply(kind: str, *operands: Operand, **attributes: object) -> CudnnExpr:
    """A pointwise operation as a cuDNN expression.

    cuDNN broadcasts only the later operands, so an expression has to come first. Where it comes last, the operation is
    turned round if it can be, and is otherwise `Unfusable`.
    """
    first, last = operands[0], operands[-1]
    if isinstance(first, CudnnExpr):
        return CudnnExpr(kind, operands, tuple(attributes.items()))
    if isinstance(last, CudnnExpr):
        if kind in _MIRRORED:
            return CudnnExpr(_MIRRORED[kind], (last, first))
        if kind == "sub":
            return apply("neg", last) + first
        if kind == "div":
            return apply("reciprocal", last) * first
    raise Unfusable(f"cuDNN's `{kind}` must start from the convolution's or product's result")


def select(condition: Operand, then: Operand, otherwise: Operand) -> CudnnExpr:
    """`where` as a cuDNN expression. All three operands must be expressions, or it is `Unfusable`."""
    if not isinstance(condition, CudnnExpr) or not isinstance(then, CudnnExpr) or not isinstance(otherwise, CudnnExpr):
        raise Unfusable("cuDNN selects only between values computed in the same graph")
    return CudnnExpr("binary_select", (then, otherwise, condition))


def to_graph(result: CudnnExpr, output: View, tensor_cores: bool, algorithm: str = "gemm") -> CudnnGraph:
    """Flattens an expression into the graph that writes its `result` to `output`. Numbers become constant tensors."""
    expressions: dict[CudnnExpr, None] = {}
    tensors: dict[View | float, None] = {}

    def visit(operand: Operand) -> None:
        if not isinstance(operand, CudnnExpr):
            tensors[operand] = None
        elif operand not in expressions:
            for inner in operand.operands:
                visit(inner)
            expressions[operand] = None

    visit(result)
    # cuDNN loses an operand of a convolution if both are one tensor, so the product has an input for each.
    head, *rest = expressions
    factors = [each for each in head.operands if isinstance(each, View)]
    inputs = [*factors, *(each for each in tensors if each not in factors)]
    number = {operand: position for position, operand in enumerate([*inputs, *expressions])}
    ones = (1,) * output.rank
    return CudnnGraph(
        tuple(t if isinstance(t, View) else allocate(DType.F32, ones, constant=float(t)) for t in inputs),
        (
            CudnnOperation(head.kind, tuple(range(len(factors))), head.attributes),
            *(CudnnOperation(t.kind, tuple(number[o] for o in t.operands), t.attributes) for t in rest),
        ),
        output,
        tensor_cores,
        algorithm,
    )
