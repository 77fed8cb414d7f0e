"""Tests the script that tries published models, on small models of our own: it must be able to fail."""

from argparse import Namespace
from dataclasses import replace

import numpy as np
import onnx.parser
import pytest
import real_models
from published.files import files_in
from published.modules import enlivened, of_waveform
from published.trials import Trial
from torch import nn

OPTIONS = Namespace(only=[""], device="cpu", tf32=False, jobs=1, save=None)


@pytest.fixture(scope="module")
def trial():
    first = nn.utils.parametrizations.weight_norm(nn.Conv1d(1, 4, 3, 2))
    module = enlivened(nn.Sequential(first, nn.BatchNorm1d(4), nn.Tanh(), nn.Conv1d(4, 2, 3)))
    nn.init.ones_(module[3].bias)
    return of_waveform(module, [(2, 20), (3, 41)]).trial()


def test_a_saved_trial_draws_its_weights_again(trial, tmp_path):
    trial.save(tmp_path / "trial.npz")
    with np.load(tmp_path / "trial.npz") as file:
        assert [name for name in file if name.startswith("weight")] == ["weight 3.bias"]
    assert max(Trial.load(tmp_path / "trial.npz").run(device="cpu")) < 1e-5


@pytest.mark.parametrize("factor", [1.01, np.nan])
def test_a_wrong_weight_fails(trial, factor, capsys):
    wrong = replace(trial, weights=trial.weights | {"1.weight": trial.weights["1.weight"] * factor})
    with pytest.raises(SystemExit, match=r"^failed: wrong$"):
        real_models.report({"right": lambda: trial, "wrong": lambda: wrong}, OPTIONS)
    assert capsys.readouterr().out.count("| Yes, ") == 2


def test_files_are_tried_at_other_sizes_or_in_a_batch(tmp_path):
    for name, shape in (("fixed", "1, 4"), ("free", "N, frames")):
        graph = f"model (float[{shape}] x) => (float[{shape}] y) {{ y = Softmax(x) }}"
        onnx.save(
            onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {graph}'), tmp_path / f"{name}.onnx"
        )
    trials = {name: make() for name, make in files_in(tmp_path).items()}
    shapes = {name: {call.inputs[0].shape for call in each.calls} for name, each in trials.items()}
    assert shapes["fixed.onnx at batch 64"] == {(64, 1, 4)}
    assert shapes["free.onnx"] >= {(4, 64), (1, 67), (1, 128)}
    assert all(each.run(device="cpu")[0] < 1e-5 for each in trials.values())
    assert "softmax" in trials["free.onnx"].run(device="cpu")[1]
