"""Plans cuDNN's RNN calls. A setting is an algorithm, and the most steps to give cuDNN in one call, or 0 for all."""

import math
from collections.abc import Iterator
from dataclasses import replace

import cupy

from cgraph.compiler.ir.sizes import Dims, all_fixed, fixed
from cgraph.compiler.ir.trees import with_dims
from cgraph.compiler.ir.types import DType
from cgraph.compiler.kernels.cudnn_rnn import CudnnRnn
from cgraph.compiler.kernels.program import Alternative, Kernel
from cgraph.compiler.kernels.views import ALIGNMENT, Buffer
from cgraph.runtime.caches.cache import fingerprint
from cgraph.runtime.caches.tuning import Setting
from cgraph.runtime.cuda.arena import aligned_size
from cgraph.runtime.cuda.device.memory import ConstantStore, copy_async
from cgraph.runtime.cuda.device.ordering import whole_card
from cgraph.runtime.cuda.device.refusals import Refused
from cgraph.runtime.cuda.plans.plan import MAX_ELEMENTS, Launch, Plan, PlanContext
from cgraph.runtime.cuda.plans.rnn_algorithms import RnnAlgorithm, rnn_algorithms, rnn_microseconds, rnn_part
from cgraph.runtime.cuda.plans.rnn_api import RnnDescriptor
from cgraph.runtime.cuda.plans.step_planner import Preference, Request, Search, StepPlanner

_MAX_STEPS = 65535
_MAX_WORKSPACE = (1 << 31) - 1  # a persistent GRU with more has made an illegal access
_MAX_CAPTURED_STEPS = 1 << 13  # the standard algorithm launches kernels at every step
_SPANNING = (RnnAlgorithm.PERSIST_STATIC, RnnAlgorithm.PERSIST_DYNAMIC)
_TUNED_PARTS = (32, 128, 512)
_WIDEST_PAIR = 512


def likely_settings(step: CudnnRnn) -> list[Setting]:
    """The settings that the heuristics would try, best first."""
    return [(algorithm, rnn_part(step, algorithm)) for algorithm in rnn_algorithms(step)]


def rnn_settings(step: CudnnRnn) -> Iterator[Setting]:
    """Every setting that is worth timing."""
    steps, batch, _ = all_fixed(step.input.shape)
    for algorithm in RnnAlgorithm:
        if algorithm != RnnAlgorithm.PERSIST_DYNAMIC:
            yield from ((algorithm, part) for part in (0, *_TUNED_PARTS) if part < steps)
        elif batch <= 16 and step.hidden <= 256:  # it compiles a kernel, which takes too long for larger layers
            yield algorithm, 0


