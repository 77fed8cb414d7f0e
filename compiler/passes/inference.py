"""Drops what matters only in training."""

from dataclasses import replace

from cgraph.compiler.ir.graph import Builder, Graph, Node, Op, Value
from cgraph.compiler.ir.rewrite import keep, rewrite
from cgraph.compiler.ops.training import TrainingOnly
from cgraph.compiler.recurrence.recurrent import Recurrent
from cgraph.compiler.recurrence.scan import Scan


def for_inference(graph: Graph, dropped: type[TrainingOnly] = TrainingOnly) -> Graph:
    """The graph without the operations of the `dropped` kind, in cells too, and without its layers' `dropout`."""

    def drop(builder: Builder, op: Op, node: Node) -> Value | tuple[Value, ...] | None:
        if isinstance(op, dropped):
            return op.input
        if isinstance(op, Recurrent) and op.dropout:
            return keep(builder.graph, replace(op, dropout=0), node)
        if isinstance(op, Scan) and (cell := op.cell.rewritten(drop)) is not op.cell:
            return keep(builder.graph, replace(op, cell=cell), node)
        return None

    return rewrite(graph, drop)
