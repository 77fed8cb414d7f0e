"""The step that runs a recurrent layer as a resident (persistent) kernel, which keeps its weights on chip."""

from cgraph.compiler.ir.sizes import Size, known_or
from cgraph.compiler.kernels.program import CudaKernel
from cgraph.compiler.kernels.resident.costs import ranked_schedules
from cgraph.compiler.kernels.resident.narrowing import Narrowed
from cgraph.compiler.kernels.resident.shape import CellShape
from cgraph.compiler.kernels.resident.source import ENTRY, HEADERS, kernel_source
from cgraph.compiler.kernels.step import Function, GeneratedStep
from cgraph.compiler.kernels.target import Target
from cgraph.compiler.kernels.views import View
from cgraph.grammar.frozen import frozen


@frozen
class Relay:
    """What a layer with lengths needs to run in several legs, as `team.cuh` explains.

    sorting: the kernels that write `order`, which is the rows from the longest to the shortest.
    handed_on: room for the states between legs.
    """

    sorting: tuple[CudaKernel, ...]
    order: View
    handed_on: View


@frozen
class Resident(GeneratedStep):
    """All the time steps of a recurrent layer. Its schedule is chosen once the batch is known.

    source: its `Cell` structure, in CUDA.
    steps: the number of time steps.
    tensors: for each direction and head, views of `[step, row, unit]`, in the order that `CellSource` gives.
    narrowed: f32 weights that it holds as f16, which only a look at their values can justify.
    """

    kind, is_plain, headers = "resident", False, HEADERS

    source: str
    shape: CellShape
    steps: Size
    batch: Size
    tensors: tuple[tuple[View, ...], ...]
    narrowed: tuple[Narrowed, ...]
    relay: Relay | None

    @property
    def summary(self) -> str:
        return ENTRY

    def function(self, target: Target) -> Function:
        schedule = ranked_schedules(self.shape, known_or(self.batch, 1), target.device())[0]
        return Function(ENTRY, kernel_source(self.source, schedule))
