"""Small ONNX models, written by hand or drawn at random, and ONNX Runtime as their oracle."""

import contextlib
import io
import warnings
from dataclasses import dataclass, field

import numpy as np
import onnx
import onnx.parser
import onnxruntime

import cgraph
from support import assert_close, normal
from support.case_drawing import Draw


def parsed(text, opset=17, **constants):
    """`text` is a graph in ONNX's own syntax."""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(a), name) for name, a in constants.items())
    return model


def imported(model, folder=None, **options):
    """With a `folder`, it goes through a file."""
    if folder:
        onnx.save(model, folder / "model.onnx")
    return cgraph.compile(folder / "model.onnx" if folder else model, **{"device": "cpu", "precision": "f32"} | options)


def exported(module, examples, axes=(), dynamo=False, **options):
    """What PyTorch's exporter makes of a module. For each input in turn, `axes` names the dynamic axes."""
    import torch

    names, file = [f"x{k}" for k in range(len(examples))], io.BytesIO()
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(None):
        if dynamo:
            return torch.onnx.export(module.eval(), tuple(examples), dynamic_shapes=axes or None, **options).model_proto
        options |= {"input_names": names, "dynamic_axes": dict(zip(names, axes))}
        torch.onnx.export(module.eval(), tuple(examples), file, dynamo=False, **options)
    return onnx.load_from_string(file.getvalue())


def by_runtime(model, *inputs):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model if isinstance(model, str) else model.SerializeToString(), options)
    return session.run(None, {each.name: array for each, array in zip(session.get_inputs(), inputs, strict=True)})


def assert_same(results, expected, tolerance=2e-5, context=""):
    for result, wanted in zip(results if isinstance(results, tuple) else [results], expected, strict=True):
        assert_close(result, wanted, tolerance, context)


@dataclass
class OneNode:
    """The `inputs` are all of the node's, in order. Those that are not `fed` are constants."""

    kind: str
    inputs: list
    attributes: dict
    opset: int = 19
    outputs: int = 1
    fed: tuple = (0,)
    dynamic: dict = field(default_factory=dict)

    @property
    def arrays(self):
        return [self.inputs[k] for k in self.fed]

    @property
    def model(self):
        helper, names = onnx.helper, ["" if array is None else f"in{k}" for k, array in enumerate(self.inputs)]
        node = helper.make_node(self.kind, names, [f"out{k}" for k in range(self.outputs)], **self.attributes)
        graph = helper.make_graph([node], "g", [], [onnx.ValueInfoProto(name=name) for name in node.output])
        for k, (name, array) in enumerate(zip(names, self.inputs)):
            if k in self.fed:
                shape = [self.dynamic.get((k, axis), size) for axis, size in enumerate(array.shape)]
                graph.input.append(
                    helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), shape)
                )
            elif name:
                graph.initializer.append(onnx.numpy_helper.from_array(array, name))
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=9)

    def expected(self):
        """ONNX Runtime lacks `layout=1`, so it is given the same problem with time first."""
        if not self.attributes.get("layout"):
            return by_runtime(self.model, *self.arrays)
        inputs = [a.swapaxes(0, 1) if a is not None and k in (0, 5, 6) else a for k, a in enumerate(self.inputs)]
        plain = OneNode(self.kind, inputs, self.attributes | {"layout": 0}, self.opset, self.outputs, self.fed)
        sequence, *finals = plain.expected()
        return [sequence.transpose(2, 0, 1, 3), *(final.swapaxes(0, 1) for final in finals)]


def random_node(kind, seed):
    d = Draw(f"{kind} {seed}")
    node = DRAWERS[kind](d, kind, lambda *shape: normal(*shape, seed=d.randrange(1 << 30)))
    share = 0 if "output_shape" in node.attributes else 0.4
    node.dynamic = {(0, axis): f"d{axis}" for axis in range(node.inputs[0].ndim) if d.random() < share}
    return node


def _window(d, axes, most):
    attributes = {"kernel_shape": d.ints(axes, 1, 4), "strides": d.ints(axes, 1, 3)}
    attributes["auto_pad"] = d.choice(["NOTSET"] * 3 + ["VALID", "SAME_UPPER", "SAME_LOWER"])
    if attributes["auto_pad"] == "NOTSET":
        pads = [d.randint(0, most(size)) for size in attributes["kernel_shape"] * 2]
        attributes |= {"pads": d.choice([pads, pads[:axes] * 2]), "dilations": d.ints(axes, 1, 2)}
    elif attributes["auto_pad"] != "VALID":  # ONNX Runtime pads by a negative amount, or gives a short result
        attributes["strides"] = list(map(min, attributes["strides"], attributes["kernel_shape"]))
    return attributes


def _convolution(d, kind, tensor):
    axes, groups = d.randint(1, 3), d.choice([1, 1, 2, 4])
    channels, out, attributes = d.randint(1, 4), d.randint(1, 4), _window(d, axes, lambda size: 2) | {"group": groups}
    sizes, kernel = d.ints(axes, 7, 10), attributes["kernel_shape"]
    if kind == "ConvTranspose" and "SAME" not in attributes["auto_pad"]:
        attributes["output_padding"] = [d.randrange(stride) for stride in attributes["strides"]]
        if d.random() < 0.3 and attributes.pop("pads", None):
            steps = zip(sizes, attributes["strides"], kernel, attributes["dilations"])
            attributes["output_shape"] = [(n - 1) * s + (k - 1) * e + 1 - d.randint(0, 3) for n, s, k, e in steps]
    filters = tensor(*((out * groups, channels) if kind == "Conv" else (channels * groups, out)), *kernel)
    inputs = [tensor(d.randint(1, 3), channels * groups, *sizes), filters, *[tensor(out * groups)] * d.flag()]
    return OneNode(kind, inputs, attributes, d.choice([7, 11, 22]), fed=(0, 1) if d.random() < 0.2 else (0,))


