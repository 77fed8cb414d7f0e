"""No name from a program or an ONNX file changes generated CUDA, a picture or a path."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import RANDOMS, command, normal, one_line, search
from support.damage import NAMES, parts
from support.onnx_models import assert_same, by_runtime, imported, parsed, small_model

import cgraph
from cgraph.compiler.library import OPERATIONS

PROGRAM = """
cell {cell}(x) -> ({state}) {{
  state {state}: [4] weight {weight}: f32[4]
  {state} = tanh(linear(x, 4, name={layer}) + {state} * {weight})
}}
graph {graph}({input}: f32[{batch}, 4, {time}], {lengths}: i32[{batch}]) -> ({output}) {{
  weight {weight}: f32[4], name={layer}
  {output} = with_lengths({input}, {lengths}, 2) |> conv1d(4, 3, name={layer}) |> permute([2, 0, 1]) |> mul({weight})
    |> {cell}(name={layer}) |> pack(size_name="{measured}")
}}"""
ROLES = ["cell", "state", "weight", "graph", "input", "batch", "time", "lengths", "output", "measured"]


def on_cpu(source, **options):
    return cgraph.compile_source(source, seed=0, device="cpu", **options)


@pytest.mark.parametrize(
    ("names", "layer"),
    [
        ("int float __global__ return threadIdx n0 p0 Index LANES NULL", r'"*/ #error \" \n // \\"'),
        ("名 é ß² ǅ Ω ñ_ ａ x٣ _y Éa", r'"\u2028\x00\ud800 {{0}} %s \x85\r"'),
        ("pack_0 s0 w0 pack_0_0 size minimum v0 maximum f32 True", """'"'"""),
    ],
    ids=["C", "Unicode", "the dump's own"],
)
def test_names_never_reach_cuda_and_always_compile_back(names, layer):
    plain = on_cpu(PROGRAM.format(layer='"layer"', **{role: f"My_{role}" for role in ROLES}))
    model = on_cpu(PROGRAM.format(layer=layer, **dict(zip(ROLES, names.split(), strict=True))))
    # A cell's name, which is one word, stands in the comment above its kernels.
    assert model.dump("cuda") == re.sub(
        r"(?m)^(// kernel \d+: )My_cell", rf"\g<1>{names.split()[0]}", plain.dump("cuda")
    )
    inputs = normal(2, 4, 6), [6, 4]
    for stage in ("parsed", "optimized"):
        assert np.array_equal(on_cpu(model.dump(stage), weights=model.weights)(*inputs), model(*inputs))


NAMED = """g (float[T, 1, 2] x, float[2] z) => (float[] y, float[] h) {
    [n1] a = MatMul(x, w) [n2] b, h = GRU<hidden_size = 2>(a, r, r) [n3] c = Add(b, z) [n4] d = Mul(c, v)
    [n5] e = Relu(d) [n6] f = Cast<to = 11>(e) [n7] g = Cast<to = 1>(f) [n8] y = Sum(g, d, e)
}"""
WORDS = [
    *sorted(OPERATIONS),
    "graph",
    "cell",
    "state",
    "for",
    "none",
    "inf",
    "nan",
    "f32",
    "float",
    "zeros",
    "gru_cell",
]
WORDS += ["_", "lambda", "hidden", "name", "ﬁ", "fi", "w.weight", "__metadata__", "v0", "#", "\u2028", "\u202e"]


@pytest.mark.rounds(1)
def test_no_name_changes_what_a_model_means(round, tmp_path):
    def check(random):
        model = parsed(NAMED, w=normal(2, 2), r=normal(1, 6, 2), v=normal(2))
        inputs, old = (normal(3, 1, 2), normal(2)), re.findall(r"\w+", "x z y h a b c d e f g w r v")
        for each in model.graph.output:
            each.ClearField("type")
        expected = by_runtime(model, *inputs)
        pool = [*{*filter(None, NAMES), *random.sample(WORDS, 20), "cast", "gru", "linear", "mul"}]
        new = dict(zip(old, random.sample(sorted(pool), len(old))))
        for part in parts(model):
            if isinstance(part, onnx.NodeProto):
                part.input[:], part.output[:] = [new[name] for name in part.input], [new[name] for name in part.output]
            if isinstance(part, onnx.NodeProto | onnx.GraphProto | onnx.ValueInfoProto | onnx.TensorProto):
                part.name = new.get(part.name, random.choice(sorted(pool)))
        model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = random.choice(sorted(pool))
        compiled = imported(model, tmp_path)
        assert_same(compiled(*inputs), expected, context=compiled.source)

    search(check, 10, round, RANDOMS)


def named(name):
    text = name.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
    return one_line("x: f32[T, N, 2]", f'x |> linear(8, name="{text}") |> erf |> gru(4, name="{text}2") |> softmax(-1)')


HOSTILE = '*/ "\\\n#error </script> ../../a \0 \ud800 é'


def test_generated_cuda_holds_no_name():
    assert named(HOSTILE).dump("cuda") == named("plain").dump("cuda")


def test_a_name_that_no_file_can_hold_is_refused_or_escaped(tmp_path):
    with pytest.raises(cgraph.WeightError, match="cannot hold this model"):
        named(HOSTILE).save(tmp_path / "m.safetensors")
    named(name := HOSTILE.replace("\ud800", "")).save(tmp_path / "m.safetensors")
    assert f"{name}.weight" in cgraph.load(tmp_path / "m.safetensors", device="cpu").weights
    assert [path.name for path in tmp_path.iterdir()] == ["m.safetensors"]
    dot = named(HOSTILE).draw("dot")
    assert dot.replace("\n", "").isprintable() and "</script>" not in dot and "\n#error" not in dot


@pytest.mark.parametrize(("name", "status"), [("../up", 1), ("/root", 1), ("..\\\\up", 1), ("C:up", 1), ("a/b", 0)])
def test_no_member_of_an_archive_leads_out_of_it(name, status, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("g.cgraph").write_text(f'graph g(x: f32[2]) -> (y) {{ y = linear(x, 2, name="{name}") }}')
    np.save("x.npy", np.ones(2))
    result = command(
        "run", "g.cgraph", "x.npy", "--fetch", name.replace("\\\\", "\\"), "-o", "y.npz", "--seed=0", "--device=cpu"
    )
    assert result.exit_code == status
    assert "cannot name a member" in result.stderr if status else [*np.load("y.npz")] == [name]


def test_import_names_its_files_after_the_file_alone(tmp_path):
    model = small_model("y = Mul(x, k)", k=normal(2))
    model.graph.name = model.graph.initializer[0].name = model.graph.node[0].input[1] = "../../up"
    (inner := tmp_path / "a" / "b").mkdir(parents=True)
    onnx.save(model, inner / "m.onnx")
    assert command("import", inner / "m.onnx").exit_code == 0
    assert {*tmp_path.rglob("*.*")} == {inner / f"m.{suffix}" for suffix in ("onnx", "cgraph", "safetensors")}
