"""Checkpoints as people have them, saved and pickled models, and a cluster."""

import contextlib
import copy
import json
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import many_recordings
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
import vad
from support import EXAMPLES, assert_close, command, normal, one_line, pretrained
from torch import nn
from twins import lively

import cgraph

FIXTURE = Path(__file__).parents[1] / "saved" / "version_1.safetensors"
TWO_GRAPHS = """
graph other(x: f32[1]) -> (y) { y = x }
graph tagger(x: f32[T, N, 3]) -> (scores, last) {  # état
  weight scale: f32[], init=constant(1.5)
  y, last = gru(x * scale, 4, name="rnn")
  scores = linear(y, 2, name="head")
}"""


def tagger(**options):
    return cgraph.compile_source(TWO_GRAPHS, **{"graph": "tagger", "device": "cpu", "seed": 0} | options)


def assert_equal(results, expected):
    assert results._fields == expected._fields
    assert all(a.dtype == b.dtype and np.array_equal(a, b) for a, b in zip(results, expected))


def convolving(weights, **options):
    return one_line("x: f32[N, 3, T]", 'conv1d(x, 4, 3, name="conv")', weights=weights, **options)


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.module.", "model.net."])
@pytest.mark.parametrize("dim", [0, 1, None])
@pytest.mark.parametrize(
    "weight_norm", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm], ids=["old", "new"]
)
def test_prefixes_and_weight_norm_pairs(prefix, dim, weight_norm):
    with warnings.catch_warnings(action="ignore"):
        layer, x = lively(weight_norm(nn.Conv1d(3, 4, 3), dim=dim)), normal(2, 3, 7)
    model = convolving(layer.state_dict(prefix=f"{prefix}conv."))
    assert_close(model(x), layer(torch.from_numpy(x)).detach(), 1e-6)


def test_a_prefixed_copy_does_not_hide_the_weights_or_fill_in_for_them():
    own, averaged = (
        convolving(None).weights,
        {"module.conv.bias": np.zeros(4), "module.conv.weight": np.zeros((4, 3, 3))},
    )
    assert np.array_equal(convolving(own | averaged, strict=False).weights["conv.bias"], own["conv.bias"])
    with pytest.raises(cgraph.WeightError, match=r"`conv\.bias`, f32\[4\], is missing"):
        convolving({"conv.weight": own["conv.weight"], "module.conv.bias": np.zeros(4)})
    with pytest.raises(cgraph.WeightError, match=r"`module\.conv\.scale` is not used by the layer `conv`"):
        convolving(averaged | {"module.conv.scale": np.ones(1)})


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16, torch.double])
def test_storage_of_any_float_type(dtype, tmp_path):
    state = nn.Conv1d(3, 4, 3).to(dtype).state_dict(prefix="conv.")
    safetensors.torch.save_file(state, tmp_path / "w.safetensors")
    for checkpoint in (state, tmp_path / "w.safetensors"):
        assert np.array_equal(convolving(checkpoint).weights["conv.weight"], state["conv.weight"].float())


def test_every_problem_is_reported_with_the_nearest_names():
    stored = {
        name.replace("head", "heads").replace("rnn.bias", "gru.bias"): each for name, each in tagger().weights.items()
    }
    stored |= {"rnn.weight_ih_l0": stored["rnn.weight_hh_l0"], "encoder.weight_ih_l0": stored["rnn.weight_ih_l0"]}
    with pytest.raises(cgraph.WeightError) as caught:
        tagger(weights=stored)
    lines = str(caught.value).splitlines()[1:]
    assert [line.split("`")[1] for line in lines] == [
        "rnn.weight_ih_l0",
        "rnn.bias_ih_l0",
        "rnn.bias_hh_l0",
        "head.weight",
        "head.bias",
        "gru.bias_ih_l0",
    ]
    nearest = [line.partition("did you mean `")[2].split("`")[0] for line in lines]
    assert nearest[:-1] == ["encoder.weight_ih_l0", "gru.bias_ih_l0", "gru.bias_hh_l0", "heads.weight", "heads.bias"]
    with pytest.raises(cgraph.WeightError, match="pass one of `generator`"):
        tagger(weights={"epoch": 3, "generator": tagger().weights})


STACK = "graph g(x: f32[1]) -> (y) { y = x |> for i in 0..%d { linear(1, bias=false, name='fc.{i}') } }\n"
FACTORS = {f"fc.{i}.weight": np.float32([[factor]]) for i, factor in enumerate((2, 3, 5))}


def stack(weights, layers=3, more="", **options):
    return cgraph.compile_source(STACK % layers + more, weights=weights, graph="g", device="cpu", **options)


def prefixed(prefix, weights=FACTORS):
    return {prefix + name: each for name, each in weights.items()}


