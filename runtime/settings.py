"""The options that decide how a checked graph runs."""

from dataclasses import dataclass
from pathlib import Path

PRECISIONS = ("f16", "bf16", "f32", "f64")
KERNEL_CHOICES = ("auto", "cudnn")
RNN_PATHS = ("auto", "cudnn", "resident")


@dataclass(frozen=True)
class Limits:
    """What every plan must respect."""

    deterministic: bool = False
    workspace: int | None = None


@dataclass(frozen=True)
class Settings:
    """`gpu` is `None` for the CPU, and `true_f32` turns TF32 off."""

    gpu: int | None
    true_f32: bool
    kernels: str
    rnn: str
    limits: Limits
    cache_folder: Path
