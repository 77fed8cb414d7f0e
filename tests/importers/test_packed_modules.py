"""Compares `from_torch` with modules that pack a padded batch for their recurrent layers."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_close, operations
from test_from_torch import N, T, assert_agrees, randn
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence
from twins import lively

import cgraph


class Packer(nn.Module):
    """A module that calls `function` on itself, a batch [N, T, 4] and its lengths."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.lstm = nn.LSTM(4, 3, 2, batch_first=True, bidirectional=True, dropout=0.5)
        self.gru, self.linear, self.conv = nn.GRU(6, 4), nn.Linear(6, 6), nn.Conv1d(6, 2, 3, padding=1)

    def forward(self, x, lengths):
        return self.function(self, x, lengths)


def imported(function, lengths=(4, 8, 2), device="cpu"):
    module = lively(Packer(function)).eval()
    example = randn(len(lengths), 8, 4), torch.tensor(lengths)
    return cgraph.from_torch(module, example, [{0: N, 1: T}, {0: N}], device=device, precision="f32"), module


def unsorted(self, x, lengths):
    y, states = self.lstm(pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False))
    return *pad_packed_sequence(y, batch_first=True), states


def time_major(self, x, lengths):
    y = self.lstm(nn.utils.rnn.pack_padded_sequence(x.transpose(0, 1), lengths.tolist(), enforce_sorted=False))[0]
    y = PackedSequence(F.dropout(y.data, 0.5, self.training), y.batch_sizes, y.sorted_indices, y.unsorted_indices)
    y, h = self.gru(y, x[None, :, 0].tanh())
    return pad_packed_sequence(y, padding_value=-2.5, total_length=x.size(1))[0] + x.transpose(0, 1), h


def between_layers(self, x, lengths):
    y = self.lstm(pack_padded_sequence(x, lengths.cpu().numpy(), True, False))[0]
    y.data.relu_()
    y, h = self.gru(y._replace(data=self.linear(y.data - y.data.mean(0))))
    return pad_packed_sequence(y, True)[0], h, y.batch_sizes


def after_unpacking(self, x, lengths):
    y = self.lstm(pack_padded_sequence(x, lengths, True, False))[0]
    y, counts = pad_packed_sequence(y, True)
    mask = torch.arange(y.size(1))[None] < counts[:, None]
    weights = y.sum(2).masked_fill(~mask, -torch.inf).softmax(1)
    last = y[torch.arange(len(y)), lengths - 1]
    return (
        self.conv(y.transpose(1, 2)),
        weights,
        last,
        y.view(-1, 6),
        y.mean(1),
        x[:, : int(lengths.max())] * y[..., :4],
    )


def longest_first(self, x, lengths):
    x = x[:, : lengths.max()] * (torch.arange(max(lengths)) < lengths[:, None])[..., None]
    return x, pad_packed_sequence(pack_padded_sequence(x, lengths, True, False), True, 1.0, 12)[0]


@pytest.mark.parametrize("function", [unsorted, time_major, between_layers, after_unpacking, longest_first])
def test_packed_sequences_equal_pytorchs_at_any_lengths(function, device):
    model, module = imported(function, device=device)
    for steps, lengths in ((11, [3, 9, 1, 9, 5]), (5, [5, 2]), (3, [1])):
        assert_agrees(model, module, randn(len(lengths), steps, 4), torch.tensor(lengths))


def padded_back(self, x, lengths):
    y = pad_packed_sequence(self.lstm(pack_padded_sequence(x, lengths, True, False))[0], True)[0]
    x = x.flip(2) if y.size(1) == x.size(1) else x
    return F.pad(y, (0, 0, 0, x.size(1) - y.size(1))) if y.size(1) < x.size(1) else y, x


def scaled_if_short(self, x, lengths):
    y = pad_packed_sequence(pack_padded_sequence(x, lengths, True, False), True)[0]
    assert y.size(1) != 2
    return y * 2 if y.size(1) != x.size(1) else y + x


