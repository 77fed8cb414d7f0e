"""The `cgraph` command."""

import io
import json
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.numpy
from click.testing import CliRunner
from support.onnx_models import parsed

from cgraph import Error, compile
from cgraph.cli.main import main
from cgraph.compiler.ir.types import DType
from cgraph.runtime.caches.disk import DiskCache


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("one.cgraph").write_text("graph one(x: f32[N]) -> (y) { weight w: f32[], init=ones y = x * w }")
    Path("two.cgraph").write_text("graph two(a: f32[N], b: f32[N]) -> (file, rest) { file = a + b rest = a - b }")
    Path("bad.cgraph").write_text("graph bad(x: f32[N]) -> (y) {\n  y = rleu(x)\n}")
    np.save("a.npy", [5.0, 7])
    np.save("b.npy", [1, 2])
    np.savez("both.npz", b=[1, 2], a=[5.0, 7])
    np.savez("w.npz", w=3.0)
    np.save("pcm.npy", np.int16([5, 7]))
    np.savez("int8.npz", w=np.int8(3))


def cgraph(line, **options):
    return CliRunner().invoke(main, line.split(), catch_exceptions=False, **options)


LAYERS = """graph net(x: f32[N, 4, T]) -> (y) {
  a = x |> conv1d(8, 3, name="c") |> rearrange("n c t -> t n c")
  y = a |> linear(8, name="l") |> linear(8, name="l") |> gru(2)
}"""


def test_check_prints_the_type_and_each_layer():
    Path("net.cgraph").write_text(LAYERS)
    result = cgraph("check net.cgraph N=2 T=12 --precision f16")
    assert result.exit_code == 0
    assert result.stdout.splitlines() == [
        "net(x: f16[2, 4, 12]) -> (y: f16[10, 2, 2])",
        "",
        "line  operation  name   output                    parameters  their bytes  output bytes   FLOPs",
        "   2  conv1d     c      f16[2, 8, 10]                    104          208           320   3,840",
        "   2  rearrange         f16[10, 2, 8]                                               320",
        "   3  linear     l      f16[10, 2, 8]                     72          144           320   2,560",
        "   3  linear     l      f16[10, 2, 8]                                               320   2,560",
        "   3  gru        gru_0  f16[10, 2, 2] and 1 more          72          144            88   2,400",
        "      total                                              248          496         1,368  11,360",
    ]


def test_check_gives_layers_as_json():
    (graph,) = json.loads(cgraph("check - N=2 --json", input=LAYERS).stdout)["graphs"]
    assert (graph["outputs"], graph["values"]["a"]) == ({"y": "f32[T - 2, 2, 2]"}, "f32[T - 2, 2, 8]")
    assert graph["totals"]["parameters"] == 248
    assert graph["layers"][0] == {
        **{"line": 2, "column": 12, "operation": "conv1d", "name": "c", "outputs": ["f32[2, 8, T - 2]"]},
        **{"parameters": 104, "parameter_bytes": 416, "output_bytes": "64 * T - 128", "flops": "384 * T - 768"},
    }


def test_check_gives_the_mistakes_of_every_graph_as_json():
    source = """block b(x) -> (y) { y = rleu(x) }
    graph first(x: f32[N, 4, T]) -> (y) { y = b(x) }
    graph second(x: f32[N, 4, T]) -> (y) { y = x |> conv1d(4, 8, 3) }"""
    result = cgraph("check - --json", input=source)
    report = json.loads(result.stdout)
    (error, warning), place = report["diagnostics"], {"line": 1, "column": 25, "end_line": 1, "end_column": 29}
    assert (result.exit_code, result.stderr, [each["name"] for each in report["graphs"]]) == (1, "", ["second"])
    assert error.items() >= {"severity": "error", "code": "E0102", "fix": [{"text": "relu", **place}], **place}.items()
    assert [each["line"] for each in error["related"]] == [2] and "--> <stdin>:1:25" in error["rendered"]
    assert (warning["severity"], warning["code"], warning["line"]) == ("warning", "W0003", 3)
    assert error["fix_is_a_guess"]
    for path in ("gone.cgraph", "gone.safetensors"):
        assert json.loads(cgraph(f"check {path} --json").stdout)["diagnostics"][0]["code"] == "E0001"


def test_check_shows_what_it_leaves_to_the_call():
    source = "graph g(h: f32[N, T, 64], a: f32[N, T]) -> (y) {\n y = h * a |> max_pool1d(2) }"
    assert cgraph("check -", input=source).stdout.endswith(
        "line 2 needs T == N at each call\nline 2 needs T == 64 at each call\n"
    )
    for dims, code, line in (("N=2 T=3", "E0202", 2), ("n=2", "E0002", 1)):
        (found,) = json.loads(cgraph(f"check - {dims} --json", input=source).stdout)["diagnostics"]
        assert (found["code"], found["line"]) == (code, line)


