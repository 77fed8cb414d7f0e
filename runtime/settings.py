"""The options that decide how a checked graph runs."""

from pathlib import Path

from cgraph.grammar.frozen import frozen

PRECISIONS = ("f16", "bf16", "f32", "f64")
KERNEL_CHOICES = ("auto", "cudnn")
RNN_PATHS = ("auto", "cudnn", "resident")


@frozen
class Limits:
    """What every plan must respect: whether it has to be `deterministic`, and its most bytes of `workspace`."""

    deterministic: bool = False
    workspace: int | None = None


@frozen
class Settings:
    """The options of a model that concern running it, with every default and the device resolved.

    gpu: the number of the GPU, or `None` for the CPU.
    true_f32: whether TF32 is turned off.
    kernels, rnn: one of `KERNEL_CHOICES`, and one of `RNN_PATHS`.
    """

    gpu: int | None
    true_f32: bool
    kernels: str
    rnn: str
    limits: Limits
    cache_folder: Path
