"""The cases of `sweep.py` by kind, each a graph's inputs and an expression. `T=300` is a symbolic size that is 300."""

LONG = "x: f16[N=2, T=2000003]"
TINY = "x: f16[N=1000003, 3]"
SEQUENCE = "x: f16[N=16, 64, T=4001]"
FRAMES = "x: f16[N=16, T=4001, 64]"
ODD_FRAMES = "x: f16[N=16, T=4001, 61]"
ONE_SEQUENCE = "x: f16[N=1, 64, T=4000]"
ONE_FRAMES = "x: f16[N=1, T=4000, 64]"
PIXELS = "x: f16[N=8, H=75, W=110, 64]"
PLANES = "x: f16[N=8, 64, H=75, W=110]"
RGB = "x: f16[N=2, H=720, W=1001, 3]"
BANDS = "x: f16[N=16, T=300, 33, 16]"
CLASSES = "x: f16[N=4, T=200, 5003]"
SIGNAL = "x: f32[N=16, T=160000]"


def channels_last(layer, rank=3):
    """A layer of a tensor that lies channels-last, as a convolution leaves it, and whose result does too."""
    there, back = [0, rank - 1, *range(1, rank - 1)], [0, *range(2, rank), 1]
    return f"x |> permute({there}) |> {layer} |> permute({back})"


