"""ONNX files against ONNX Runtime, ONNX's own node tests, and what users see of the program."""

import contextlib
import re
import subprocess
import sys
import warnings
from collections import OrderedDict

import numpy as np
import onnx
import pytest
import torch
from support import EXAMPLES, assert_close, command, normal, operations, pretrained
from support.onnx_models import DRAWERS, OneNode, assert_same, by_runtime, exported, imported, parsed, random_node

import cgraph
from cgraph.compiler.importers.from_onnx.walking import CONVERTERS


def refusal(model):
    with pytest.raises(cgraph.CompileError) as caught:
        imported(model)
    (diagnostic,) = caught.value.diagnostics
    assert diagnostic.code == "E0301"
    return str(caught.value)


@pytest.mark.parametrize("kind", DRAWERS)
def test_random_nodes_agree_with_onnx_runtime(kind, device, tmp_path):
    for seed in range(30 if device == "cpu" else 16):
        node = random_node(kind, seed)
        model = imported(node.model, tmp_path, device=device)
        assert_same(model(*node.arrays), node.expected(), 5e-5, model.source)


@pytest.mark.parametrize("linear_before_reset", [0, 1])
@pytest.mark.parametrize("precision", ["f32", "f16"])
def test_both_forms_of_gru(linear_before_reset, precision, device, tmp_path):
    inputs = [normal(9, 2, 3), normal(1, 12, 3, seed=1), normal(1, 12, 4, seed=2), normal(1, 24, seed=3)]
    node, other = (
        OneNode("GRU", inputs, {"hidden_size": 4, "linear_before_reset": k}, outputs=2)
        for k in (linear_before_reset, 1 - linear_before_reset)
    )
    assert np.abs(node.expected()[0] - other.expected()[0]).max() > 0.1
    model = imported(node.model, tmp_path, device=device, precision=precision)
    assert_same(model(inputs[0]), node.expected(), 2e-5 if precision == "f32" else 1e-2)


def test_lstm_gates_are_reordered_into_pytorchs(device, tmp_path):
    x, w, r, b = normal(6, 2, 3), normal(1, 16, 3, seed=1), normal(1, 16, 4, seed=2), normal(1, 32, seed=3)
    model = imported(OneNode("LSTM", [x, w, r, b], {"hidden_size": 4}).model, tmp_path, device=device)
    layer, given = torch.nn.LSTM(3, 4), [w[0], r[0], b[0, :16], b[0, 16:]]
    state = {
        name: torch.tensor(np.concatenate([np.split(a, 4)[k] for k in (0, 2, 3, 1)]))
        for name, a in zip(layer.state_dict(), given)
    }
    layer.load_state_dict(state)
    assert all(np.array_equal(model.weights[f"lstm.{name}"], tensor) for name, tensor in state.items())
    assert_close(model(x)[:, 0], layer(torch.from_numpy(x))[0].detach(), 2e-5)


def test_the_manual_lists_the_operators():
    page = (EXAMPLES.parent / "docs/onnx.md").read_text()
    standard, others = re.search(r"## Operators\n\n(.*?)\n\n.*?`com.microsoft`:(.*?)\n\n", page, re.S).groups()
    listed = {*re.findall(r"\w+", standard), *(f"com.microsoft.{name}" for name in re.findall(r"\w+", others))}
    assert listed == {*CONVERTERS, "Constant"}


@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("silero_vad_16k_sequence.onnx", [(40, 576), (1, 1, 128), (1, 1, 128)]),
        ("silero_vad_16k_op15.onnx", [(3, 576), (2, 3, 128), 16000]),
        ("silero_vad.onnx", [(2, 576), (2, 2, 128), 16000]),
        ("silero_vad.onnx", [(2, 288), (2, 2, 128), 8000]),
        ("plcmos_v2.onnx", [(2, 1, 50, 257), (2, 64)]),
    ],
)
def test_pretrained_models(name, shapes, device):
    path = pretrained(name)
    inputs = [
        np.array(shape) if isinstance(shape, int) else normal(*shape, seed=k) / 4 for k, shape in enumerate(shapes)
    ]
    model = cgraph.compile(path, device=device, precision="f32")
    assert_same(model(*inputs), by_runtime(str(path), *inputs), 1e-4)


