"""What ordinary and transposed convolutions have in common."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal

from cgraph.compiler.ir.graph import Arrays, Order, Value
from cgraph.compiler.ir.initializers import Initializer, default_for
from cgraph.compiler.ir.sizes import Shape, all_fixed, fixed, product
from cgraph.compiler.ir.traits import TakesEpilogue
from cgraph.compiler.ir.types import Array
from cgraph.compiler.kernels.cudnn_graph import CudnnExpr
from cgraph.compiler.kernels.epilogue import Epilogue
from cgraph.compiler.kernels.loops import Element
from cgraph.compiler.kernels.target import MmaType, Target
from cgraph.compiler.kernels.tiled.kernel import Axis, ConvProblem
from cgraph.compiler.kernels.tiled.step import CudnnFit
from cgraph.compiler.kernels.views import ALIGNMENT, View, channels_last, row_major
from cgraph.compiler.lowering.alternatives import AlternativeBuilder
from cgraph.compiler.lowering.context import Lowerable, LoweringContext, Seam
from cgraph.compiler.lowering.contractions import MANY_CHANNELS, Form, lower_contraction
from cgraph.compiler.lowering.tiled import tiled_leads
from cgraph.compiler.ops.call import Call, Ints
from cgraph.compiler.ops.shape import Flip
from cgraph.compiler.ops.suggestions import as_channels_first
from cgraph.compiler.ops.windows import Window
from cgraph.grammar.diagnostics import Code
from cgraph.grammar.frozen import frozen

_DEEP_FILTER = 4096  # elements in one filter, beyond which cuDNN's run-time fusions are slow
_LONG_RUN = 64  # bytes of output channels at one position, from which a tiled kernel may reorder the other axes

Mode = Literal["cross_correlation", "convolution"]
Algorithm = Literal["auto", "gemm", "winograd", "fft"]


@frozen(kw_only=True)
class Filtering(Lowerable, TakesEpilogue):
    """The base of ordinary and transposed convolutions: their shared fields, and most of their lowering.

    algorithm: the kind of cuDNN engine to prefer, or "auto".
    allow_tf32: whether f32 operands may be rounded to TF32. If not, it keeps f32's accuracy, as `linear` does.
    """

    input: Value
    weight: Value
    bias: Value | None
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int = 1
    algorithm: str = "auto"
    allow_tf32: bool = True

    @property
    def kernel(self) -> tuple[int, ...]:
        return all_fixed(self.weight.shape[2:])

    def arguments(self) -> dict[str, object]:
        defaults = dict.fromkeys(("stride", "dilation"), (1,) * len(self.kernel))
        return {name: value for name, value in super().arguments().items() if (name, value) not in defaults.items()}

    def all_arguments(self) -> dict[str, object]:
        return super().all_arguments() | {"stride": self.stride, "dilation": self.dilation}

    def mixes_everywhere(self, axis: int) -> bool:
        """Whether an input element may affect any place along `axis`.

        That is so among the channels, and along any spatial axis where a Winograd or FFT transform spreads a NaN.
        """
        return axis == 1 or (axis > 1 and self.algorithm in ("winograd", "fft"))

    def operand_order(self, wanted: Order | None) -> Order | None:
        return channels_last(self.input.rank)

    def reads_in_parts(self, operand: Value, axis: int) -> bool:
        return operand == self.input and (axis == 1 or (axis > 1 and self.reads_no_padding(axis)))

    def reads_no_padding(self, axis: int) -> bool:
        """Whether every output reads only real input along this spatial axis, and no padding."""
        raise NotImplementedError

    def biased(self, output: Array, arrays: Arrays) -> Array:
        """Adds the bias, if there is one, to a NumPy result in place."""
        if self.bias:
            output += arrays[self.bias].reshape(-1, *[1] * len(self.kernel))
        return output

    def form(
        self,
        context: LoweringContext,
        kind: str,
        source: Callable[[AlternativeBuilder], View],
        windows: Sequence[Window],
        detail: str = "",
        crop: tuple[Shape, Callable[[View], View]] | None = None,
    ) -> list[Form]:
        """The ways to put it to cuDNN as `kind`, `conv_fprop` or `conv_dgrad`: channels-last, then channels-first.

        `source` gives the input, and may add kernels that prepare it. `detail` extends the title, and `crop` is as in
        `Form`.
        """

        def laid_out(title: str, order: Order) -> Form:
            def head(alternative: AlternativeBuilder) -> CudnnExpr:
                operands = (source(alternative), context.views[self.weight])
                images = tuple(alternative.dense(as_image(view), order) for view in operands)
                return CudnnExpr(kind, images, cudnn_attributes(windows))

            return Form(title, head, lambda _, view: as_image(view), order, fuses=order[-1] == 1, crop=crop)

        rank, title = max(len(windows), 2) + 2, f"cuDNN {kind}{detail}"
        return [laid_out(title, channels_last(rank)), laid_out(f"{title}, channels first", row_major(rank))]

    def add_kernel(
        self,
        context: LoweringContext,
        forms: Sequence[Form],
        direct: Element,
        weight: View,
        axes: Sequence[Axis] | None,
        no_fusion_reason: str | None = None,
    ) -> None:
        """Adds its kernel, whose alternatives are cuDNN's `forms`, a tiled or depthwise kernel, and `direct`.

        `weight` and `axes` describe it to those two. `axes` is `None` if they cannot run it.
        """
        rank, grouped = self.input.rank, self.groups > 1
        epilogue = context.epilogue.with_bias(context.views[self.bias].with_rank(rank, first=1) if self.bias else None)
        precompiled = set(epilogue.before_mask().names) <= {"bias", "add", "relu"}
        if precompiled and grouped:
            no_fusion_reason = "cuDNN's precompiled fusions are very slow on grouped convolutions"
        if not precompiled and fixed(product(self.weight.shape[1:])) > _DEEP_FILTER:
            no_fusion_reason = (
                "with a filter this large, cuDNN's compiled fusions lose more than a separate epilogue costs"
            )
        problem = self._conv_problem(context, weight, axes, epilogue, precompiled) if axes else None
        # Our own kernels can write whatever order is wanted, as long as runs of channels stay together.
        wanted = context.wanted_order
        long_runs = fixed(context.result.shape[1]) * weight.dtype.bytes >= _LONG_RUN
        is_tiled = problem and problem.mma and tiled_leads(context, problem)
        output = context.allocate(
            wanted if is_tiled and long_runs and wanted and wanted[-1] == 1 else channels_last(rank)
        )
        forms = [replace(form, detour=form is not forms[0]) for form in forms]
        generated = context.generated(output, epilogue.after(direct), [] if grouped else [1])
        mma = self.mma(context.target)
        lower_contraction(
            context, output, epilogue, forms, generated, mma, 1, problem, no_fusion_reason, self.algorithm
        )

    def mma(self, target: Target) -> MmaType | None:
        """The type in which the tensor cores multiply its operands, if they can."""
        return (target.convolution_type if self.allow_tf32 else target.linear_type)(self.weight.dtype)

    def _conv_problem(
        self, context: LoweringContext, weight: View, axes: Sequence[Axis], epilogue: Epilogue, precompiled: bool
    ) -> ConvProblem:
        """Describes it to the tiled kernel, with a rating of how well cuDNN would run it instead."""
        filters, channels = fixed(weight.shape[0]) // self.groups, fixed(weight.shape[1])
        copies_first = context.prologue or any(axis.mode != "constant" or axis.upsamples for axis in axes)
        if self.mma(context.target) == MmaType.TF32X3:
            cudnn_fit = CudnnFit.WITHOUT_TENSOR_CORES
        elif channels * weight.dtype.bytes < ALIGNMENT:
            cudnn_fit = CudnnFit.THIN
        elif copies_first or min(filters, channels) < MANY_CHANNELS:
            cudnn_fit = CudnnFit.AWKWARD
        else:
            is_quick = precompiled or {*epilogue.names} - {"cast"} == {"relu_backward"}
            cudnn_fit = CudnnFit.READY if is_quick and self.groups == 1 else CudnnFit.COMPILED
        if context.prologue:
            parts, seam = context.prologue.operands, context.prologue.seam
        else:
            parts, seam = [context.views[self.input]], Seam()
        axes = [
            replace(axis, before=axis.before - seam.start, mode=seam.mode) if k == seam.axis else axis
            for k, axis in enumerate(axes, start=2)
        ]
        order, mma = row_major(weight.rank), self.mma(context.target)
        return ConvProblem(parts, weight, axes, epilogue, order, cudnn_fit, mma, seam.axis, self.groups)


def as_image(view: View) -> View:
    """A convolution's tensor as cuDNN takes it. cuDNN fuses nothing after one of rank 3, so 1-D runs as 2-D."""
    return view.unsqueeze(2) if view.rank == 3 else view


