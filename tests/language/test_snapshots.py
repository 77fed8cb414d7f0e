"""Every code, as its reader sees it. Run this file to write `snapshots/diagnostics.txt` again."""

import re
import warnings
from pathlib import Path

import cgraph
from cgraph.grammar.diagnostics import Code

SNAPSHOT = Path(__file__).with_name("snapshots") / "diagnostics.txt"
BLOCKS = """block down(x, stride: int) -> (y) {
  y = x |> conv2d(128, 3, stride=stride, padding=1)
}
block again(x) -> (y) { y = again(x) }
cell step(x) -> (y) { y = cat([x, x]) }
graph crnn(image: f32[N, 1, 32, W], widths: i32[N]) -> (y) {
  features = image |> conv2d(128, 3, padding=1, name="first") |> max_pool2d(2)
  steps = features |> rearrange("n c h w -> w n (c h)")
"""
BODIES = [
    "y = features |> relu |>",
    "y = features |> sofplus",
    "true = 1 y = features",
    "y = features |> conv2d(64, (3, 3), strides=2)",
    "y = features |> for i in 0..2 { down(1 - i) }",
    "y, h = steps |> lstm(256)",
    "y = again(features)",
    "y = features * 9 ** 9 ** 9",
    "y = widths |> linear(4)",
    "y = features + image",
    'y = features |> lstm(256, name="rnn")',
    "y = features\n    |> gru(256, batch_first=true)",
    "y: f32[N, 128, 16, W] = features",
    "y = features |> linear(37)",
    'y = features |> conv2d(128, 3, name="first")',
    "y = steps |> step",
    "y = image |> with_lengths(widths, 3) |> sum(0)",
    'y = features |> for i in 0..2 { conv2d(128, 1, name="same") }',
    "y = with_lengths(image, widths, 3) + flip(image, 3)",
    "y = features |> conv2d(128, 8, 3)",
]


def compiled(body, **options):
    return cgraph.compile_source(f"{BLOCKS}  {body}\n}}", seed=0, device="cpu", **options)


def import_a_decomposition():
    import torch

    module = type("Decomposer", (torch.nn.Module,), {"forward": lambda self, x: torch.linalg.svdvals(x)})
    cgraph.from_torch(module(), torch.ones(3, 3))


def rendered(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            action()
        except cgraph.CompileError as error:
            return str(error)
    (warning,) = (each.message for each in caught)
    return warning.diagnostic.render(warning.source)


def snapshot():
    actions = [
        lambda: cgraph.compile("gone.cgraph"),
        lambda: compiled("y = image", precison="f16"),
        *(lambda body=body: compiled(body) for body in BODIES),
        lambda: compiled("y = steps |> gru(4, reverse=true)").stream("W"),
        lambda: compiled("y = pack(steps, widths)").batched(),
        lambda: compiled('y = inference_only(steps, "it is quantised", false)').dump("gradient"),
        import_a_decomposition,
    ]
    return re.sub(rf"{re.escape(__file__)}:\d+", "module.py:1", "\n\n".join(map(rendered, actions))) + "\n"


def test_every_code_reads_as_it_did():
    assert snapshot() == SNAPSHOT.read_text()
    assert set(re.findall(r"^\w+\[(\w+)\]", SNAPSHOT.read_text(), re.M)) == set(Code)


if __name__ == "__main__":
    SNAPSHOT.write_text(snapshot())
