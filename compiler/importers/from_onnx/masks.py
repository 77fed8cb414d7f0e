"""Rewrites `x[mask] = values`, which exporters write with `NonZero`, so that no size depends on the mask's values."""

import copy
from typing import Any

import onnx

from cgraph.grammar import limits


def nodes_with_masks(graph: Any) -> list[Any]:
    """The nodes, with each such `ScatterND` given the mask itself for indices, and the values before they were fitted.

    A file repeats or cuts the values to as many rows as the mask selects. A valid one can have no other count, so how
    it works that out does not matter.
    """
    if all(node.op_type != "NonZero" for node in graph.node):
        return list(graph.node)
    makers = {name: node for node in graph.node for name in node.output if node.domain in ("", "ai.onnx")}
    stored = {tensor.name: tensor for tensor in graph.initializer}
    taken = {name for node in graph.node for name in (*node.input, *node.output)}

    def made_by(name: str, kind: str, least: int = 1) -> Any:
        node = makers.get(name)
        return node if node and node.op_type == kind and len(node.input) >= least else None

    def constant(name: str) -> Any:
        node = made_by(name, "Constant", 0)
        return node.attribute[0].t if node and node.attribute and node.attribute[0].HasField("t") else stored.get(name)

    def holds(name: str, number: int) -> bool:
        if (tensor := constant(name)) is None or tensor.data_type != onnx.TensorProto.INT64 or [*tensor.dims] != [1]:
            return False
        return [*tensor.int64_data] == [number] or tensor.raw_data == number.to_bytes(8, "little", signed=True)

    def unfitted(name: str) -> Any:
        if repeated := made_by(name, "Expand"):
            return repeated.input[0]
        flat = made_by(name, "Reshape", 2)
        if flat and holds(flat.input[1], -1) and (repeated := made_by(flat.input[0], "Expand", 2)):
            value, shape = repeated.input[:2]
            is_number = constant(value) is not None and set(constant(value).dims) <= {1}
            return value if is_number or made_by(shape, "ReduceSum") else name
        cut = made_by(name, "Slice", 4)
        return cut.input[0] if cut and len(cut.input) == 4 and all(holds(k, 0) for k in cut.input[1::2]) else name

    def by_rows(data: str, chosen: str, values: str, stem: str) -> list[Any]:
        """If a mask selects whole rows, nodes whose last two give it and its values: one row, or one for each place."""
        spread, flat = made_by(chosen, "Expand", 2), made_by(values, "Reshape", 2)
        shape, repeated = spread and made_by(spread.input[1], "Shape"), flat and made_by(flat.input[0], "Expand", 2)
        if not (shape and shape.input[0] == data and all((a.name, a.i) == ("start", 0) for a in shape.attribute)):
            return []
        sizes = repeated and holds(flat.input[1], -1) and made_by(repeated.input[1], "Concat", 2)
        rows, axes = spread.input[0], 0
        while axes < limits.RANK and (wider := made_by(rows, "Unsqueeze", 2)) and holds(wider.input[1], -1):
            rows, axes = wider.input[0], axes + 1
        if not (axes and sizes and len(sizes.input) == 2 and made_by(sizes.input[0], "ReduceSum")):
            return []
        one, least, full, count, last, wanted, first, mask, given = (f"{stem}.{k}" for k in range(9))
        make = onnx.helper.make_node
        return [
            make("Constant", [], [one], value_ints=[1]),
            make("Concat", [one, sizes.input[1]], [least], axis=0),
            make("Expand", [repeated.input[0], least], [full]),
            make("Shape", [full], [count], end=1),
            make("Shape", [data], [last], start=-axes),
            make("Concat", [count, last], [wanted], axis=0),
            make("Shape", [data], [first], end=-axes),
            make("Expand", [rows, first], [mask]),
            make("Reshape", [full, wanted], [given]),
        ]

    nodes: list[Any] = []
    for node in graph.node:
        rows = made_by(node.input[1], "Transpose") if node.op_type == "ScatterND" and len(node.input) == 3 else None
        search = rows and all([*each.ints] == [1, 0] for each in rows.attribute) and made_by(rows.input[0], "NonZero")
        if search and (mask := f"mask {len(nodes)}") not in taken:
            node, chosen, values = copy.copy(node), search.input[0], unfitted(node.input[2])
            parts = by_rows(node.input[0], chosen, values, mask)
            if parts and taken.isdisjoint(part.output[0] for part in parts):
                chosen, values = (part.output[0] for part in parts[-2:])
                nodes += parts
            node.input[1:] = [mask, values]
            nodes.append(onnx.helper.make_node("Cast", [chosen], [mask], to=onnx.TensorProto.BOOL))
        nodes.append(node)
    return nodes