def cudnn_attributes(windows: Sequence[Window]) -> tuple[tuple[str, object], ...]:
    """The arguments that describe these windows to cuDNN, over tensors that are `as_image`."""
    windows = [Window(1, 1, 1, 0, 0), *windows] if len(windows) == 1 else windows
    return (
        ("pre_padding", tuple(window.before for window in windows)),
        ("post_padding", tuple(window.after for window in windows)),
        ("stride", tuple(window.stride for window in windows)),
        ("dilation", tuple(window.dilation for window in windows)),
    )


def expect_channels(call: Call, input: Value) -> int:
    """Checks a convolution's input, and gives its number of channels."""
    rank = call.spatial_rank + 2
    axes = ["length", "height, width", "depth, height, width"][call.spatial_rank - 1]
    layout, stage = f"[batch, channels, {axes}]", as_channels_first(input, rank, call.graph)
    call.expect_rank(input, rank, rank, layout, stage)
    call.expect_float(input)
    return call.fixed_size(input, 1, "channels", layout, stage)


def filter_and_bias(
    call: Call,
    input: Value,
    out: int | None,
    kernel_size: Ints | None,
    groups: int,
    weight: Value | None,
    bias: Value | bool | None,
    mode: Mode,
    name: str | None,
    init: Initializer | None,
    transposed: bool = False,
) -> tuple[Value, Value | None]:
    """Checks a convolution's input and channel counts. Returns its weight and bias, as given or newly created.

    `out` and `kernel_size` default to those of a given `weight`. In the mode "convolution" the weight comes flipped, so
    the IR has only cross-correlation.
    """
    rank, channels = call.spatial_rank + 2, expect_channels(call, input)
    if weight is not None:
        complaint = f"needs a rank-{rank} `weight`, found {weight.type}"
        call.expect(weight.rank == rank, complaint, code=Code.RANK, argument="weight")
        given = tuple(call.fixed_size(weight, axis, "weights") for axis in range(rank))
        if out is None:
            out = given[1] * groups if transposed else given[0]
        kernel_size = given[2:] if kernel_size is None else kernel_size
    for parameter, value in (("out", out), ("kernel_size", kernel_size)):
        call.expect(value is not None, "needs `out` and `kernel_size`", code=Code.ARGUMENTS, argument=parameter)
    assert out is not None and kernel_size is not None
    call.expect_at_least(1, out=out, groups=groups)
    call.expect(channels >= 1, f"needs `channels` to be at least 1, found {channels}")
    complaint = f"cannot divide {channels} input and {out} output channels into {groups} groups"
    call.expect(channels % groups == 0 and out % groups == 0, complaint, code=Code.SHAPE)
    leading = (channels, out // groups) if transposed else (out, channels // groups)
    shape = (*leading, *call.per_axis("kernel_size", kernel_size))
    layer, default = call.layer(name, init, input.dtype), default_for(fixed(product(shape[1:])))
    weight = layer.weight(shape, weight, default)
    if mode == "convolution":
        weight = call.emit(Flip(weight, tuple(range(2, rank))))
    return weight, layer.bias((out,), bias, default)


def padding_pair(call: Call, padding: Ints) -> tuple[int, int]:
    """One axis's padding as the amounts before and after it."""
    pair = padding if isinstance(padding, tuple) else (padding, padding)
    call.expect(len(pair) == 2, f"needs a pair `[before, after]` in `padding`, found {list(pair)}", argument="padding")
    call.expect_at_least(0, padding=min(pair))
    return pair[0], pair[1]


def expect_one_per_axis(call: Call, padding: tuple[object, ...]) -> None:
    help = "pad one axis unevenly with `[[before, after]]`" if call.spatial_rank == 1 else None
    complaint = f"needs one `padding` for each of its {call.spatial_rank} axes, found {len(padding)}"
    call.expect(len(padding) == call.spatial_rank, complaint, help, argument="padding")