SHAPE_ARITHMETIC = """g (float[batch, 4, time] x) => (float[7] y, int64[3] sizes, float[1] mean) {
    shape = Shape(x)
    length = Gather(shape, two)
    real = Cast<to = 1>(length)
    fraction = Div(real, three)
    above = Ceil(fraction)
    frames = Cast<to = 7>(above)
    whole = Mul(frames, three_whole)
    missing = Sub(whole, length)
    after = Unsqueeze(missing, zero)
    pads = Concat<axis = 0>(zeros, after)
    padded = Pad(x, pads)
    leading = Slice(shape, zero, one)
    count = Unsqueeze(frames, zero)
    wanted = Concat<axis = 0>(leading, unknown, count)
    y = Reshape(padded, wanted)
    sizes = Shape(y)
    total = ReduceSum<keepdims = 0>(x)
    mean = Div(total, real)
}"""


def test_shape_arithmetic_folds_away_and_wrong_declared_outputs_are_ignored(device, tmp_path):
    constants = {"two": 2, "three": np.float32(3), "three_whole": 3, "zero": [0], "one": [1], "unknown": [-1]}
    original = parsed(SHAPE_ARITHMETIC, **constants, zeros=[0] * 5)
    model = imported(original, tmp_path, device=device)
    assert str(model.outputs["y"]) == "f32[batch, 12, (time + 2) // 3]" and not model.weights
    for shape in ((2, 4, 9), (1, 4, 1), (3, 4, 14)):
        assert_same(model(normal(*shape)), by_runtime(original, normal(*shape)))
    del original.graph.output[1:]
    assert operations(imported(original, tmp_path)) == ["pad", "reshape"]


@pytest.mark.parametrize(
    ("body", "same", "different"),
    [
        ("s = Shape(z) e = Expand(x, s) y = ReduceSum(e)", (3, 3), (1, 3)),
        ("a = Add(x, z) s = Shape(a) y = ConstantOfShape(s)", (3, 3), (1, 3)),
        ("t = Shape(x) e = Sub(t, five) c = Slice(x, zero, e) y = Shape(c)", (7, 1), (3, 1)),
        ("t = Shape(x) e = Sub(t, five) y = Slice(x, e, zero, zero, back)", (9, 1), (3, 1)),
        ("t = Shape(z) q = Neg(t) f = Mul(five, back) y = Slice(x, q, f, zero, back)", (2, 3), (2, 0)),
        ("q = Neg(five) f = Mul(q, five) y = Slice(x, q, f, zero, back)", (3, 1), (0, 1)),
    ],
)
def test_what_the_types_rest_on_is_checked_though_its_node_is_gone(body, same, different, tmp_path):
    original = parsed(f"g (float[A] x, float[B] z) => (float[] y) {{ {body} }}", five=[5], zero=[0], back=[-1])
    original.graph.output[0].ClearField("type")
    model = imported(original, tmp_path)
    assert_same(model(*map(normal, same)), by_runtime(original, *map(normal, same)))
    with contextlib.suppress(cgraph.InputError):
        assert_same(model(*map(normal, different)), by_runtime(original, *map(normal, different)))


def test_an_exponent_is_not_rounded_to_the_type_of_its_base(tmp_path):
    model = parsed("g (float16[1] x) => (float16[1] y) { y = Pow(x, k) }", k=[2049])
    assert imported(model, tmp_path, precision=None)([-1]) == -1
    assert "cast" not in imported(parsed("g (float[1] x) => (float[1] y) { y = Pow(x, k) }", k=[2]), tmp_path).source


def test_the_norm_of_integers_does_not_overflow(tmp_path):
    model = imported(parsed("g (int32[2] x) => (int32[1] y) { y = ReduceL2(x) }"), tmp_path)
    assert [model([300_000, 400_000]), model([3, 4])] == [500_000, 5]


def test_zeros_keep_their_signs(tmp_path):
    model = imported(parsed("g (float[2] x) => (float[2] y) { y = Div(x, k) }", k=np.float32([0, -0.0])), tmp_path)
    assert model([1.0, 1.0]).tolist() == [np.inf, -np.inf]


def test_a_branch_does_not_hide_small_integers_or_a_squeeze(tmp_path):
    text = """g ({0}[N, 1] x, bool c) => ({0}[] y) {{
        s = Squeeze(x)
        z = If(c) <then_branch = a () => ({0}[] p) {{ p = Identity(s) }},
                   else_branch = b () => ({0}[] q) {{ q = Identity(s) }}>
        y = Concat<axis = 0>(z, z)
    }}"""
    assert "unsigned or small integers" in refusal(parsed(text.format("uint8")))
    with pytest.raises(cgraph.InputError, match="squeezes this axis away"):
        imported(parsed(text.format("float")), tmp_path)(np.ones((1, 1)), True)


