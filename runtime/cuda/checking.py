"""Checks a fast kernel against its plain form before its first use, on a card or a cuDNN that is not yet tested."""

import threading
import warnings
from collections.abc import Callable

from cgraph.compiler.ir.sizes import Dims, evaluate
from cgraph.compiler.ir.trees import symbols_in
from cgraph.compiler.kernels.headers import all_headers_digest
from cgraph.compiler.kernels.listing import describe
from cgraph.compiler.kernels.program import Kernel
from cgraph.runtime.cuda.bench import Bench
from cgraph.runtime.cuda.device.memory import ConstantStore
from cgraph.runtime.cuda.device.refusals import Refused
from cgraph.runtime.cuda.plans.plan import Plan, PlanContext
from cgraph.runtime.errors import OutOfMemory

_LEAST_STEPS = 256
_AGREES = b""
_STRAYS = b"its result strays from that of the plain generated kernel"
_UNTOLD = b"it cannot be checked, since made-up inputs give no finite result"
_on_trial = threading.Lock()  # a trial takes as much memory as its layer, several times over


def check(
    subject: str,
    plan: Callable[[ConstantStore], list[Plan]],
    kernel: Kernel,
    dims: Dims,
    context: PlanContext,
    constants: ConstantStore,
) -> None:
    """Raise `Refused` unless what `plan` builds gives the kernel's plain result. The verdict is kept by `subject`."""

    def trial() -> tuple[bytes, bytes]:
        made_up = constants.for_trials()
        plans = plan(made_up)
        try:
            with _on_trial:
                verdict = _verdict(Bench(kernel, dims, context, made_up), plans)
        except OutOfMemory as error:
            warnings.warn(f"{describe(kernel)} takes a slower form: checking it {error}", RuntimeWarning, 1)
            raise Refused(f"there is no room to check it: {error}") from None
        return verdict, verdict

    if objection := context.cache.get("plans", f"the verdict on {subject} {all_headers_digest()}", trial, bytes):
        raise Refused(objection.decode())


def shortened(kernel: Kernel, dims: Dims) -> Dims:
    """The sizes to check a kernel at. A long sequence shows no more than its start, and its plain form is slow."""
    steps, others = kernel.outputs[0].shape[:1], tuple(view.shape[1:] for view in (*kernel.inputs, *kernel.outputs))
    names = symbols_in(steps)
    if not kernel.reserve or len(names) != 1 or names[0] in symbols_in(others):
        return dims
    while dims[names[0]]:
        shorter = {**dims, names[0]: dims[names[0]] // 2}
        if evaluate(steps[0], shorter) < _LEAST_STEPS:
            break
        dims = shorter
    return dims


def _verdict(bench: Bench, plans: list[Plan]) -> bytes:
    if not bench.can_tell:
        return _UNTOLD
    return _AGREES if bench.agrees(plans) else _STRAYS
