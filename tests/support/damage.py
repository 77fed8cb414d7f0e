"""Damages valid files at random: their bytes, or one field of a structure that stays readable."""

import math
import re

import numpy as np
import onnx

from cgraph.compiler.importers.from_onnx.walking import CONVERTERS
from support import normal
from support.onnx_models import DRAWERS, parsed, random_node

INTEGERS = [0, 1, -1, 2, -2, 3, 7, 33, 1000, 70_000, 10**7, -(10**7), 2**31 - 1, 2**31, 2**40, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -0.0, -1.0, 0.5, 1e-30, 1e9, 3e38, math.inf, -math.inf, math.nan]
NAMES = [
    "",
    "y",
    "x",
    "relu",
    "weight",
    "True",
    "²",
    "état",
    '"',
    "a\\",
    "a\nb",
    "{x}",
    "*/",
    "../a",
    "\0",
    "</script>",
]

_GRAPHS = [
    """s = Shape(x) n = Gather(s, two) p = Mul(n, two) r = Range(nought, p, two) f = Cast<to = 1>(r) a = Add(x, f)
    c = ConstantOfShape<value = float[1] {2}>(s) b = Div(a, c) e = Expand(b, s) t = Tile(e, counts) y = Flatten(t)""",
    """m = ReduceMean<axes = [0, 1, 2], keepdims = 0>(x) c = Greater(m, half) y = If(c) <
    then_branch = a () => (float[] p) { k = Constant<value_floats = [1.0]>() p = Mul(x, k) },
    else_branch = b () => (float[] q) { q = local.Leaky<slope = 0.5>(x) }>""",
    """a, b = Split<axis = 1>(x, halves) s = SequenceConstruct(a, b) c = SequenceAt(s, nought)
    d = Concat<axis = 1>(c, b) e = SplitToSequence<axis = 1>(d) f = ConcatFromSequence<axis = 1>(e)
    g = Unsqueeze(f, first) y = Squeeze(g, first)""",
    """a = BatchNormalization(x, v, v, v, v) b = InstanceNormalization(a, v, v) c = Transpose<perm = [0, 2, 1]>(b)
    d = LayerNormalization(c, v, v) e = MatMul(d, w) f = Reshape(e, rows) g = Gemm<transB = 1>(f, w, v)
    y = Softmax(g)""",
    """a = Gather(w, halves) b = ScatterND(w, places, a) c = GatherND(b, places) d = Trilu(c) e = PRelu(d, v)
    f = Clip(e, half) g = ArgMax(f) h = ReduceProd(g) i = Pow(x, h) j = LRN<size = 3>(i) y = ReduceL2<axes = [1]>(j)""",
    """a = Reshape(x, signal) b = STFT(a, two, v) c = Transpose<perm = [0, 3, 1, 2]>(b) d = Concat<axis = 1>(c, c)
    e = DepthToSpace<blocksize = 2>(d) f = GlobalMaxPool(e) g = Size(x) h = Mod(g, two) i = CastLike(h, f)
    y = Max(f, i)""",
    """s = Shape(x) n = Gather(s, two) h0 = Gather<axis = 2>(x, nought) e = SequenceEmpty() go = Less(nought, n)
    k, h, l, z, o = Loop(n, go, nought, h0, e, x) <body = b (int64 i, bool on, int64 t, float[2, 4] a,
    seq(float[2, 4]) m, float[2, 4, T] u) => (bool more, int64 j, float[2, 4] g, seq(float[2, 4]) q, float[2, 4, T] u,
    float[2, 4] r) { f = Gather<axis = 2>(u, t) p = MatMul(a, w) d = Add(p, f) g = Tanh(d) j = Add(t, two)
    more = Less(j, n) q = SequenceInsert(m, f) r = Softmax(g) }> c = ConcatFromSequence<axis = 0, new_axis = 1>(l)
    y = Sum(c, o, h)""",
    """h, y = Scan(v, x) <num_scan_inputs = 1, scan_input_axes = [1], scan_output_directions = [1], body = b
    (float[4] a, float[2, T] f) => (float[4] g, float[2, T] r) { m = ReduceMean<keepdims = 0>(f) p = MatMul(a, w)
    g = Mul(p, m) n = ReduceMax(g) r = Add(f, n) }>""",
    """s = Shape(x) n = Gather(s, two) c = Greater(n, two) y = If(c) <
    then_branch = a () => (float[A, B, C] p) { p = MaxPool<kernel_shape = [3]>(x) },
    else_branch = b () => (float[A, B, C] q) { q = Gather<axis = 2>(x, first) }>""",
    """a = Transpose<perm = [0, 2, 1]>(x) q, s, z = DynamicQuantizeLinear(a) m = MatMulInteger(q, octets, z, zero)
    f = Cast<to = 1>(m) g = Mul(f, s) r = QuantizeLinear(g, scale, zero)
    p = QLinearMatMul(r, half, zero, octets, half, zero, scale, zero) y = DequantizeLinear<axis = 2>(p, v)""",
]
_LEAKY = """<domain: "local", opset_import: ["": 17]>
Leaky <slope> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }"""
_CONSTANTS = {"nought": 0, "two": 2, "first": [0], "halves": [2, 2], "counts": [1, 2, 1], "rows": [-1, 4]}
_CONSTANTS |= {"places": [[1], [3]], "signal": [0, -1, 1], "half": np.float32(0.5), "v": normal(4) ** 2}
_CONSTANTS |= {
    "w": normal(4, 4),
    "scale": np.float32(5),
    "zero": np.uint8(7),
    "octets": np.uint8(9 * normal(4, 4) ** 2),
}