def test_check_names_what_a_checkpoint_lacks_or_has_to_spare():
    np.savez("more.npz", w=3.0, **{"norm.weight": [1.0], "norm.num_batches_tracked": 5})
    for line in ("check one.cgraph", "run one.cgraph a.npy --device cpu"):
        result = cgraph(f"{line} --weights more.npz")
        assert result.exit_code == 1 and "does not use `norm.weight`;" in result.stderr
    assert cgraph("run one.cgraph a.npy --device cpu --weights more.npz --no-strict").stdout.endswith("[15. 21.]\n")
    result = cgraph("check one.cgraph --weights more.npz --no-strict")
    assert result.exit_code == 0 and result.stdout.endswith("the checkpoint also has `norm.weight`\n")
    result = cgraph("check one.cgraph --weights both.npz --json")
    assert result.exit_code == 1 and "`w`, f32[], is missing" in json.loads(result.stdout)["weight_error"]


def test_run_needs_weights_or_a_seed():
    Path("net.cgraph").write_text("graph net(x: f32[2]) -> (y) { weight w: f32[] y = x * w }")
    for line in ("run net.cgraph a.npy", "run net.cgraph a.npy --compare", "run net.cgraph a.npy --fetch y"):
        result = cgraph(f"{line} --device cpu")
        assert result.exit_code == 1 and "--weights" in result.stderr and "--seed 0" in result.stderr
    for line in ("run net.cgraph a.npy --seed 0", "run net.cgraph a.npy --weights w.npz", "profile net.cgraph"):
        result = cgraph(f"{line} --device cpu")
        assert result.exit_code == 0 and not result.stderr


@pytest.mark.parametrize("line", ["check odd.cgraph", "dump odd.cgraph"])
def test_a_warning_is_shown_as_a_diagnostic(line):
    Path("odd.cgraph").write_text("graph g(x: f32[N, 4, T]) -> (y) { y = x |> conv1d(4, 8, 3) }")
    result = cgraph(line)
    assert result.exit_code == 0 and result.stderr.startswith("warning[W0003]: `conv1d` reads 4 as `out`")


def test_colour_is_for_terminals(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert "\x1b" not in cgraph("check bad.cgraph").stderr
    assert "\x1b[31m" in cgraph("check bad.cgraph", color=True).stderr
    monkeypatch.setenv("NO_COLOR", "1")
    assert "\x1b" not in cgraph("check bad.cgraph", color=True).stderr


@pytest.mark.parametrize(
    ("line", "unwanted"),
    [
        ("run --help", "numpy networkx lark"),
        ("run one.cgraph a.npy --device cpu", "ml_dtypes cupy torch onnx networkx"),
    ],
)
def test_it_loads_only_what_it_needs(line, unwanted):
    command = [sys.executable, "-X", "importtime", "-m", "cgraph", *line.split()]
    loaded = re.findall(r"\| +(\w+)", subprocess.run(command, capture_output=True, text=True, check=True).stderr)
    assert "click" in loaded and not {*loaded} & {*unwanted.split()}


def test_a_new_process_reads_bf16_weights():
    safetensors.numpy.save_file({"w": np.array(3, DType.BF16.numpy)}, "w.safetensors")
    command = [
        sys.executable,
        "-m",
        "cgraph",
        *shlex.split("run one.cgraph a.npy --device cpu --weights w.safetensors"),
    ]
    assert subprocess.check_output(command, text=True) == "y: f32[2]\n[15. 21.]\n"


def test_an_interrupt_has_its_own_status(monkeypatch):
    monkeypatch.setattr("cgraph.cli.files.model_of", lambda *_, **__: signal.raise_signal(signal.SIGINT))
    assert cgraph("dump one.cgraph").exit_code == 130


def test_run_fetches_values():
    assert cgraph("run one.cgraph a.npy --weights w.npz --fetch x --fetch y -o out.npz --device cpu").exit_code == 0
    assert {name: array.tolist() for name, array in np.load("out.npz").items()} == {"x": [5, 7], "y": [15, 21]}
    assert cgraph("check one.cgraph --values").stdout.endswith("x  f32[N]\ny  f32[N]\n")


def test_run_compares(device):
    np.savez("huge.npz", w=1e4)
    good, bad = (
        cgraph(f"run one.cgraph a.npy --compare --precision f16 --device {device} --weights {name}.npz")
        for name in ("w", "huge")
    )
    assert (good.exit_code, bad.exit_code) == (0, 1)
    assert "The first to stray is kernel 0, mul (line 1)" in bad.stdout and "gives inf for 70000" in bad.stdout


def test_draw_takes_its_format_from_the_name():
    assert cgraph("draw one.cgraph N=3 -o one.dot").exit_code == 0
    assert Path("one.dot").read_text() == cgraph("draw one.cgraph N=3 --format dot").stdout
    assert "f32[3]" in Path("one.dot").read_text()


def test_run_writes_one_result(device):
    assert cgraph(f"run one.cgraph a.npy --weights w.npz -o y.npy --precision bf16 --device {device}").exit_code == 0
    assert np.load("y.npy").tolist() == [15, 21]


@pytest.mark.parametrize("inputs", ["a.npy b.npy", "b=b.npy a=a.npy", "a.npy b=b.npy", "both.npz"])
def test_run_takes_inputs_in_order_or_by_name(inputs):
    assert cgraph(f"run two.cgraph {inputs} -o out.npz --device cpu").exit_code == 0
    assert {name: array.tolist() for name, array in np.load("out.npz").items()} == {"file": [6, 9], "rest": [4, 5]}


def test_run_prints_when_no_output_is_named():
    assert cgraph("run one.cgraph a.npy --device cpu").stdout == "y: f32[2]\n[5. 7.]\n"


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ("", "f32[N] = x * w0"),
        ("N=3 --stage parsed", "f32[3]"),
        ("--stage cuda", "__global__"),
        ("--stage cudnn", "[]"),
        ("--after fold_crops:2", "f32[N] = x * w0"),
        ("--list", "parsed\nderive_lengths\nsimplify_cells\n"),
    ],
)
def test_dump(options, text):
    assert text in cgraph(f"dump one.cgraph {options}").stdout