CASES = {
    "reductions": [
        (LONG, "mean(x, 1)"),
        (LONG, "argmax(x, 1)"),
        (TINY, "sum(x, 1)"),
        (TINY, "amax(x, 0)"),
        (SEQUENCE, "mean(x, 2)"),
        (SEQUENCE, "norm(x, dim=1)"),
        (FRAMES, "mean(x, 1)"),
        (FRAMES, "argmax(x, 2)"),
        (ODD_FRAMES, "amax(x, 1)"),
        (ONE_FRAMES, "norm(x - mean(x, [1, 2], true), dim=[1, 2])"),
        (PIXELS, "mean(x, [1, 2])"),
        (RGB, "mean(x, [1, 2])"),
        (CLASSES, "argmax(x, 2)"),
    ],
    "norms": [
        (ONE_SEQUENCE, "group_norm(x, 1)"),
        (ONE_FRAMES, channels_last("group_norm(1)")),
        (ONE_FRAMES, channels_last("instance_norm")),
        (SEQUENCE, "instance_norm(x)"),
        (FRAMES, channels_last("instance_norm")),
        (FRAMES, channels_last("group_norm(1)")),
        (FRAMES, "layer_norm(x)"),
        (ODD_FRAMES, "layer_norm(x)"),
        (PIXELS, channels_last("group_norm(16)", 4)),
        (BANDS, "layer_norm(x, [33, 16])"),
        (FRAMES, "rms_norm(x)"),
    ],
    "softmax": [
        (LONG, "log_softmax(x, 1)"),
        (TINY, "softmax(x, 1)"),
        (CLASSES, "log_softmax(x, 2)"),
        (FRAMES, "softmax(x, 1)"),
        (SEQUENCE, "softmax(x, 1)"),
    ],
    "scans": [
        ("x: f32[N=2, T=2000003]", "cumsum(x, 1)"),
        (TINY, "cumsum(x, 1)"),
        (FRAMES, "cumsum(x, 1)"),
        (SEQUENCE, "cumsum(x, 2)"),
        (ONE_FRAMES, "logcumsumexp(x, 1)"),
    ],
    "pooling": [
        (SEQUENCE, "max_pool1d(x, 3, 2, 1)"),
        (SEQUENCE, "avg_pool1d(x, 1000)"),
        (SEQUENCE, "avg_pool1d(x, 31, 1, 15)"),
        (FRAMES, channels_last("avg_pool1d(100, ceil_mode=true)")),
        (PLANES, "max_pool2d(x, 2)"),
        (PIXELS, channels_last("max_pool2d(3, 2, 1)", 4)),
        (PIXELS, channels_last("avg_pool2d([75, 110])", 4)),
    ],
    "sorts": [
        ("x: f16[N=100003, 8]", "argsort(x)"),
        ("x: f16[N=1000, 1000]", "argsort(x)"),
        ("x: f32[T=500000]", "argsort(x)"),
        (CLASSES, "argsort(x, 2, true, k=5)"),
        ("x: f32[T=500000]", "argsort(x, k=5)"),
    ],
    "pointwise": [
        (LONG, "gelu(x)"),
        (f"{SEQUENCE}, s: f16[N=16, 64, 1]", "x * sigmoid(s)"),
        (f"{ODD_FRAMES}, s: f16[61]", "x * s + 1"),
        (f"{FRAMES}, s: f16[N=16, 64, T=4001]", "x + permute(s, [0, 2, 1])"),
        (FRAMES, "glu(x)"),
    ],
    "moves": [
        (SEQUENCE, "permute(x, [0, 2, 1])"),
        (FRAMES, "permute(x, [0, 2, 1])"),
        (RGB, "permute(x, [0, 3, 1, 2])"),
        ("x: f32[A=2001, B=2003]", "permute(x, [1, 0])"),
        (SEQUENCE, 'pad(x, [3, 3], "reflect")'),
        (PIXELS, "pad(x, [0, 0, 1, 1, 1, 1])"),
        (ODD_FRAMES, "cat([x, slice(x, 2, 0, 3)], 2)"),
        (SIGNAL, "unfold(x, 1, 400, 160)"),
    ],
    "interpolation": [
        (ONE_SEQUENCE, 'interpolate(x, scale_factor=16, mode="linear")'),
        (BANDS, channels_last("interpolate(scale_factor=[1, 2])", 4)),
        ("x: f16[N=2, 3, H=360, W=501]", 'interpolate(x, scale_factor=2, mode="bilinear")'),
        ("x: f16[N=4, 16, 64, 64], g: f16[N=4, 100, 100, 2]", "grid_sample(x, g)"),
    ],
    "indexing": [
        ("x: i64[N=64, T=300]", "embedding(x, 1000, 256)"),
        (f"{SEQUENCE}, i: i64[K=3001]", "index_select(x, 2, i)"),
        ("x: f16[N=1000, 1000], i: i64[N=1000, 1000]", "take_along_dim(x, i, 1)"),
        ("x: f32[1000, 64], i: i64[K=20000], v: f32[K=20000, 64]", "index_add(x, 0, i, v)"),
        ("x: f32[N=64, 1000], i: i64[N=64, K=4000], v: f32[N=64, K=4000]", "scatter_add(x, 1, i, v)"),
    ],
    "spectra": [
        (SIGNAL, "stft(x, 400, 160, window=hann_window(400))"),
        ("x: f32[N=16, 257, T=500, 2]", "istft(x, 512, 256, window=hann_window(512))"),
        ("x: f32[N=100003, 16]", "rfft(x)"),
        ("x: f32[N=500, 1021]", "rfft(x)"),
    ],
    "convolutions": [
        ("x: f16[N=16, 1, T=160000]", "conv1d(x, 16, 16, stride=8)"),
        (FRAMES, channels_last("conv1d(1, 7)")),
        (ODD_FRAMES, channels_last("conv1d(37, 3)")),
        (RGB, channels_last("conv2d(16, 3, stride=2)", 4)),
        (FRAMES, channels_last("conv1d(64, 3, groups=4)")),
        (FRAMES, channels_last("conv1d(64, 15, groups=64)")),
        (BANDS, channels_last("conv2d(16, 3, dilation=[5, 1], padding=[0, 1], groups=16)", 4)),
        (FRAMES, channels_last("conv_transpose1d(1, 16, stride=8)")),
        (BANDS, channels_last("conv_transpose2d(16, [1, 5], stride=[1, 2], groups=2)", 4)),
    ],
    "products": [
        (TINY, "linear(x, 5)"),
        (FRAMES, "linear(x, 1)"),
        (ODD_FRAMES, "linear(x, 37)"),
        ("x: f16[N=1, 2048]", "linear(x, 2048)"),
        ("x: f16[N=20000, 4, 4], z: f16[N=20000, 4, 4]", "matmul(x, z)"),
        ("x: f32[N=32, A=101, 64], z: f32[N=32, 64, A=101]", "matmul(x, z)"),
        ("x: f16[N=16, 1, T=4001], z: f16[N=16, T=4001, 64]", "matmul(x, z)"),
        ("x: f32[N=16, 1, T=4001], z: f32[N=16, T=4001, 64]", "matmul(x, z)"),
    ],
    "recurrent": [
        ("x: f16[33, N=19200, 8]", "gru(x, 4)"),
        ("x: f16[T=20, N=2000, 24]", "lstm(x, 12, bidirectional=true)"),
        ("x: f16[T=3, N=1, 40]", "gru(x, 100)"),
    ],
}