def test_an_exported_module_with_the_usual_idioms(tmp_path):
    class Masked(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.rnn = torch.nn.Conv1d(2, 4, 10, 5), torch.nn.LSTM(8, 3, 2, bidirectional=True)

        def forward(self, x, lengths):
            y = torch.nn.functional.silu(self.conv(x))
            real = torch.arange(y.shape[2]).expand(y.shape[0], y.shape[2]) < lengths[:, None]
            y = torch.cat([y * real[:, None].float(), y.mean(2, True).expand(-1, -1, y.shape[2])], 1)
            return self.rnn(y.permute(2, 0, 1))[0].sum(0) / y.shape[2]

    module, path, axes = Masked().eval(), tmp_path / "m.onnx", {"x": {0: "N", 2: "T"}, "n": {0: "N"}}
    with warnings.catch_warnings(action="ignore"):
        examples = torch.ones(1, 2, 40), torch.tensor([3])
        torch.onnx.export(module, examples, path, dynamo=False, input_names=["x", "n"], dynamic_axes=axes)
    inputs = torch.from_numpy(normal(3, 2, 57)), torch.tensor([10, 2, 7])
    for precision, tolerance in (("f32", 1e-5), ("f16", 4e-3)):
        model = cgraph.compile(path, device="cpu", precision=precision)
        assert_close(model(*inputs), module(*inputs).detach(), tolerance)
        assert [type.dtype for type in model.outputs.values()] == [precision] and "sym_constrain" not in model.source


def test_opset_6(tmp_path):
    text = """g (float[2, 3, 4] x) => (float[] y) {
        shifted = Add<broadcast = 1, axis = 1>(x, bias)
        leaky = PRelu(shifted, bias)
        clipped = Clip<max = 0.5>(leaky)
        padded = Pad<pads = [0, 0, 1, 0, 0, 0], value = 2.0>(clipped)
        cut = Slice<starts = [0], ends = [-1], axes = [2]>(padded)
        y = Softmax(cut)
    }"""
    x, bias = normal(2, 3, 4), normal(3, seed=1)
    shifted = x + bias[:, None]
    moved = np.roll(np.minimum(np.where(shifted > 0, shifted, shifted * bias[:, None]), 0.5), 1, 2)
    powers = np.exp(np.where(np.arange(4) == 0, 2, moved))
    assert_close(imported(parsed(text, 6, bias=bias), tmp_path)(x), powers / powers.sum((1, 2), keepdims=True), 1e-6)


def test_names_become_identifiers_and_keep_their_order(tmp_path):
    inputs = ["input.1", "input_1", "/a/b:0", "7", "if", 'x") {\n#', "état", "state"]
    outputs = ["out:0", "input_1", "f32", "out:0"]
    helper, dims = onnx.helper, ["batch size", "?", "?", "state"]
    nodes = [helper.make_node("Sum", inputs, ["out:0"]), helper.make_node("Mul", ["7", '{w}"\n'], ["f32"])]
    declared = [helper.make_tensor_value_info(name, 1, dims) for name in inputs]
    graph = helper.make_graph(nodes, "g", declared, [onnx.ValueInfoProto(name=name) for name in outputs])
    graph.initializer.append(onnx.numpy_helper.from_array(np.float32([[2], [3]]), '{w}"\n'))
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)]), tmp_path / "1 lstm.onnx")
    model = cgraph.compile(tmp_path / "1 lstm.onnx", device="cpu")
    assert list(model.inputs) == ["input_1_2", "input_1", "a_b_0", "x7", "if_", "x", "état", "state"]
    assert list(model.outputs) == ["out_0", "input_1", "f32_", "out_0_2"]
    assert str(model.inputs["x7"]) == "f32[batch_size, x7_1, 2, state_2]"
    results = model(*(np.full((1, 1, 2, 1), k) for k in range(8)))
    assert [each.ravel().tolist() for each in results] == [[28, 28], [1, 1], [6, 9], [28, 28]]


def test_one_error_lists_every_operator_with_its_nodes():
    text = """g (float[1, 4] x) => (float[1, 4] y) {
        [first] q = Compress(x, on)
        [product] p = Det(q)
        r = Relu(p)
        [second] s = Compress(r, on)
        [foreign] t = com.example.Relu(s)
        [training] u = Dropout(x, scale, on)
        [unused] v = Bernoulli(x)
        flag = IsNaN(t)
        y = If(flag) <then_branch = a () => (float[] k) { [inner] k = Unique(x) },
                      else_branch = b () => (float[] o) { o = Neg(u) }>
    }"""
    message = refusal(parsed(text, scale=np.float32(0.5), on=True))
    for part in ("`Compress` is not supported; at `first`, `second`", "`Det`", "`product`", "`inner`", "extract_model"):
        assert part in message
    assert "`com.example.Relu`" in message and "training mode; at `training`" in message and "Bernoulli" not in message


