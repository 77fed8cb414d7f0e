"""Modules with weights."""

from functools import partial

import torch.nn.functional as F
from torch import nn

from support.parity import snippets


def on_channels(x, layer):
    return layer(x)


def on_features(x, layer):
    y = layer(x.transpose(1, 2))
    return (y[0] if isinstance(y, tuple) else y).transpose(1, 2)


def on_images(x, layer):
    return layer(x.unflatten(1, (2, 4))).flatten(1, 2)


for name, (function, make) in {
    "conv": (on_channels, partial(nn.Conv1d, 8, 8, 3, padding="same", groups=2)),
    "reflecting_conv": (on_channels, partial(nn.Conv1d, 8, 8, 3, padding=2, dilation=2, padding_mode="reflect")),
    "weight_norm": (on_channels, lambda: nn.utils.parametrizations.weight_norm(nn.Conv1d(8, 8, 1))),
    "transposed_conv": (on_channels, partial(nn.ConvTranspose1d, 8, 8, 3, padding=1)),
    "conv2d": (on_images, partial(nn.Conv2d, 2, 2, 3, padding=1)),
    "batch_norm": (on_channels, partial(nn.BatchNorm1d, 8)),
    "instance_norm": (on_channels, partial(nn.InstanceNorm1d, 8, affine=True)),
    "group_norm": (on_channels, partial(nn.GroupNorm, 2, 8)),
    "local_response_norm": (on_channels, partial(nn.LocalResponseNorm, 3)),
    "layer_norm": (on_features, partial(nn.LayerNorm, 8)),
    "rms_norm": (on_features, partial(nn.RMSNorm, 8)),
    "prelu": (on_channels, partial(nn.PReLU, 8)),
    "linear_layer": (on_features, partial(nn.Linear, 8, 8)),
    "lstm": (on_features, partial(nn.LSTM, 8, 4, 2, batch_first=True, bidirectional=True)),
    "gru": (on_features, partial(nn.GRU, 8, 8, batch_first=True)),
    "rnn": (on_features, partial(nn.RNN, 8, 8, batch_first=True)),
    "transformer": (on_features, partial(nn.TransformerEncoderLayer, 8, 2, 16, batch_first=True)),
}.items():
    snippets(make, chains=True, **{name: function})

snippets(partial(nn.Embedding, 8, 5), embedding=lambda x, table: table(x.argmax(1)))
snippets(partial(nn.Bilinear, 8, 8, 3), bilinear_layer=lambda x, layer: layer(x[..., 0], x[..., 1]))
snippets(partial(nn.LSTMCell, 8, 4), lstm_cell=lambda x, cell: cell(x[..., 0]))
snippets(
    norm_over_time=lambda x: F.layer_norm(x, x.shape[1:]),
    computed_filters=lambda x: F.conv1d(x, x.mean((0, 2)).view(1, 8, 1).expand(2, 8, 3).cos()),
)
