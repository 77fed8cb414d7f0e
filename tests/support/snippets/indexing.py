"""Assignments, scatters, gathers, sorting and sampling."""

import torch
import torch.nn.functional as F
from torch import nn

from support.parity import snippet, snippets


def assigning(*places, add=False, value=lambda part: part.cos()):
    """`y[places] = ...`. A place that is a function is given the tensor."""

    def function(x):
        y, where = x.clone(), tuple(each(x) if callable(each) else each for each in places)
        if add:
            y[where] += value(x[where])
        else:
            y[where] = value(x[where])
        return y

    return function


def masking(mask, value):
    def function(x):
        y = x.clone()
        y[mask(x)] = value(x)
        return y

    return function


def ranking(x, dim):
    return x.argsort(dim)


def bins(x, count):
    """Indices below `count`, with repeats."""
    return (x.abs() * 50).long() % count


def flow(x):
    return torch.stack([x[:, :3], x[:, 3:6]], -1) * 0.9


ALL = slice(None)
snippets(
    chains=True,
    add_to_every_other_channel=assigning(ALL, slice(None, None, 2), add=True),
    add_to_every_third_step=assigning(..., slice(1, None, 3), add=True),
    assign_first_row=assigning(0),
    assign_a_channel=assigning(ALL, 3),
    assign_last_channel=assigning(ALL, -1, value=lambda part: 0.5),
    assign_last_step=assigning(..., -1),
    assign_channels=assigning(ALL, slice(2, 5)),
    assign_all_but_first_step=assigning(..., slice(1, None)),
    assign_last_steps=assigning(..., slice(-3, None), value=lambda part: 0),
    assign_half_the_steps=assigning(..., lambda x: slice(x.shape[2] // 2)),
    assign_middle_step=assigning(..., lambda x: x.shape[2] // 2),
    assign_at_the_last_position=assigning(ALL, None, slice(1, 3), lambda x: x.shape[2] - 1),
    assign_a_block=assigning(ALL, slice(1, 7, 2), slice(2, -2), value=lambda part: part.mean(1, keepdim=True)),
    assign_two_numbers=assigning(0, 2),
    assign_past_the_end=assigning(..., slice(10, 30)),
    assign_listed_channels=assigning(ALL, [5, 0, 2]),
    assign_computed_channels=assigning(ALL, lambda x: x[0, :, 0].argsort()[:3]),
    assign_each_rows_peak=assigning(lambda x: torch.arange(x.shape[0]), ALL, lambda x: x[:, 0].argmax(1)),
    assign_pairs=assigning(ALL, [1, 4], [-1, 3], add=True),
    assign_under_a_mask=masking(lambda x: x > 1, lambda x: -1),
    assign_masked_channels=masking(lambda x: x[..., 0] > 0, lambda x: 0),
    assign_the_least_under_a_mask=masking(lambda x: x > 1, lambda x: x.min()),
    scatter=lambda x: x.scatter(2, ranking(x, 2), x.sin()),
    scatter_a_corner=lambda x: x.scatter(2, ranking(x, 2)[:, :3, :4], x[:, :3, :4].sin()),
    scatter_a_number=lambda x: x.scatter(1, x.argmax(1, keepdim=True), -2.0),
    scatter_add=lambda x: x.scatter_add(1, bins(x, 8), x.cos()),
    scatter_amax=lambda x: x.scatter_reduce(2, bins(x, 5), x.cos(), "amax"),
    scatter_amin_without_self=lambda x: x.scatter_reduce(2, bins(x, 5), x.cos(), "amin", include_self=False),
    scatter_prod=lambda x: x.scatter_reduce(1, bins(x, 8), x.cos(), "prod"),
    scatter_mean=lambda x: x.scatter_reduce(1, bins(x, 8), x.cos(), "mean"),
    index_add=lambda x: x.index_add(2, bins(x[0, 0], 7), x.cos(), alpha=0.5),
    index_add_distinct=lambda x: x.index_add(1, torch.tensor([6, 1]), x[:, :2]),
    index_copy=lambda x: x.index_copy(2, ranking(x[0, 0], 0), x.sin()),
    index_fill=lambda x: x.index_fill(1, torch.tensor([0, 5, 6]), 1.5),
    index_put_accumulating=lambda x: x.index_put((bins(x[0, 0], 1), bins(x[0, 1], 8)), x[0, 2], accumulate=True),
    sort=lambda x: x.sort(2)[0],
    sort_descending=lambda x: x.sort(1, descending=True)[0],
    gather=lambda x: x.gather(2, bins(x, x.shape[2])),
    take_along_dim=lambda x: x.take_along_dim(ranking(x[:, :1], 2), 2),
    index_select=lambda x: x.index_select(2, ranking(x[0, 0], 0)),
    running_maximum=lambda x: x.cummax(2)[0],
)
snippets(
    argsort=lambda x: (x.argsort(2), x.argsort(1, descending=True)),
    stable_sort=lambda x: bins(x, 4).sort(dim=2, stable=True),
    topk=lambda x: (x.topk(3), x.topk(2, 1, largest=False)),
    order_of_ties=lambda x: (x.relu().argsort(2), x.relu().topk(12)),
    middle_of_ties=lambda x: (x.relu().kthvalue(3, 2, True), x.relu().median(2)),
    topk_of_half=lambda x: x.topk(x.shape[2] // 2),
    kthvalue=lambda x: x.kthvalue(3, 2),
    median=lambda x: (x.median(2), x.median()),
    running_minimum=lambda x: x.cummin(1),
    bucketize=lambda x: torch.bucketize(x, torch.tensor([-1.0, 0, 0.5])),
    searchsorted=lambda x: torch.searchsorted(x.abs().cumsum(2), x[..., :4] + 3, right=True),
    masked_scatter=lambda x: x.masked_scatter(x > 0, x.flatten().cos()),
    one_hot=lambda x: F.one_hot(x.argmax(1), 8),
    one_hot_of_steps=lambda x: F.one_hot(x.argmax(2), x.shape[2]),
    index_by_tensors=lambda x: (
        x[:, [4, 0, 7]],
        x[torch.arange(x.shape[0]), :, x[:, 0].argmax(1)],
        x[:, [1, 2], [3, 4]],
    ),
    take=lambda x: x.take(bins(x[0], 100)),
    grid_sample=lambda x: F.grid_sample(x[:, None], flow(x), align_corners=False),
    grid_sample_nearest=lambda x: F.grid_sample(x[:, None], flow(x), "nearest", "border", True),
    grid_sample_bicubic=lambda x: F.grid_sample(x[:, None], flow(x), "bicubic", "reflection", False),
    grid_sample_bicubic_border=lambda x: F.grid_sample(x[:, None], flow(x), "bicubic", "border", True),
    grid_sample_volume=lambda x: F.grid_sample(
        x.unflatten(1, (1, 2, 4)), x[:, None, None, :3].transpose(3, 4), padding_mode="reflection", align_corners=True
    ),
    affine_grid=lambda x: F.affine_grid(x[:, :2, :3], (x.shape[0], 1, 4, x.shape[2]), align_corners=False),
    pool_with_indices=lambda x: F.max_pool1d(x, 3, 2, 1, return_indices=True),
    pool_images_with_indices=lambda x: F.max_pool2d(
        x.unflatten(1, (2, 4)), (2, 3), ceil_mode=True, return_indices=True
    ),
    unpool=lambda x: F.max_unpool1d(*F.max_pool1d(x, 2, return_indices=True), 2),
)


@snippet(lambda: nn.MaxPool2d(2, return_indices=True), lambda: nn.MaxUnpool2d(2))
def unpool_to_a_size(x, pool, unpool):
    image = x.unflatten(1, (2, 4))
    return unpool(*pool(image), output_size=image.shape)


@snippet(lambda: nn.GRUCell(8, 5))
def fill_steps_in_a_loop(x, cell):
    out, h = x.new_zeros(x.shape[0], 4, 5), x.new_zeros(x.shape[0], 5)
    for t in range(4):
        h = cell(x[..., t], h)
        out[:, t] = h
    return out


@snippet()
def update_a_cache(x):
    cache = x.new_zeros(3, *x.shape)
    cache[0] = x
    cache[1, :, :4] = x[:, 4:]
    cache[2, ..., 1:] = cache[0, ..., :-1]
    return cache


@snippet(lambda: nn.Linear(8, 6), lambda: nn.LSTM(4, 5, batch_first=True))
def rectify_then_read(x, locate, lstm):
    grid = F.affine_grid(locate(x.mean(2)).view(-1, 2, 3), (x.shape[0], 1, 4, 10), align_corners=False)
    return lstm(F.grid_sample(x[:, None], grid, align_corners=False)[:, 0].transpose(1, 2))[0]


snippets(
    assign_a_row_under_a_mask=masking(lambda x: x[..., 0] > 0, lambda x: x[0, 0]),
    assign_a_row_to_masked_samples=masking(lambda x: x[:, 0, 0] > 0, lambda x: x[0, 1]),
    assign_a_row_to_each_masked_channel=masking(lambda x: x[..., 0] == x[..., 0].amax(1, True), lambda x: x[:, 3] * 2),
)