def test_a_stored_layer_that_no_graph_uses_is_refused(tmp_path):
    np.savez(tmp_path / "w.npz", **FACTORS)
    stack(FACTORS).save(tmp_path / "whole.safetensors")
    stack(FACTORS, 2, strict=False).save(tmp_path / "short.safetensors")
    for weights in (FACTORS, {"state_dict": prefixed("model.")}, tmp_path / "w.npz", tmp_path / "whole.safetensors"):
        with pytest.raises(cgraph.WeightError, match=r"does not use `(model\.)?fc\.2\.weight`;.*`strict=False`"):
            stack(weights, 2)
        assert stack(weights, 2, strict=False)([1]) == 6
    with pytest.raises(cgraph.WeightError, match=r"does not use `fc\.2\.weight`"):
        cgraph.load(tmp_path / "short.safetensors", weights=FACTORS)
    with pytest.raises(cgraph.WeightError, match=r"`fc\.0\.bias` is not used by the layer"):
        stack(FACTORS | {"fc.0.bias": np.ones(1)}, strict=False)
    assert stack(FACTORS | {"norm.num_batches_tracked": np.int64(9), "epoch": 3})([1]) == 30


def test_the_graphs_of_a_file_share_a_checkpoint():
    head = "graph head(x: f32[1]) -> (y) { y = %s(x, 1, bias=false, name='fc.2') }"
    assert stack(FACTORS, 2, head % "linear")([1]) == 6
    with pytest.raises(cgraph.WeightError, match=r"does not use `fc\.2\.weight`"):
        stack(FACTORS, 2, head % "misspelt")


def test_a_dump_takes_the_checkpoint_of_a_program_with_a_dead_layer():
    model = one_line("x: f32[1]", "linear(x, 1)  dead = linear(x, 2)")
    assert cgraph.compile_source(model.dump(), weights=model.weights, device="cpu")([3]) == model([3])


TRAINING = {
    "epoch": 3,
    "hyper_parameters": {"model": "stack", "lr": 1e-3},
    "optimizer_states": [{"state": {0: {"exp_avg": torch.ones(1, 1)}}}],
    "callbacks": {"ModelCheckpoint": {"best_model_score": torch.tensor(0.1)}},
    "best_loss": torch.tensor(0.1),
}


@pytest.mark.parametrize(
    "checkpoint",
    [
        {"state_dict": prefixed("model.")},
        {"state_dict": prefixed("net._orig_mod.module.")},
        {"state_dict": FACTORS, "ema": prefixed("", dict.fromkeys(FACTORS, np.zeros((1, 1))))},
        {"model_state_dict": {name.replace("fc.", "fc._orig_mod."): each for name, each in FACTORS.items()}},
        {"model": {"depth": 3}, "net": prefixed("module.")},
        {"model": {"state_dict": prefixed("backbone.")}},
    ],
)
def test_a_training_checkpoint_loads(checkpoint):
    assert stack(TRAINING | checkpoint)([1]) == 30


def test_a_prefix_is_never_guessed():
    with pytest.raises(cgraph.WeightError, match=r"under each of `ema\.`, `model\.`"):
        stack({"state_dict": prefixed("model.") | prefixed("ema.")}, strict=False)
    with pytest.raises(cgraph.WeightError, match=r"`fc\.1\.weight`, f32\[1, 1\], is missing"):
        stack({"model.fc.0.weight": np.ones((1, 1))} | prefixed("model.aux."), strict=False)
    with pytest.raises(cgraph.WeightError, match="does not use `mean`"):
        stack({"state_dict": prefixed("model.") | {"mean": np.ones(1)}})


def sharded(folder, **changes):
    """Laid out as in Hugging Face's cache, where each shard is a link."""
    (folder / "snapshot").mkdir()
    listed = {name: f"model-{k}.safetensors" for k, name in enumerate(FACTORS)}
    for name, file in listed.items():
        safetensors.numpy.save_file({name: FACTORS[name]}, folder / file)
        (folder / "snapshot" / file).symlink_to(f"../{file}")
    index = folder / "snapshot" / "model.safetensors.index.json"
    index.write_text(json.dumps({"metadata": {"total_size": 12}, "weight_map": listed | changes}))
    return index


def test_shards_load_by_their_index(tmp_path):
    index = sharded(tmp_path)
    assert stack(index)([1]) == 30
    with pytest.raises(cgraph.WeightError, match=r"does not use `fc\.2\.weight`"):
        stack(index, 2)


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("../model-2.safetensors", "must be in its own folder"),
        ("{folder}/model-2.safetensors", "must be in its own folder"),
        ("gone.safetensors", "cannot read.*gone"),
        ("model-1.safetensors", "does not hold it"),
        ("pytorch_model-2.bin", "never unpickles"),
        (2, "no `weight_map`"),
    ],
)
def test_a_wrong_index_is_refused(file, text, tmp_path):
    file = file.format(folder=tmp_path) if isinstance(file, str) else file
    with pytest.raises(cgraph.WeightError, match=text):
        stack(sharded(tmp_path, **{"fc.2.weight": file}))