@pytest.mark.parametrize("dynamo", [False, True])
def test_a_refusal_names_the_module_and_the_line(dynamo):
    class Head(torch.nn.Module):
        def forward(self, x):
            return torch.linalg.det(x)

    module = torch.nn.Sequential(OrderedDict(body=torch.nn.ReLU(), head=Head()))
    message = refusal(exported(module, [torch.ones(2, 2)], dynamo=dynamo, verbose=not dynamo))
    assert "head" in message and f"test_onnx.py:{Head.forward.__code__.co_firstlineno + 1}" in message


def test_a_dynamic_axis_that_the_graph_pins_becomes_fixed():
    text = "g (float[N, T, 4] x, float[B] z) => (float[] y) { r = Squeeze(x, k) s = Add(r, z) y = Add(s, w) }"
    original = parsed(text, k=[0], w=normal(4))
    model = imported(original)
    assert [*map(str, model.inputs.values())] == ["f32[1, T, 4]", "f32[4]"]
    assert "declares `N` as dynamic, but works only at 1" in model.source
    assert_same(model(normal(1, 3, 4), normal(4)), by_runtime(original, normal(1, 3, 4), normal(4)))


def test_a_model_may_be_given_as_bytes_or_as_a_message(tmp_path):
    text = """g (float[2] x) => (float[2] y) { y = local.Scaled(x, k) }
    <domain: "local", opset_import: ["": 17]>
    Scaled <slope: float = 0.5> (a, b) => (c) { d = Mul(a, b) c = LeakyRelu<alpha: float = @slope>(d) }"""
    original = parsed(text, k=np.float32([2, -4]))
    original.opset_import.add(domain="local", version=1)
    data = original.SerializeToString()
    for given in (original, data, bytearray(data), memoryview(data)):
        assert cgraph.compile(given, device="cpu")([1, 1]).tolist() == [2, -2]
    assert original.SerializeToString() == data
    onnx.save(original, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    assert cgraph.compile(onnx.load(tmp_path / "m.onnx"), device="cpu")([1, 1]).tolist() == [2, -2]
    for given in (original, (tmp_path / "m.onnx").read_bytes()):
        with pytest.raises(cgraph.CompileError, match=r"(?s)`k` is external data.*give the path"):
            cgraph.compile(given)
    with pytest.raises(cgraph.CompileError, match="the model is damaged, or is not an ONNX file"):
        cgraph.compile(b"graph g(x: f32[2]) -> (y) { y = x }")


@pytest.mark.parametrize(
    ("text", "opset", "expected"),
    [
        ("g (float[2] x) => (float[2] y) { y = Relu<leak = 1>(x) }", 17, "attribute: leak"),
        (
            "g (float[4] x, int64[2] s) => (float[] y) { y = Reshape(x, s) }",
            17,
            "must follow from constants",
        ),
        ("g (uint8[2] x) => (uint8[2] y) { y = Add(x, x) }", 17, "unsigned or small integers"),
        ("g (string[2] x) => (string[2] y) { y = Identity(x) }", 17, "element type STRING"),
        ("g (float[] x) => (float[2] y) { y = Relu(x) }", 17, "no declared rank"),
        ("g (float[2] x) => (float[2] y) { y = Add(x, z) }", 17, "nothing gives the tensor `z`"),
        ("g (float[2] x) => (float[2] y) { y = Add(x, z) z = Relu(y) }", 17, "cycle"),
        ("g (float[2] x) => (float[] y) { y = Flatten<axis = 5>(x) }", 17, "no axis 5"),
        ("g (float[8] x) => (float[] y) { y, z = Split<num_outputs = 4>(x) }", 18, "`num_outputs` is 4"),
        ("g (float[1, 1, 3] x) => (float[] y) { y = Conv<kernel_shape = [2]>(x, x) }", 17, "`kernel_shape` is [2]"),
        (
            "g (float[1, 8, 1] x, float[4] w) => (float[] y) <int64 n = {2}> { y = STFT(x, n, w, n) }",
            17,
            "`frame_length` is not",
        ),
        (
            'g (int32[4] x) => (int32[] y) <float[1] s = {2}> { y = Resize<mode = "linear">(x, , s) }',
            17,
            "interpolating integers",
        ),
        ("g (float[2] x) => (float[2] y) { y = Relu(x) }", 5, "has opset 5"),
        ("g (float[2] x) => (float[2] y) { y = Relu(x) }", 99, "has opset 99"),
    ],
)
def test_refusals_name_the_cause(text, opset, expected):
    assert expected in refusal(parsed(text, opset))


def test_bytes_as_pixels_unsorted_nodes_and_functions(tmp_path):
    text = """g (uint8[2, 3] x) => (float[3, 2] y) { y = local.Halved(r) r = Cast<to = 1>(t) t = Transpose(x) }
    <domain: "local", opset_import: ["": 17]>
    Halved (a) => (b) { two = Constant<value_float = 2.0>() b = Div(a, two) }"""
    model, pixels = parsed(text), np.uint8([[0, 1, 255], [3, 4, 5]])
    model.opset_import.append(onnx.helper.make_opsetid("local", 1))
    assert np.array_equal(imported(model, tmp_path)(pixels), pixels.T / 2)


def test_a_squeeze_whose_rank_depends_on_the_call_is_never_wrong(tmp_path):
    text = "g (float[N, 3, 1] x) => (float[] y) {{ s = Squeeze(x) y = {} }}"
    assert_close(imported(parsed(text.format("Relu(s)")), tmp_path)(np.ones((1, 3, 1))), np.ones((1, 3)), 0)
    original = parsed(text.format("Softmax<axis = 0>(s)"))
    assert_same(imported(original, tmp_path)(normal(2, 3, 1)), by_runtime(original, normal(2, 3, 1)))
    with pytest.raises(cgraph.InputError, match="at 1, the original squeezes this axis away"):
        imported(original, tmp_path)(normal(1, 3, 1))


def test_a_damaged_file_gives_a_clear_error(tmp_path):
    path, data = tmp_path / "m.onnx", random_node("LSTM", 3).model.SerializeToString()
    for contents in (b"", b"not a model", data[: len(data) // 2], data.replace(b"LSTM", b"LS\xffM")):
        path.write_bytes(contents)
        with pytest.raises(cgraph.CompileError, match="is damaged, or is not an ONNX file"):
            cgraph.compile(path)
    with pytest.raises(cgraph.CompileError, match="No such file"):
        cgraph.compile(tmp_path / "gone.onnx")


def test_the_command_writes_a_program_that_can_be_edited(tmp_path):
    path, frames = tmp_path / "voice.onnx", [normal(5, 576), np.zeros((1, 1, 128)), np.zeros((1, 1, 128))]
    path.write_bytes(pretrained("silero_vad_16k_sequence.onnx").read_bytes())
    program, weights = tmp_path / "voice.cgraph", tmp_path / "voice.safetensors"
    for _ in range(2):
        assert command("import", path).exit_code == 0
    assert '|> conv1d(64, 3, stride=2, padding=1, name="encoder.1") |> relu\n' in program.read_text()
    whole = cgraph.compile(path, device="cpu")(*frames).speech_probs
    assert np.array_equal(cgraph.compile(program, weights=weights, device="cpu")(*frames).speech_probs, whole)
    program.write_text(edited := program.read_text().replace("|> sigmoid", "|> logsigmoid"))
    assert_close(cgraph.compile(program, weights=weights, device="cpu")(*frames).speech_probs, np.log(whole), 1e-5)
    again = command("import", path)
    assert again.exit_code == 1 and "--force" in again.output and program.read_text() == edited
    assert command("import", path, "--force").exit_code == 0 and program.read_text() != edited
    assert command("check", path).output.startswith("voice(input: f32[sequence_length, 576]")


def test_an_imported_model_streams(device):
    model = cgraph.compile(pretrained("silero_vad_16k_sequence.onnx"), device=device, precision="f32")
    frames, states = normal(9, 576) / 4, dict.fromkeys("hc", np.zeros((1, 1, 128)))
    stream = model.stream("sequence_length", **states)
    pieces = [*(stream.push(chunk) for chunk in np.split(frames, 3)), stream.flush()]
    assert_close(np.concatenate([piece.speech_probs for piece in pieces]), model(frames, **states).speech_probs, 1e-4)


@pytest.mark.parametrize(("extra", "call"), [("onnx", "compile('m.onnx')"), ("torch", "from_torch(None, ())")])
def test_a_missing_extra_is_named(extra, call):
    code = f"import sys; sys.modules['onnx'] = sys.modules['torch'] = None; import cgraph; cgraph.{call}"
    stderr = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "CompileError" in stderr and f'pip install "cgraph-compiler[{extra}]"' in stderr