class RnnPlan(Plan):
    """One recurrent layer as calls of `cudnnRNNForward`.

    A long sequence runs in parts, with the states carried between spare buffers at the end of the workspace.
    """

    def __init__(self, step: CudnnRnn, context: PlanContext, constants: ConstantStore, setting: Setting | None) -> None:
        self._step, self._steps, context = step, fixed(step.input.shape[0]), context.for_cudnn()
        settings = [setting] if setting else likely_settings(step)
        for number, part in settings:
            try:
                algorithm = RnnAlgorithm(number)
                self._layer = _tried_layer(step, algorithm, context)
                self._cut(part or self._steps, context.limits.workspace)
                break
            except Refused:
                if number == settings[-1][0]:
                    raise
        self.engine = f"cuDNN RNN {algorithm.name.lower()}"
        if self._part < self._steps:
            self.engine += f", {self._part} steps a call"
        self.capturable = self._steps <= _MAX_CAPTURED_STEPS or algorithm != RnnAlgorithm.STANDARD
        self.exclusive, self.leaves_room = algorithm in _SPANNING, False

        pieces = tuple(self._layer.pieces())
        if all(view.is_constant for view, _ in pieces):
            self._weights, self._packed_each_call = constants.packed(pieces, self._layer.weight_bytes), pieces[:0]
        else:
            self._weights, self._packed_each_call = Buffer(DType.BOOL, self._layer.weight_bytes), pieces
        views = (step.input, step.output, *step.initial, *step.final, *(view for view, _ in self._packed_each_call))
        self.buffers = [self._weights, *(view.buffer for view in views if view)]

    def _cut(self, part: int, limit: int | None) -> None:
        """Settle on parts that are no longer than `part`, and within cuDNN's limits and the user's."""
        step, (_, batch, features) = self._step, all_fixed(self._step.input.shape)
        widest = batch * max(features, len(step.weights) * step.gates * step.hidden)
        part = min(part, self._steps, _MAX_STEPS, MAX_ELEMENTS // widest)
        reason = f"cuDNN cannot run {self._steps} steps of this layer in one call"
        step_bytes = (fixed(view.strides[0]) * view.dtype.bytes for view in (step.input, step.output))
        aligned = ALIGNMENT // math.gcd(ALIGNMENT, *step_bytes)
        while True:
            self._part = part if part == self._steps else part // aligned * aligned
            if not self._part or (self._part < self._steps and len(step.weights) > 1):
                raise Refused(reason)
            needed = max(map(self._layer.prepare, {self._part, self._steps % self._part} - {0}))
            self._spares_at = aligned_size(needed)
            self._spare_bytes = aligned_size(max(self._layer.state_bytes)) if self._part < self._steps else 0
            self.workspace = self._spares_at + 4 * self._spare_bytes  # h and c, before and after a part
            if limit is not None and self.workspace > limit:
                reason = f"it needs {self.workspace:,} bytes of workspace, over the `workspace_limit`"
            elif needed <= _MAX_WORKSPACE:
                return
            part = self._part // 2

    def launch(self, at: Launch) -> None:
        step, weights = self._step, at.base(self._weights)
        if self._packed_each_call:
            cupy.cuda.runtime.memsetAsync(weights, 0, self._layer.weight_bytes, at.stream)
        for view, offset in self._packed_each_call:
            copy_async(weights + offset, at.address(view), fixed(view.bytes), at.stream)
        before, final = ([at.address(v) if v else 0 for v in (*side, None)[:2]] for side in (step.initial, step.final))
        for number, start in enumerate(range(0, self._steps, self._part)):
            steps = min(self._part, self._steps - start)
            spare = [at.workspace + self._spares_at + (2 * (number % 2) + k) * self._spare_bytes for k in range(2)]
            after = final if start + steps == self._steps else spare
            data = [at.address(view.slice(0, start, steps)) for view in (step.input, step.output)]
            states = [before[0], after[0], before[1], after[1]]
            self._layer.forward(at.handle, steps, data, states, weights, at.workspace)
            before = after


def _tried_layer(step: CudnnRnn, algorithm: RnnAlgorithm, context: PlanContext) -> RnnDescriptor:
    """The descriptor of a layer under an algorithm. A persistent one may refuse late, so it is tried first."""
    if algorithm in _SPANNING and not context.has_whole_card:
        raise Refused("it needs the whole card")
    layer = RnnDescriptor(step, algorithm, context)
    if algorithm == RnnAlgorithm.STANDARD:
        return layer

    def trial() -> tuple[str, bytes | None]:
        try:
            whole_card(context.gpu).run(context.handle.stream, layer.try_out, context.handle)
        except Refused as reason:
            return str(reason), str(reason).encode() if reason.lasting else None
        return "", b""

    any_length = replace(step, input=step.input.slice(0, 0, 2), output=step.output.slice(0, 0, 2))
    if reason := context.cache.get("plans", fingerprint(any_length, algorithm), trial, bytes.decode):
        raise Refused(reason)
    return layer


class RnnPlanner(StepPlanner[CudnnRnn]):
    """Plans built-in recurrent layers that go to cuDNN."""

    def plan(self, step: CudnnRnn, request: Request) -> list[Plan]:
        return [RnnPlan(with_dims(step, request.dims), request.context, request.constants, request.setting)]

    def reorder(self, kernel: Kernel, preference: Preference, dims: Dims, context: PlanContext) -> Preference:
        """Put one direction at a time first for a wide layer, whose two directions would not fit on chip together."""
        own = {id: step for id, each in kernel.by_id.items() if isinstance(step := each.lead, CudnnRnn)}
        together, *apart = own
        if not apart or own[together].hidden <= _WIDEST_PAIR:
            return preference
        if rnn_algorithms(with_dims(own[together], dims))[0] != RnnAlgorithm.PERSIST_STATIC:
            return preference
        swapped = {together: apart[0], apart[0]: together}
        return Preference([swapped.get(id, id) for id in preference.ids], preference.reason)

    def time_step_microseconds(self, step: CudnnRnn, dims: Dims, context: PlanContext) -> float:
        return rnn_microseconds(with_dims(step, dims))

    def searches(
        self, step: CudnnRnn, alternative: Alternative, untuned: Alternative, dims: Dims, context: PlanContext
    ) -> list[Search]:
        """Every setting, or only the likely ones where a resident kernel leads."""
        step = with_dims(step, dims)
        if not untuned.calls_cudnn:
            return [Search([setting]) for setting in likely_settings(step)]
        settings = list(rnn_settings(step))
        return [Search(settings, len(settings))]