def test_saving_spares_the_program_and_its_checkpoint(tmp_path, monkeypatch):
    index, program = sharded(tmp_path), tmp_path / "g.cgraph"
    program.write_text(STACK % 3)
    os.link(program, tmp_path / "hard.safetensors")
    monkeypatch.chdir(tmp_path)
    model = cgraph.compile("g.cgraph", weights=index.relative_to(tmp_path), device="cpu")
    monkeypatch.chdir(index.parent)
    for each in (model, pickle.loads(pickle.dumps(model))):
        for path in (program, index, "../hard.safetensors", "../model-1.safetensors", "model-2.safetensors"):
            with pytest.raises(cgraph.Error, match="would overwrite"):
                each.save(path)
    cgraph.compile(program, weights=index, device="cpu").save("saved.safetensors")
    cgraph.load("saved.safetensors", precision="f64", device="cpu").save("saved.safetensors")
    result = cgraph.load("saved.safetensors", device="cpu")([1])
    assert result == 30 and result.dtype == np.float64


class Trap:
    """Creates a file if it is ever unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("name", ["w.pt", "w.safetensors", "w.npz"])
def test_no_file_is_unpickled(name, tmp_path):
    torch.save(Trap(tmp_path / "sprung"), tmp_path / "w.pt")
    torch.save(Trap(tmp_path / "sprung"), tmp_path / "w.safetensors")
    np.savez(tmp_path / "w.npz", **{"conv.weight": np.array([Trap(tmp_path / "sprung")])})
    for read in (convolving, cgraph.load):
        with pytest.raises(cgraph.WeightError, match="safetensors.torch.save_file" if name == "w.pt" else name):
            read(tmp_path / name)
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("precision", [None, "f32", "bf16", "f64"])
def test_a_saved_model_loads_the_same(precision, device, tmp_path):
    model, x = tagger(precision=precision, device=device, seed=3, deterministic=True), normal(5, 2, 3)
    model.save(tmp_path / "m.safetensors")
    loaded = cgraph.load(tmp_path / "m.safetensors", device=device, deterministic=True)
    assert loaded.source == TWO_GRAPHS and loaded._settings.true_f32 == (precision == "f32")
    assert_equal(loaded(x), model(x))
    assert cgraph.load(tmp_path / "m.safetensors", precision="f16", device="cpu")(x).scores.dtype == np.float16
    assert_close(tagger(weights=tmp_path / "m.safetensors")(x).scores, model(x).scores, 3e-2)


def test_version_1_opens(device):
    """The file is never rewritten. Each new version adds one beside it."""
    model = cgraph.load(FIXTURE, device=device)
    x = np.linspace(-1, 1, 24).reshape(4, 2, 3)
    assert_close(model(x).scores[-1], [[-0.3506, 0.2906891], [-0.3631036, 0.322902]], 1e-5)  # by PyTorch
    assert model.source == TWO_GRAPHS and len(model.weights) == 7 and model._settings.true_f32


def rewritten(path, **changes):
    with safetensors.safe_open(FIXTURE, "numpy") as file:
        safetensors.numpy.save_file(safetensors.numpy.load_file(FIXTURE), path, file.metadata() | changes)
    return path


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"format_version": "2", "sha256": ""}, "format version 2, which is newer than this release's 1; upgrade"),
        ({"format_version": "one"}, "damaged: its format version is 'one'"),
        ({"source": TWO_GRAPHS.replace("x * scale", "x / scale")}, "do not match its checksum"),
        ({"precision": "f16"}, "do not match its checksum"),
        ({"format": "pt"}, "holds weights but no program"),
    ],
)
def test_a_newer_or_changed_file_is_refused(changes, expected, tmp_path):
    with pytest.raises(cgraph.WeightError, match=expected):
        cgraph.load(rewritten(tmp_path / "m.safetensors", **changes))
    with contextlib.nullcontext() if "format" in changes else pytest.raises(cgraph.WeightError, match=expected):
        tagger(weights=tmp_path / "m.safetensors")


def test_any_damage_is_noticed(tmp_path):
    data, path = FIXTURE.read_bytes(), tmp_path / "m.safetensors"
    for place in range(len(data)):
        for damaged in (data[:place], data[:place] + bytes([data[place] ^ 1 << place % 8]) + data[place + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(cgraph.WeightError, match=r"m\.safetensors"):
                cgraph.load(path)
    for missing in (tmp_path / "gone.safetensors", tmp_path):
        with pytest.raises(cgraph.WeightError, match="cannot read"):
            cgraph.load(missing)


def test_a_save_that_fails_leaves_the_earlier_file(tmp_path):
    """The operating system stops the write part-way, as a full disk would."""
    path = tmp_path / "m.safetensors"
    tagger().save(path)
    before = path.read_bytes()
    code = f"""import cgraph, resource
