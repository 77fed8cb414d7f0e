"""Random bodies of an ONNX `Scan`. Their sizes are few and often alike, so that an axis taken for another shows."""

import numpy as np
from onnx import TensorProto, ValueInfoProto, helper, numpy_helper

from support import normal
from support.case_drawing import Draw


class _Body:
    """The nodes of a step, and the shape of each tensor. In a shape, "N" is the batch, which is `batch` in the call."""

    def __init__(self, d, batch):
        self.d, self.batch, self.nodes, self.constants, self.shapes = d, batch, [], [], {}

    def sizes(self, shape):
        return [self.batch if size == "N" else size for size in shape]

    def constant(self, array):
        self.constants.append(numpy_helper.from_array(np.asarray(array), f"k{len(self.constants)}"))
        return self.constants[-1].name

    def weight(self, *shape):
        return self.constant(normal(*shape, seed=self.d.randrange(99)))

    def add(self, kind, inputs, shape, **attributes):
        self.nodes.append(helper.make_node(kind, inputs, [name := f"v{len(self.nodes)}"], **attributes))
        self.shapes[name] = list(shape)
        return name

    def step(self, x):
        """Applies one random operator to `x`, or none if that does not fit."""
        d, shape = self.d, self.shapes[x]
        axis = d.choice([len(shape) - 1, d.randrange(len(shape))])
        size, before, after = shape[axis], shape[:axis], shape[axis + 1 :]
        match d.choice(["pair"] * 4 + ["product", "weight", "slice", "cat", "reshape", "turn", "along"]):
            case "pair":
                others = [name for name, other in self.shapes.items() if _broadcast(shape, other)]
                other = d.choice(others)
                return self.add(d.choice(["Add", "Mul", "Sub"]), [x, other], _broadcast(shape, self.shapes[other]))
            case "product" if shape[-1] != "N":
                width = d.choice([shape[-1], 2 * shape[-1], 1])
                return self.add("MatMul", [x, self.weight(shape[-1], width)], [*shape[:-1], width])
            case "weight":
                own = [1 if each == "N" or d.flag() else each for each in shape[axis:]]
                return self.add("Mul", [x, self.weight(*own)], shape)
            case "slice" if size != "N":
                start = d.randrange(size)
                if d.flag() and len(shape) > 1:
                    index = self.constant(start - d.choice([0, size]))
                    return self.add("Gather", [x, index], before + after, axis=axis)
                stop = d.randint(start + 1, size)
                bounds = (self.constant([each]) for each in (start - d.choice([0, size]), stop, axis))
                return self.add("Slice", [x, *bounds], [*before, stop - start, *after])
            case "cat" if size != "N":
                other = d.choice([name for name, other in self.shapes.items() if other == shape])
                return self.add(
                    "Concat", [x, other], [*before, 2 * size, *after], axis=axis - d.choice([0, len(shape)])
                )
            case "reshape" if size != "N" and len(shape) < 4:
                factor = d.choice([each for each in (1, 2, 3) if size % each == 0])
                return self.reshaped(x, [*before, factor, size // factor, *after])
            case "turn":
                order = d.sample(range(len(shape)), len(shape))
                return self.add("Transpose", [x], [shape[k] for k in order], perm=order)
            case "along":
                if d.flag():
                    return self.add("Softmax", [x], shape, axis=axis)
                return self.add("ReduceMean", [x], [*before, 1, *after], axes=[axis])
        return x

    def reshaped(self, x, shape):
        return self.add("Reshape", [x, self.constant([-1 if size == "N" else size for size in shape])], shape)

    def fitted(self, x, state):
        """A next value for a state, from `x` if its shape can be made to fit."""
        shape, wanted = self.shapes[x], self.shapes[state]
        if shape.count("N") == wanted.count("N") and np.prod(self.sizes(shape)) == np.prod(self.sizes(wanted)):
            x = self.reshaped(x, wanted)
        elif shape[:-1] == wanted[:-1] and "N" not in (shape[-1], wanted[-1]):
            x = self.add("MatMul", [x, self.weight(shape[-1], wanted[-1])], wanted)
        elif _broadcast(shape, wanted) == wanted:
            x = self.add("Sub", [x, state], wanted)
        else:
            x = state
        return self.add("Tanh", [x], wanted)


def _broadcast(a, b):
    """The shape that two broadcast to, if they do and it has the batch once at most."""
    a, b = ([1] * (max(len(a), len(b)) - len(each)) + each for each in (a, b))
    shape = [q if p == 1 else p for p, q in zip(a, b)]
    return shape if all(q in (1, size) for q, size in zip(b, shape)) and shape.count("N") < 2 else None


def random_scan(seed):
    """A model, and inputs for it."""
    d = Draw(seed)
    body, rows = (
        _Body(d, d.choice([2, 3])),
        d.choice([["N"], ["N"], [3], [1], [], [1, "N"], [2, "N"], ["N", 3], [2, 3]]),
    )
    states, frames = ([f"{letter}{k}" for k in range(d.randint(1, 2))] for letter in "hx")
    for name in (*states, *frames):
        body.shapes[name] = d.choice([[*rows, 3]] * 4 + [[*rows, 2], [*rows, 1], [*rows, 2, 3], [3], rows or [1]])
    afters = []
    for state in states:
        x = d.choice([*states, *frames])
        for _ in range(d.randint(1, 5)):
            x = body.step(x)
        afters.append(body.fitted(x, state))
    shown = [body.step(d.choice([*body.shapes])) for _ in range(d.randint(0, 2))]
    shown = [body.add("Identity", [each], body.shapes[each]) for each in shown]

    def declared(names, *leading):
        return [helper.make_tensor_value_info(n, TensorProto.FLOAT, [*leading, *body.shapes[n]]) for n in names]

    steps, outputs = d.choice([3, "T"]), [f"y{k}" for k in range(len(afters + shown))]
    inner = helper.make_graph(body.nodes, "step", declared(states + frames), declared(afters + shown))
    node = helper.make_node("Scan", [name.upper() for name in states + frames], outputs, body=inner)
    node.attribute.append(helper.make_attribute("num_scan_inputs", len(frames)))
    inputs = declared(states) + declared(frames, steps)
    for each in inputs:
        each.name = each.name.upper()
    graph = helper.make_graph([node], "g", inputs, [ValueInfoProto(name=name) for name in outputs], body.constants)
    shapes = [[*[3] * (name in frames), *body.sizes(body.shapes[name])] for name in states + frames]
    arrays = [normal(*shape, seed=k) for k, shape in enumerate(shapes)]
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), arrays