@pytest.mark.parametrize(
    ("line", "status", "text"),
    [
        ("check bad.cgraph", 1, "bad.cgraph:2:7"),
        ("check gone.cgraph", 1, "No such file"),
        ("check a.npy", 1, "not a text file"),
        ("run one.cgraph gone.npy", 1, "cannot read `gone.npy`"),
        ("run one.cgraph one.cgraph", 1, "as a .npy or .npz file"),
        ("run one.cgraph pcm.npy", 1, "expected f32, found int16"),
        ("run one.cgraph a.npy --weights int8.npz", 1, "expected f32, found int8"),
        ("run one.cgraph", 1, "needs `x`"),
        ("run two.cgraph both.npz -o a.npy", 1, "name a .npz file"),
        ("run one.cgraph a.npy -o gone/y.npy", 1, "cannot write"),
        ("dump one.cgraph N=x", 2, "needs a size"),
        ("dump one.cgraph --after fold_crop", 2, "did you mean `fold_crops`"),
        ("run one.cgraph N=2", 1, "found the size 2"),
        ("run one.cgraph w.safetensors", 1, "as --weights"),
        ("check one.cgraph M=2", 1, "no dimension `M`"),
        ("run one.cgraph a.npy --fetch yy", 1, "did you mean `y`"),
        ("draw one.cgraph x=a.npy --profile --format dot -o a.npy", 1, "would overwrite the source"),
        ("draw one.cgraph -o a.npy", 2, "name a .svg"),
        ("draw one.cgraph --format dot -o one.cgraph", 1, "would overwrite the source"),
    ],
)
def test_failures(line, status, text):
    result = cgraph(line)
    assert result.exit_code == status and text in result.stderr
    assert np.load("a.npy").tolist() == [5, 7]


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
@pytest.mark.parametrize(
    ("line", "source"),
    [
        ("run one.cgraph a.npy --weights w.npz", "w.npz"),
        ("run one.cgraph a.npy", "a.npy"),
        ("run one.cgraph x=a.npy --fetch x", "a.npy"),
        ("run two.cgraph both.npz", "both.npz"),
        ("run one.cgraph a.npy --weights index.json", "w.npz"),
        ("draw one.cgraph --format dot --weights index.json", "index.json"),
        ("draw one.cgraph --format dot", "one.cgraph"),
    ],
)
def test_no_command_overwrites_what_it_reads(line, source, link):
    Path("index.json").write_text('{"weight_map": {"w": "w.npz"}}')
    before, output = Path(source).read_bytes(), f"link-{source}" if link else source
    if link:
        link(source, output)
    result = cgraph(f"{line} --device cpu -o {output}")
    assert result.exit_code == 1 and f"{source}`; name another file" in result.stderr
    assert Path(source).read_bytes() == before


