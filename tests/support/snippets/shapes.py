"""Operations that make, move and resize tensors, with arguments that follow from dynamic sizes."""

import torch
import torch.nn.functional as F

from support.parity import snippets


def image(x):
    return x.unflatten(1, (2, 4))


def steps(x):
    return x.shape[2]


snippets(
    chains=True,
    flip=lambda x: x.flip(1, 2),
    roll=lambda x: x.roll((2, -3), (1, 2)),
    roll_by_half=lambda x: x.roll(steps(x) // 2, 2),
    roll_back_by_batch=lambda x: x.roll(-x.shape[0], 2),
    roll_flat=lambda x: x.roll(5),
    shuffle_channels=lambda x: x.unflatten(1, (2, 4)).transpose(1, 2).flatten(1, 2),
    delay=lambda x: F.pad(x, (2, -2)),
    pad_and_crop=lambda x: F.pad(x, (0, -steps(x) % 8), "reflect")[..., -steps(x) :],
    swap_halves=lambda x: torch.cat(x.chunk(2, 1)[::-1], 1),
    swap_halves_of_time=lambda x: torch.cat([x[..., steps(x) // 2 :], x[..., : steps(x) // 2]], 2),
    triangle=lambda x: x.tril(1) - x.triu(steps(x) // 4),
    positions=lambda x: x + torch.arange(steps(x)).float().div(steps(x)),
    linspace=lambda x: x * torch.linspace(-1, 1, steps(x)),
    down_and_up=lambda x: F.interpolate(F.avg_pool1d(x, 2), steps(x), mode="linear"),
    eye=lambda x: x + torch.eye(8, steps(x)),
)
snippets(
    views=lambda x: (x.view(x.shape[0], 2, 4, -1), x.flatten(1), x[:, 3], x[..., -1], x[None], x.movedim(0, 2)),
    squeeze=lambda x: (x[:, :1].squeeze(1), x.mean(2, True).squeeze(-1)),
    slices=lambda x: (
        x[:, ::3, 1:-1],
        x.narrow(2, 1, steps(x) - 2),
        x[..., steps(x) - 5 :],
        x[..., : -(steps(x) // 3)],
    ),
    slice_from_the_end=lambda x: (x[..., -(steps(x) - 3) :], x[..., : -(steps(x) // 2 - 1)]),
    slice_of_either_sign=lambda x: x[..., : 20 - steps(x)],
    slice_by_batch=lambda x: x[..., x.shape[0] : 3 * x.shape[0]],
    splits=lambda x: (x.split([3, 5], 1), x.split(3, 1), x.unbind(1)[2], x.split([4, steps(x) - 4], 2)),
    chunk_time=lambda x: x.chunk(2, 2),
    tensor_split=lambda x: (x.tensor_split(3, 1), x.tensor_split([2, 5], 2)),
    stacks=lambda x: (torch.stack([x, -x], -1), torch.hstack([x, x]), torch.vstack([x, x])),
    expand=lambda x: (x[:, :1].expand(-1, 5, -1), x[..., :1].expand_as(x), torch.broadcast_tensors(x[0, 0], x)),
    repeat=lambda x: (x.repeat(2, 1, 3), x[..., :1].repeat(1, x.shape[0], steps(x)), x.tile(2)),
    repeat_interleave=lambda x: x.repeat_interleave(2, 2),
    repeat_interleave_by_batch=lambda x: x.repeat_interleave(x.shape[0], 1),
    pads=lambda x: (F.pad(x, (2, -1, 1, 0), value=3.0), F.pad(x, (1, 2), "circular"), F.pad(x, (3, 1), "replicate")),
    pad_by_length=lambda x: F.pad(x, (steps(x) // 4, -steps(x) % 5), value=-1.0),
    pad_to_a_length=lambda x: F.pad(x, (0, 30 - steps(x))),
    pad_with_length=lambda x: F.pad(x, (1, 2), value=steps(x)),
    fills=lambda x: (x.new_ones(x.shape[0], steps(x)), torch.zeros_like(x) + x, torch.full_like(x, 2) * x),
    full_of_length=lambda x: torch.full((x.shape[0], 2), steps(x)) + x[:, 0, :2],
    aranges=lambda x: (torch.arange(steps(x), 0, -2), torch.arange(0, steps(x), 0.5), torch.arange(2, steps(x), 3)),
    arange_by_batch=lambda x: torch.arange(0, steps(x), x.shape[0]),
    linspace_to_length=lambda x: torch.linspace(0, steps(x), 8)[:, None] + x,
    logspace=lambda x: torch.logspace(0, 1, 8)[:, None] + x,
    square_eye=lambda x: x @ torch.eye(steps(x)),
    hann_window=lambda x: x * torch.hann_window(steps(x)),
    hamming_window=lambda x: x * torch.hamming_window(8, periodic=False)[:, None],
    meshgrid=lambda x: torch.meshgrid(x[0, 0], x[:, 0, 0], indexing="ij"),
    length_mask=lambda x: torch.arange(steps(x)) < x[:, 0].argmax(1, keepdim=True),
    diagonal=lambda x: (x.diagonal(1, 1, 2), x[..., :8].diagonal(0, 1, 2)),
    diag_embed=lambda x: torch.diag_embed(x[:, 0]),
    rot90=lambda x: x.rot90(1, (1, 2)),
    pixel_shuffle=lambda x: F.pixel_unshuffle(F.pixel_shuffle(x[..., None], 2), 2),
    channel_shuffle=lambda x: F.channel_shuffle(x, 2),
    max_pools=lambda x: (F.max_pool1d(x, 3, 2, 1, ceil_mode=True), F.max_pool2d(image(x), (2, 3), dilation=(1, 2))),
    average_pools=lambda x: (
        F.avg_pool1d(x, 4, 3, 1, count_include_pad=False),
        F.avg_pool2d(image(x), 2, ceil_mode=True),
    ),
    pool_all_steps=lambda x: F.max_pool1d(x, steps(x)),
    global_pools=lambda x: (F.adaptive_avg_pool1d(x, 1), F.adaptive_avg_pool2d(image(x), 1)),
    global_max_pool=lambda x: F.adaptive_max_pool1d(x, 1),
    adaptive_pools=lambda x: (F.adaptive_avg_pool2d(image(x), (2, None)), F.adaptive_avg_pool1d(x, 3)),
    lp_pool=lambda x: F.lp_pool1d(x, 2, 3),
    nearest=lambda x: (F.interpolate(x, scale_factor=2), F.interpolate(x, scale_factor=0.5), F.interpolate(x, 10)),
    nearest_by_a_third=lambda x: F.interpolate(x, scale_factor=1 / 3),
    nearest_exact=lambda x: F.interpolate(x, steps(x) + 3, mode="nearest-exact"),
    linear=lambda x: F.interpolate(x, scale_factor=1.5, mode="linear"),
    linear_by_a_tenth=lambda x: F.interpolate(x, scale_factor=1.1, mode="linear"),
    bilinear=lambda x: F.interpolate(image(x), (7, steps(x) + 3), mode="bilinear", align_corners=True),
    bicubic=lambda x: F.interpolate(image(x), scale_factor=(2, 0.5), mode="bicubic"),
    area=lambda x: F.interpolate(image(x), (2, steps(x)), mode="area"),
)