@pytest.mark.parametrize("function", [padded_back, scaled_if_short])
def test_a_branch_on_the_length_of_an_unpacked_batch(function):
    model, module = imported(function)
    for steps, lengths in ((11, [3, 9, 1]), (5, [5, 2]), (3, [1])):
        assert_agrees(model, module, randn(len(lengths), steps, 4), torch.tensor(lengths))


def test_such_a_branch_is_refused_if_no_program_serves_both_sides():
    def function(self, x, lengths):
        y = pad_packed_sequence(pack_padded_sequence(x, lengths, True, False), True)[0]
        return y[0] if y.size(1) < x.size(1) else y

    with pytest.raises(cgraph.CompileError, match="total_length"):
        imported(function)


def test_layers_take_lengths_and_nothing_is_sorted_or_packed_for_them():
    model, _ = imported(time_major)
    assert model.source.count("lengths=lengths") == 2
    assert not {"pack", "unpack", "take_along_dim", "sum"} & set(operations(model))


def test_the_batch_and_its_lengths_need_not_be_given_one_name():
    module, shapes = Packer(unsorted), [{0: torch.export.Dim.DYNAMIC}] * 2
    model = cgraph.from_torch(module, (randn(2, 3, 4), torch.tensor([2, 3])), shapes, device="cpu")
    assert_agrees(model, module.eval(), randn(3, 3, 4), torch.tensor([1, 2, 1]))


def test_sorted_rows_and_the_packed_data_itself():
    def function(self, x, lengths):
        y, (h, _) = self.lstm(pack_padded_sequence(x, lengths, batch_first=True))
        return y.data, pad_packed_sequence(y)[0], h

    assert_agrees(*imported(function, (8, 4, 2)), randn(4, 9, 4), torch.tensor([7, 7, 3, 1]))


def test_rows_come_sorted_if_the_module_drops_their_order():
    def function(self, x, lengths):
        packed = pack_padded_sequence(x, lengths, True, False)
        y, (h, _) = self.lstm(PackedSequence(packed.data, packed.batch_sizes))
        return *pad_packed_sequence(y), h, packed.sorted_indices, packed.unsorted_indices

    assert_agrees(*imported(function), randn(4, 9, 4), torch.tensor([2, 7, 1, 5]))


def test_lengths_that_pytorch_refuses_are_an_error():
    model, _ = imported(longest_first)
    with pytest.raises(cgraph.InputError, match="total_length"):
        model(randn(2, 20, 4), [3, 13])
    with pytest.raises(cgraph.InputError, match="the padded size is 5"):
        imported(unsorted)[0](randn(2, 5, 4), [3, 6])


def test_the_trials_of_an_import_have_lengths_that_the_module_takes():
    def function(self, x, lengths):
        y = pad_packed_sequence(pack_padded_sequence(x, lengths, True), True)[0] + x
        return y * 2 if str(x.shape[1]) == "11" else y

    with pytest.raises(cgraph.CompileError, match="its trace gives another `output`"):
        imported(function, (8, 7, 6, 5, 4, 3, 2, 1))


def test_a_sequence_that_comes_packed_is_refused_with_a_way_out():
    packed = pack_padded_sequence(randn(3, 2, 4), [3, 2])
    with pytest.raises(cgraph.CompileError, match="call `pack_padded_sequence` in `forward`"):
        cgraph.from_torch(nn.GRU(4, 2), (packed,), device="cpu")


@pytest.mark.gpu
def test_a_module_on_the_gpu_with_its_lengths_on_the_host():
    module, example = lively(Packer(unsorted)).eval().cuda(), (randn(3, 8, 4).cuda(), torch.tensor([4, 8, 2]))
    model = cgraph.from_torch(module, example, [{0: N, 1: T}, {0: N}], precision="f32")
    x, lengths = randn(2, 6, 4), torch.tensor([3, 5])
    assert_close(model(x.cuda(), lengths)[0].cpu(), module.cpu()(x, lengths)[0].detach(), 2e-5)