@pytest.mark.parametrize("link", ["m.cgraph", "m.safetensors"])
def test_import_spares_its_model_even_when_forced(link):
    Path("m.onnx").write_bytes(data := parsed("g (float[2] x) => (float[2] y) { y = Relu(x) }").SerializeToString())
    os.symlink("m.onnx", link)
    assert "would overwrite" in cgraph("import m.onnx --force").stderr and Path("m.onnx").read_bytes() == data


def test_import_specializes_batches_and_adds_lengths():
    text = "g (float[1, T] x, float k, float[2, 1] w) => (float[2, T] y) { s = Mul(x, k)  y = Mul(s, w) }"
    onnx.save(parsed(text), "m.onnx")
    np.save("w.npy", np.float32([[1], [2]]))
    result = cgraph("import m.onnx --specialize k=3 --specialize w=w.npy --batched --with-lengths T")
    assert result.stdout.startswith("m(x: f32[B, 1, T], lengths: i32[B]) -> (y: f32[B, 2, T], y_lengths: i32[B])")
    y, _ = compile("m.cgraph", weights="m.safetensors", device="cpu")(np.ones((1, 1, 2)), [1])
    assert y.tolist() == [[[3, 0], [6, 0]]]
    assert cgraph("import --batched m.onnx --force").stdout.startswith("m(x: f32[B, 1, T], k: f32[B],")
    assert cgraph("import --batched --batch R m.onnx --force").stdout.startswith("m(x: f32[R, 1, T], k: f32[R],")
    for mistake in ("--specialize k", "--specialize k=fast", "--specialize k=1 --specialize k=2", "--batch N"):
        assert cgraph(f"import m.onnx {mistake}").exit_code == 2
    assert "no input or dimension `j`" in cgraph("import m.onnx --specialize j=1 -o other.cgraph").stderr
    assert not Path("other.cgraph").exists()


def test_the_external_data_of_an_onnx_file_is_spared():
    model = parsed("g (float[2] x) => (float[2] y) { y = Mul(x, w) }", w=np.float32([2, 3]))
    onnx.save(model, "m.onnx", save_as_external_data=True, location="m.safetensors", size_threshold=0)
    os.symlink("m.safetensors", "y.npy")
    for line in ("import m.onnx --force", "run m.onnx a.npy --device cpu -o y.npy"):
        assert "would overwrite" in cgraph(line).stderr
    with pytest.raises(Error, match="would overwrite"):
        compile("m.onnx", device="cpu").save("m.safetensors")
    assert cgraph("run m.onnx a.npy --device cpu").stdout.endswith("[10. 21.]\n")


def through_a_fifo(line, name):
    os.mkfifo(name)
    with open(os.open(name, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        result = cgraph(f"{line} --device cpu -o {name}")
        assert result.exit_code == 0 and not result.stdout and Path(name).is_fifo()
        return reader.read()


def test_a_fifo_is_written_to():
    assert through_a_fifo("draw one.cgraph", "one.dot").decode() == cgraph("draw one.cgraph --format dot").stdout
    assert np.load(io.BytesIO(through_a_fifo("run one.cgraph a.npy", "y.npy"))).tolist() == [5, 7]
    assert np.load(io.BytesIO(through_a_fifo("run two.cgraph both.npz", "pipe")))["rest"].tolist() == [4, 5]


def test_a_device_is_written_to():
    screen, terminal = os.openpty()
    with open(screen, "rb", buffering=0) as shown, open(terminal, "wb"):
        assert cgraph(f"draw one.cgraph --format dot -o {os.ttyname(terminal)}").exit_code == 0
        assert shown.read(7) == b"digraph"


def test_cache_shows_and_clears():
    DiskCache(Path("kept")).write("kernels", "key", bytes(1 << 20))
    assert "kernels      1 files     1.0 of" in cgraph("cache --cache-dir kept").stdout
    assert "kernels      0 files" in cgraph("cache clear --cache-dir kept").stdout
    assert not list(Path("kept/kernels").iterdir())


def test_tune_needs_every_dimension_and_a_gpu():
    assert "a value for `N`" in cgraph("tune one.cgraph --device cpu").stderr
    assert "needs a GPU" in cgraph("tune one.cgraph N=2 --device cpu").stderr


def test_doctor_names_what_is_missing_and_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    result = cgraph("doctor")
    assert result.exit_code == 1
    assert re.search(r'FAULT CuPy .*pip install "\.\[cuda1[23]\]"', result.stdout)
