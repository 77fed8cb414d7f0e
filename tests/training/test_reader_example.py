"""The example that trains a reader of text lines."""

import subprocess
import sys

import numpy as np
import torch
import torch.nn.functional as F
import train_reader
from support import EXAMPLES, run_script
from torch import nn

import cgraph


class Twin(nn.Module):
    """`reader.cgraph` in PyTorch. It takes each line alone, and so meets no padding."""

    def __init__(self, weights):
        super().__init__()
        self.names, self.tensors = [*weights], nn.ParameterList(torch.tensor(each) for each in weights.values())

    def forward(self, images, widths):
        lines = [self.line(image[..., :width].double()) for image, width in zip(images, widths)]
        return nn.utils.rnn.pad_sequence(lines), torch.tensor([*map(len, lines)])

    def line(self, x):
        w = dict(zip(self.names, self.tensors))
        x = F.max_pool2d(F.conv2d(x, w["cnn.0.weight"], w["cnn.0.bias"], padding=1).relu(), 2)
        x = F.conv2d(x, w["cnn.1.weight"], w["cnn.1.bias"], (2, 1), 1).relu().flatten(0, 1).T

        def steps(frames, suffix):
            own, h = {name.removesuffix(suffix): each for name, each in w.items()}, x.new_zeros(64)
            for frame in frames:
                gates = F.linear(frame, own["rnn.wx.weight"], own["rnn.wx.bias"]) + F.linear(h, own["rnn.wh.weight"])
                update, candidate = F.layer_norm(gates, [128], own["rnn.norm.weight"], own["rnn.norm.bias"]).chunk(2)
                yield (h := torch.lerp(F.softplus(candidate), h, update.sigmoid()))

        x = torch.cat([torch.stack([*steps(x, "_l0")]), torch.stack([*steps(x.flip(0), "_l0_reverse")]).flip(0)], 1)
        return F.linear(x, w["head.weight"], w["head.bias"]).log_softmax(-1)


def test_its_loss_follows_the_twin_s_from_the_same_start(device):
    model = cgraph.compile(train_reader.PROGRAM, seed=0, precision="f64", device=device)
    ours, theirs = ([*train_reader.losses(each, 12, 4, 3)] for each in (model.to_torch(), Twin(model.weights)))
    assert ours[-1] < ours[0] / 2
    np.testing.assert_allclose(ours, theirs, 1e-7)


def test_it_learns_to_read_unseen_lines_without_pytorch(device, tmp_path):
    command = [sys.executable, EXAMPLES / "train_reader.py", "--device", device]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert run.stdout.count("right: ") >= 3 and "loss" in run.stderr, run
    saved = str(tmp_path / "reader.safetensors")
    script = f"import sys; sys.modules['torch'] = None; sys.argv[1:] = [{saved!r}, 'hello']; import read_lines"
    assert run_script(f"{script}; read_lines.main()").stdout == "right: HELLO\n"
    again = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert again.returncode and "must be a new file" in again.stderr