def written_models():
    for body in _GRAPHS:
        used = {name: array for name, array in _CONSTANTS.items() if name in re.findall(r"\w+", body)}
        model = parsed(f"g (float[2, 4, T] x) => (float[] y) {{ {body} }} {_LEAKY * ('local' in body)}", **used)
        model.opset_import.add(domain="local", version=1)
        yield model


def valid_model(random):
    if random.random() < 0.7:
        return random.choice([*written_models()])
    return random_node(random.choice([*DRAWERS]), random.randrange(100)).model


def damaged_bytes(data, random):
    data = bytearray(data)
    for _ in range(random.randint(1, 3)):
        place = random.randint(0, len(data))
        data[place : place + random.choice([0, 1, 1, 1, 1, 8])] = random.randbytes(random.choice([0, 1, 1, 1, 1, 8]))
    return bytes(data)


def damaged_model(model, random):
    """In place."""
    for _ in range(random.randint(1, 3)):
        every = [*parts(model)]
        kind = random.choice([onnx.TensorProto, onnx.AttributeProto, onnx.NodeProto, object])
        part = random.choice([each for each in every if isinstance(each, kind)] or every)
        if isinstance(part, onnx.TensorProto) and random.random() < 0.8:
            _change_tensor(part, random)
        else:
            tensors = [name for node in model.graph.node for name in (*node.input, *node.output)]
            _change_field(part, random, [*CONVERTERS, "Constant"], tensors + NAMES)
    return model


def parts(message):
    yield message
    for field, value in message.ListFields():
        for each in (value if hasattr(value, "extend") else [value]) if field.message_type else ():
            yield from parts(each)


def _change_tensor(tensor, random):
    """Its data still fit its type."""
    try:
        array = onnx.numpy_helper.to_array(tensor).copy()
    except (ValueError, TypeError, KeyError, onnx.checker.ValidationError):  # it has been damaged already
        return
    if array.dtype.kind not in "fiub":
        return
    with np.errstate(all="ignore"):
        if array.size and random.random() < 0.6:
            array.flat[random.randrange(array.size)] = np.array(
                random.choice(FLOATS if array.dtype.kind == "f" else INTEGERS)
            ).astype(array.dtype)
        elif random.random() < 0.5:
            array = array.astype(random.choice(["f2", "f4", "f8", "i4", "i8", "u1", "?"]))
        else:
            array = np.resize(array, random.choices([0, 1, 1, 2, 4], k=random.randint(0, 4)))
    tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))


def _change_field(message, random, operators, names):
    present = [field for field, _ in message.ListFields()]
    field = random.choice(present if present and random.random() < 0.85 else list(message.DESCRIPTOR.fields))
    choices = {
        field.CPPTYPE_INT64: INTEGERS,
        field.CPPTYPE_ENUM: [*field.enum_type.values_by_number] if field.enum_type else [],
        field.CPPTYPE_FLOAT: FLOATS,
        field.CPPTYPE_STRING: operators if field.name == "op_type" else names,
    }
    value, old = random.choice(choices.get(field.cpp_type, range(30))), getattr(message, field.name)
    value = value.encode() if field.type == field.TYPE_BYTES else value
    if not hasattr(old, "extend"):
        if field.message_type or random.random() < 0.1:
            message.ClearField(field.name)
        else:
            setattr(message, field.name, value)
    elif not old or random.random() < 0.2:
        old.extend([value] if not field.message_type else [random.choice(old) if old else old.add()])
    elif field.message_type or random.random() < 0.2:
        del old[random.randrange(len(old))]
    else:
        old[random.randrange(len(old))] = value