def _pool(d, kind, tensor):
    axes = d.randint(1, 3)
    attributes = _window(d, axes, lambda size: size - 1)
    attributes |= {"ceil_mode": int(d.flag())} if "pads" in attributes else {}
    if kind == "AveragePool" and not (attributes.get("ceil_mode") and 2 in attributes["dilations"]):
        attributes["count_include_pad"] = int(d.flag())
    return OneNode(kind, [tensor(2, d.randint(1, 3), *d.ints(axes, 7, 11))], attributes, 22)


def _recurrent(d, kind, tensor):
    steps, batch, features, hidden = d.randint(1, 7), d.randint(1, 4), d.width(), d.choice([3, 4, 16, 40])
    attributes = {"hidden_size": hidden, "direction": d.choice(["forward", "reverse", "bidirectional"])}
    count, gates = 1 + (attributes["direction"] == "bidirectional"), {"LSTM": 4, "GRU": 3, "RNN": 1}[kind] * hidden
    attributes |= {"linear_before_reset": int(d.flag())} if kind == "GRU" else {}
    attributes |= {"input_forget": 1} if kind == "LSTM" and d.random() < 0.15 else {}
    attributes |= {"clip": 0.75} if d.random() < 0.2 else {}
    if d.random() < 0.3:
        names = ["Sigmoid", "Tanh", "Relu", "HardSigmoid", "Softsign"] if kind != "RNN" else ["Tanh", "Relu", "Sigmoid"]
        chosen = d.choices(names, k={"LSTM": 3, "GRU": 2, "RNN": 1}[kind] * count)
        attributes["activations"] = chosen
        if hard := chosen.count("HardSigmoid"):
            attributes |= {
                "activation_alpha": [0.25, 0.125, 0.3, 0.4, 0.1, 0.2][:hard],
                "activation_beta": [0.4] * hard,
            }
    layout = int(d.random() < 0.3)
    lengths = np.array([d.randint(0, steps) for _ in range(batch)], np.int32)
    optional = [tensor(count, 2 * gates), lengths, *(tensor(count, batch, hidden) for _ in range(1 + (kind == "LSTM")))]
    optional += [tensor(count, 3 * hidden)] * (kind == "LSTM" and d.flag())
    matrices = [tensor(count, gates, size) / np.float32(size**0.5) for size in (features, hidden)]
    inputs = [tensor(steps, batch, features), *matrices, *(each if d.flag() else None for each in optional)]
    inputs = [a.swapaxes(0, 1) if layout and a is not None and k in (0, 5, 6) else a for k, a in enumerate(inputs)]
    fed = [
        k
        for k, each in enumerate(inputs)
        if each is not None and (k == 0 or d.random() < (0.7 if 4 <= k <= 6 else 0.1))
    ]
    return OneNode(kind, inputs, attributes | {"layout": layout}, 14, 2 + (kind == "LSTM"), tuple(fed))


def _resize(d, kind, tensor):
    x, mode = tensor(2, 3, *d.ints(2, 3, 9)), d.choice(["nearest", "linear"])
    ways = ["half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"]
    attributes = {"mode": mode, "coordinate_transformation_mode": d.choice(ways)}
    attributes["nearest_mode"] = d.choice(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
    if d.flag():
        return OneNode(kind, [x, None, None, np.array([2, 3, *d.ints(2, 2, 14)])], attributes)
    whole = attributes["coordinate_transformation_mode"] == "align_corners"
    scales = np.array([1, 1, *d.choices([1, 2, 3] if whole else [0.75, 1, 1.5, 2, 3, 2.25], k=2)], np.float32)
    if d.random() < 0.3:
        older = ("Upsample", 9) if min(scales) >= 1 and d.flag() else ("Resize", 10)
        return OneNode(older[0], [x, scales], {"mode": mode}, older[1])
    return OneNode(kind, [x, None, scales], attributes)


def _slice(d, kind, tensor):
    x, axes = tensor(*d.ints(3, 5, 7)), d.sample([0, -2, 2], d.randint(1, 3))
    steps = d.choices([1, 1, 2, -1, -3], k=len(axes))
    starts, ends = ([d.choice([d.randint(-5, 9), d.randint(-5, 5), 2**63 - 1]) for _ in axes] for _ in range(2))
    ends = [-(2**63) if d.random() < 0.2 else end for end in ends]
    return OneNode(kind, [x, *map(np.array, (starts, ends, axes, steps))], {})


def _pad(d, kind, tensor):
    mode = d.choice(["constant", "reflect", "edge", "wrap"])
    return OneNode(kind, [tensor(*d.ints(3, 6, 8)), np.array(d.ints(6, -1, 3)), np.float32(1.5)], {"mode": mode})


DRAWERS = {"Conv": _convolution, "ConvTranspose": _convolution, "MaxPool": _pool, "AveragePool": _pool}
DRAWERS |= {"LSTM": _recurrent, "GRU": _recurrent, "RNN": _recurrent, "Resize": _resize, "Slice": _slice, "Pad": _pad}


def small_model(body, functions="", **constants):
    """Its input is `x`, and its output `y`."""
    head = '<domain: "local", opset_import: ["": 19, "local": 1]>'
    model = parsed(f"g (float[N] x) => (float[] y) {{ {body} }} {functions.replace('def', head)}", 19, **constants)
    model.opset_import.add(domain="local", version=1)
    model.graph.output[0].ClearField("type")
    return model
