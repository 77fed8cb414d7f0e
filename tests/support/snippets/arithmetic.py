"""Pointwise functions, reductions and products."""

import math

import torch
import torch.nn.functional as F

from support.parity import snippet, snippets


def whole(x):
    return (x * 9).long()


def by_name(module, names, prepared=lambda x: x):
    for name in names.split():
        snippets(chains=True, **{name: lambda x, name=name: getattr(module, name)(prepared(x))})


by_name(torch, "tan asin acos atan sinh cosh asinh atanh", lambda x: x.tanh() * 0.9)
by_name(torch, "erf erfc expm1 exp2 log1p sinc sign square frac", lambda x: x.tanh() * 0.9)
by_name(torch, "acosh log log2 log10 rsqrt reciprocal", lambda x: x.abs() + 1.5)
by_name(F, "relu6 hardtanh selu celu elu mish silu gelu logsigmoid softsign softplus hardswish hardsigmoid")
by_name(F, "tanhshrink softshrink hardshrink leaky_relu normalize")

snippets(
    chains=True,
    cumsum=lambda x: x.cumsum(2) / 4,
    cumprod=lambda x: x.cos().cumprod(1),
    logcumsumexp=lambda x: x.logcumsumexp(2),
    softmax=lambda x: x.softmax(2) + x.log_softmax(1) + F.softmin(x, 1),
    over_root_of_length=lambda x: x * x.shape[2] ** -0.5,
    over_length=lambda x: x / x.shape[2] + 1 / x.shape[0],
    clamp_by_length=lambda x: x.clamp(-x.shape[2] / 20, x.shape[0]),
    clamp_by_tensors=lambda x: x.clamp(x.flip(1) - 1, x.abs().flip(2)),
    fill_with_length=lambda x: x.masked_fill(x > 1, x.shape[2]) / 8,
    power_of_batch=lambda x: x.cos() ** x.shape[0],
    lerp=lambda x: x.lerp(x.flip(1), 0.3).addcmul(x, x.cos(), value=2).addcdiv(x, x.abs() + 1),
    hypot=lambda x: torch.hypot(x, x.flip(1)),
    logaddexp=lambda x: torch.logaddexp(x, x.flip(1)),
    logit=lambda x: torch.logit(x.sigmoid(), 1e-3),
    threshold=lambda x: F.threshold(x, 0.25, -1.0),
    einsum_mixing=lambda x: torch.einsum("nct,nds,cd->ndt", x, x[..., :3], torch.eye(8) * 0.1 + 0.02),
    attention=lambda x: F.scaled_dot_product_attention(*[x.transpose(1, 2)[:, None]] * 3, is_causal=True)[
        :, 0
    ].transpose(1, 2),
)
snippets(
    rounding=lambda x: (x.floor(), x.ceil(), x.round(), (x * 3).trunc()),
    round_to_decimals=lambda x: x.round(decimals=1),
    atan2=lambda x: torch.atan2(x, x.flip(1)),
    copysign=lambda x: torch.copysign(x, x.flip(1)),
    xlogy=lambda x: torch.xlogy(x.relu(), x.relu()),
    nan_to_num=lambda x: (x.relu().log() + x.flip(1).sqrt()).nan_to_num(0.5, 9, -9),
    kinds_of_number=lambda x: (x.log().isnan(), x.relu().log().isinf(), x.log().isfinite()),
    isclose=lambda x: torch.isclose(x, x.flip(1), atol=0.5),
    signbit=lambda x: x.signbit(),
    heaviside=lambda x: torch.heaviside(x.round(), x),
    fmax=lambda x: torch.fmax(x.log(), x.flip(1)),
    logic=lambda x: ((x > 0) & ~(x > 1) | (x < -1), (x > 0) ^ (x.flip(1) > 0), torch.logical_and(x.round(), x > -1)),
    integer_division=lambda x: (whole(x) // -4, whole(x) % 5, whole(x).div(4, rounding_mode="trunc"), whole(x).fmod(3)),
    float_division=lambda x: (x // 0.3, x % 0.75, x.fmod(0.75)),
    bits=lambda x: (whole(x) & 7, whole(x) | 1, whole(x) ^ whole(x.flip(1)), ~whole(x)),
    casts=lambda x: (x.double(), whole(x).int(), x.bool(), (x > 0).float(), x.half().float()),
    sums=lambda x: (x.sum(), x.mean((0, 2), True), (x > 0).sum(2), x.logsumexp(2), x.log().nansum(1)),
    extremes=lambda x: (
        x.amin(-1),
        x.max(),
        x.max(2),
        x.min(1, True),
        x.argmax(),
        x.argmin(1),
        torch.aminmax(x, dim=1),
    ),
    spreads=lambda x: (x.std(2), x.var(1, False, True), torch.var_mean(x), torch.std_mean(x, (1, 2))),
    norms=lambda x: (x.norm(dim=1), x.norm(1, 2), x.norm(math.inf, 2), x.norm(3, 1), x.norm(), x.norm(dim=(1, 2))),
    truths=lambda x: ((x > 1).any(1), (x > -2).all(), (x > -1).all(2, True)),
    count_nonzero=lambda x: x.relu().count_nonzero(2),
    products=lambda x: ((x / 8 + 1).prod(2), (x / 64 + 1).prod(), x.prod(1, keepdim=True)),
    integer_cumsum=lambda x: ((x > 0).cumsum(2), whole(x).cumsum(0)),
    diff=lambda x: (x.diff(), x.diff(dim=1, prepend=x[:, :1])),
    matmul=lambda x: (
        x.transpose(1, 2) @ x,
        torch.baddbmm(x[..., :1], x, x.transpose(1, 2), beta=0.5, alpha=2),
        x[0].T.mv(x[0, :, 0]),
    ),
    outer=lambda x: (torch.outer(x[0, 0], x[0, 1]), x[0, 0].dot(x[0, 1])),
    einsum=lambda x: (torch.einsum("nct,ndt->ncd", x, x.sin()), torch.einsum("...t->...", x)),
    einsum_diagonal=lambda x: torch.einsum("nii->ni", x @ x.flip(1).transpose(1, 2)),
    einsum_grouped=lambda x: torch.einsum("ngit,gih->ntgh", x.unflatten(1, (2, 4)), torch.arange(24.0).view(2, 4, 3)),
    tensordot=lambda x: torch.tensordot(x, x, ([0, 2], [0, 2])),
    cosine_similarity=lambda x: F.cosine_similarity(x, x.flip(2)),
    pairwise_distance=lambda x: F.pairwise_distance(x, x.flip(1)),
    cdist=lambda x: torch.cdist(x, x[:, :3] + 1),
    cross=lambda x: torch.cross(x[:, :3], x[:, 3:6], dim=1),
    losses=lambda x: (F.mse_loss(x, x.flip(1)), F.l1_loss(x, x.flip(1), reduction="none")),
    glu=lambda x: F.glu(x, 1),
    size_in_floats=lambda x: x * math.sqrt(x.shape[2]),
    size_as_a_tensor=lambda x: x / torch.tensor(x.shape[2], dtype=torch.float32).log(),
)


@snippet(chains=True)
def causal_norm(x):
    counts = torch.arange(1, x.shape[2] + 1, dtype=x.dtype) * x.shape[1]
    mean, power = (each.sum(1, keepdim=True).cumsum(2) / counts for each in (x, x * x))
    return (x - mean) / (power - mean * mean + 1e-2).sqrt()