model = cgraph.compile_source("graph g(x: f32[99]) -> (y) {{ y = linear(x, 99) }}", seed=0, device="cpu")
resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
model.save({str(path)!r})"""
    assert "cannot write" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]
    with pytest.raises(cgraph.Error, match="No such file"):
        tagger().save(tmp_path / "gone" / "m.safetensors")


def test_the_command_runs_a_saved_model(tmp_path):
    np.save(tmp_path / "x.npy", normal(4, 2, 3))
    result = command("run", FIXTURE, tmp_path / "x.npy", "--device", "cpu")
    assert result.exit_code == 0 and "scores: f32[4, 2, 2]" in result.output


def run_on(model, x):
    return model.device, model(x)


def test_a_pickle_runs_in_another_process(device):
    model, x = tagger(device=device, precision="f16", deterministic=True), normal(5, 2, 3)
    fresh = pickle.dumps(model)
    for _ in range(3):
        expected = model(x)
    assert pickle.dumps(model) == fresh and b"cupy" not in fresh
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        where, results = pool.submit(run_on, model, x).result()
    assert where == model.device
    assert_equal(results, expected)
    assert copy.deepcopy(model) is model


def test_threads_share_the_first_call_of_an_unpickled_model(device):
    model, x = tagger(device=device, deterministic=True), normal(5, 2, 3)
    again = pickle.loads(pickle.dumps(model))
    with ThreadPoolExecutor(4) as pool:
        for results in pool.map(again, [x] * 8):
            assert_equal(results, model(x))
    assert not any(weight.flags.writeable for weight in again.weights.values())


@pytest.mark.gpu
@pytest.mark.parametrize(("device", "expected"), [("auto", "cpu"), ("cuda:0", "DeviceError")])
def test_a_pickle_takes_the_workers_own_device(device, expected):
    """This worker sees no GPU. Passing the model on needs none."""
    code = "import pickle, sys; m = pickle.load(sys.stdin.buffer); print(len(pickle.dumps(m))); print(m.device)"
    environment, data = os.environ | {"CUDA_VISIBLE_DEVICES": ""}, pickle.dumps(tagger(device=device))
    done = subprocess.run([sys.executable, "-c", code], input=data, env=environment, capture_output=True)
    assert int(done.stdout.split()[0]) and expected.encode() in done.stdout + done.stderr


def test_no_result_is_lost_when_a_worker_is_killed(device, tmp_path):
    distributed = pytest.importorskip("distributed")
    pytest.importorskip("soundfile")
    clip, paths = (EXAMPLES / "speech_16k.wav").read_bytes(), [tmp_path / f"{k}.wav" for k in range(60)]
    for k, path in enumerate(paths):
        path.write_bytes(clip[: 30_000 + 2_900 * k] if k != 7 else b"no recording")
    model = cgraph.compile(EXAMPLES / "vad.cgraph", weights=pretrained(vad.WEIGHTS), precision="f32", device=device)
    results, options = [], {"n_workers": 2, "threads_per_worker": 1, **many_recordings.LOOPBACK}
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster) as client:
        processes = client.run(os.getpid)
        for result in many_recordings.mapped(client, model, paths):
            results.append(result)
            if len(results) == 2:
                busiest, tasks = max(client.processing().items(), key=lambda pair: len(pair[1]))
                os.kill(processes[busiest], signal.SIGKILL)
        assert tasks and busiest not in client.run(os.getpid)
    expected = [{"file": str(path), **many_recordings.speech_in(path, model)} for path in paths if path.stem != "7"]
    (failed,) = (result for result in results if "error" in result)
    assert "7.wav is not a WAV file" in failed["error"] and len({json.dumps(each["speech"]) for each in expected}) > 20
    assert len(results) == len(paths) and all(each in results for each in expected)


def test_the_cluster_example_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    monkeypatch.setattr(sys, "argv", ["many_recordings.py", str(EXAMPLES)])
    with pytest.raises(SystemExit, match=r'pip install "cgraph-compiler\[dask\]"'):
        many_recordings.main()


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"bias": False}, "if the layer has no bias, give it `bias=false`"),
        ({"bidirectional": True}, "check the layer's `bidirectional`"),
        ({"num_layers": 2}, "check the layer's `num_layers`"),
    ],
)
def test_a_forgotten_option_is_named(options, advice):
    weights = {f"rnn.{name}": tensor for name, tensor in torch.nn.GRU(2, 3, **options).state_dict().items()}
    with pytest.raises(cgraph.WeightError, match=advice):
        one_line("x: f32[T, N, 2]", 'gru(x, 3, name="rnn")', weights=weights)
