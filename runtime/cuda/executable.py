"""The plans for one shape in running order, with a place in the arena for each buffer."""

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence

import cupy
import numpy as np

from cgraph.compiler.ir.sizes import Dims, all_fixed, evaluate, fixed
from cgraph.compiler.ir.types import DType
from cgraph.compiler.kernels.views import ALIGNMENT, Buffer, View, allocate
from cgraph.runtime.cuda.arena import end_to_end, place
from cgraph.runtime.cuda.device.handles import Handle
from cgraph.runtime.cuda.device.memory import ConstantStore, copy_async
from cgraph.runtime.cuda.device.refusals import LaunchRefused, Refused
from cgraph.runtime.cuda.plans.plan import Launch, Plan
from cgraph.runtime.records import Choice

Section = Sequence[slice]
"""Stretches of an executable's plans that follow one another, and may instead run side by side."""


class Executable:
    """A program planned for one shape. It does not change, and belongs to no arena, handle or stream.

    plans: the launches, in order.
    choices: how each kernel of the program runs, for reports.
    sections: those that its CUDA graphs have.
    provisional: whether it was planned in a hurry, and so may have stand-ins for the best plans.
    arena_bytes: the memory that its buffers and workspaces need, shared by lifetime.
    capturable, exclusive: as for a `Plan`, of all its plans together.
    can_run_in_place: whether its inputs and outputs may be the caller's arrays themselves.
    sizes: the bytes of each input, and then of each output.
    borrows: whether its calls take their arena from the caller's allocator. Its inputs and outputs then come last in
        the arena, the smallest first, so that those which are used in place need no room.

    In a stream, its last `states` inputs lie in one block, which is copied as one input, and so do its last outputs.
    """

    def __init__(
        self,
        plans: Sequence[Plan],
        inputs: Sequence[View],
        outputs: Sequence[View],
        dims: Dims,
        constants: ConstantStore,
        choices: Sequence[Choice] = (),
        states: int = 0,
        sections: Sequence[Section] = (),
        provisional: bool = False,
        borrows: bool = False,
    ) -> None:
        self._within: dict[Buffer, tuple[Buffer, int]] = {}
        self.output_types = [(all_fixed(view.shape), view.dtype) for view in outputs[: len(outputs) - states]]
        if states:
            inputs, outputs = ([*side[:-states], self._block(side[-states:])] for side in (inputs, outputs))
        self.output_block_bytes = fixed(outputs[-1].bytes) if states else 0
        self.inputs, self.outputs, self.choices, self.provisional = inputs, outputs, choices, provisional
        self.input_types = [view.dtype for view in inputs]
        self.plans, self.sections, self._dims, self._constants = plans, sections, dims, constants
        self.capturable = bool(plans) and all(plan.capturable for plan in plans)
        self.exclusive = any(plan.exclusive for plan in plans)
        self._reports = {check: check.report for plan in plans for check in plan.checks if check.report}
        self._all_reports = self._block([*dict.fromkeys(self._reports.values())]) if self._reports else None

        # A plan stands for its own workspace.
        uses: list[list[Buffer | Plan]] = [
            [plan, *(self._within.get(each, (each,))[0] for each in plan.buffers)] for plan in plans
        ]
        for section in sections:
            whole = slice(section[0].start, section[-1].stop)
            uses[whole] = [[*itertools.chain(*uses[whole])]] * len(uses[whole])
        first, last = ([view.buffer for view in views if view] for views in (inputs, (*outputs, self._all_reports)))
        steps: list[Sequence[Buffer | Plan]] = [first, *uses, last]
        sizes: dict[Buffer | Plan, int] = {}
        for item in {item for step in steps for item in step}:
            if isinstance(item, Plan):
                sizes[item] = item.workspace
            elif item.constant is None:
                sizes[item] = evaluate(item.elements, dims) * item.dtype.bytes
            else:
                constants.address(item)  # uploads it now, since that cannot be captured
        ends = [*inputs, *outputs]
        self.can_run_in_place = len({view.buffer for view in ends}) == len(ends) and all(
            sizes.get(view.buffer) == view.bytes for view in ends
        )
        self.borrows = borrows and self.can_run_in_place
        apart = {view.buffer: sizes.pop(view.buffer) for view in ends if self.borrows}
        self._offsets, self._inner_bytes = place([[item for item in step if item in sizes] for step in steps], sizes)
        smallest_first = sorted(apart, key=apart.__getitem__)
        _, *offsets, self.arena_bytes = end_to_end([self._inner_bytes, *map(apart.__getitem__, smallest_first)])
        self._offsets |= zip(smallest_first, offsets)
        self.sizes, self._ends = [fixed(view.bytes) for view in ends], ends

    def with_plans(self, plans: Sequence[Plan]) -> "Executable":
        return Executable(plans, self.inputs, self.outputs, self._dims, self._constants)

    def usable(self, addresses: Sequence[int]) -> tuple[int, ...]:
        """Those of the caller's addresses that it can work on in place, with 0 for the rest."""
        return tuple([each if self.can_run_in_place and not each % ALIGNMENT else 0 for each in addresses])

    def bytes_needed(self, in_place: Sequence[int]) -> int:
        """How much of its arena a call uses. `in_place` is as for `launch`."""
        if not self.borrows:
            return self.arena_bytes
        copied = (k for k, own in enumerate(in_place) if not own)
        return max([self._inner_bytes, *(self._offsets[self._ends[k].buffer] + self.sizes[k] for k in copied)])

    def addresses(self, arena: int, places: Iterable[int]) -> dict[int, int]:
        """Where the inputs and then outputs at these places lie, if they are not used in place."""
        return {k: self.address(self._ends[k], arena) for k in places}

    def address(self, view: View, arena: int) -> int:
        return self._base(view.buffer, arena, {}) + fixed(view.offset) * view.dtype.bytes

    def launch(
        self, arena: int, handle: Handle, in_place: Sequence[int] = (), unattended: bool = False, parallel: bool = False
    ) -> None:
        """Launch every plan on the handle's stream, given the address of an arena.

        `in_place` has the addresses of the inputs and outputs, with 0 for those that are in the arena. Only if it is
        `parallel` do its `sections` take further streams.
        """
        outside = {view.buffer: address for view, address in zip([*self.inputs, *self.outputs], in_place)}
        base = functools.partial(self._base, arena=arena, outside=outside)

        def in_order(stretch: slice) -> None:
            for plan in self.plans[stretch]:
                try:
                    plan.launch(Launch(base, arena + self._offsets[plan], handle, handle.stream, unattended))
                except Refused as refusal:
                    raise LaunchRefused(plan.engine, str(refusal)) from None

        done = 0
        for section in self.sections if parallel else ():
            in_order(slice(done, section[0].start))
            handle.side_by_side([functools.partial(in_order, branch) for branch in section])
            done = section[-1].stop
        in_order(slice(done, None))

    def inspect(self, arena: int, stream: int) -> None:
        """Raise any error that a plan has reported in the last launch. It waits for the card only if one may have."""
        if not self._all_reports:
            return
        start, copy = self.address(self._all_reports, arena), np.empty(fixed(self._all_reports.bytes), np.uint8)
        copy_async(copy.ctypes.data, start, copy.nbytes, stream)
        cupy.cuda.runtime.streamSynchronize(stream)
        for plan, report in self._reports.items():
            plan.inspect(copy[self.address(report, arena) - start :][: fixed(report.bytes)].view(report.dtype.numpy))

    def _block(self, views: Sequence[View]) -> View:
        """One buffer of bytes that holds the views end to end."""
        *offsets, size = end_to_end(fixed(view.bytes) for view in views)
        block = allocate(DType.BOOL, (size,))
        self._within |= {view.buffer: (block.buffer, offset) for view, offset in zip(views, offsets)}
        return block

    def _base(self, buffer: Buffer, arena: int, outside: Mapping[Buffer, int]) -> int:
        """The address of a buffer: among the constants, `outside` in the caller's memory, or in the arena."""
        if buffer in self._within:
            block, offset = self._within[buffer]
            return self._base(block, arena, outside) + offset
        if buffer.constant is not None:
            return self._constants.address(buffer)
        return outside.get(buffer) or arena + self._offsets[buffer]
