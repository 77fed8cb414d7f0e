"""The text of a resident kernel: a generated cell, and the numbers of a schedule."""

from cgraph.compiler.kernels.headers import TENSOR_CORES
from cgraph.compiler.kernels.resident.pipelines import PipelineSchedule
from cgraph.compiler.kernels.resident.schedules import LaneSchedule, Schedule

ENTRY = "resident_kernel"
_OWN = (
    "wgmma_hardware",
    "statistics",
    "cell",
    "team",
    "lanes",
    "layout",
    "exchange",
    "step_inputs",
    "products",
    "wgmma",
    "recurrence",
    "pipeline",
)
HEADERS = (*TENSOR_CORES, *(f"resident/{name}" for name in _OWN))


def kernel_source(cell: str, schedule: Schedule) -> str:
    """The kernel for the source of a `Cell` structure under one schedule. It is compiled after `HEADERS`."""
    groups: list[tuple[str, ...]] = [("blocks", "warps", "capacity", "shared_bytes")]
    lines: list[str] = []
    if isinstance(schedule, LaneSchedule):
        kernel = "Lanes<LaneLayout<Cell, Schedule>>"
        groups += [("row_lanes", "ahead")]
    elif isinstance(schedule, PipelineSchedule):
        kernel = "Pipeline<PipelineLayout<Cell, Schedule>>"
        groups += [("groups", "quads", "tiles", "rounds", "held"), ("piece_depth", "piece_slots", "input_slots")]
        groups += [("registers", "few_registers")]
    else:
        kernel = "Recurrence<Layout<Cell, Schedule>>"
        lines += [f"SyncScope SCOPE = SyncScope::{schedule.scope.name}", f"bool WGMMA = {str(schedule.wgmma).lower()}"]
        groups += [
            ("groups", "split", "octets", "rows", "tiles", "rounds"),
            ("held", "ring_steps", "slots", "octet_stride"),
        ]
    lines += ["int " + ", ".join(f"{name.upper()} = {getattr(schedule, name)}" for name in names) for names in groups]
    constants = "\n".join(f"  static constexpr {line};" for line in lines)
    return f"""namespace {ENTRY}_parts {{
{cell}

struct Schedule {{
{constants}
}};

extern "C" __global__ void __launch_bounds__({schedule.threads}, 1)
{ENTRY}(const __grid_constant__ Arguments<Cell> arguments) {{
  {kernel}::launch(arguments);
}}
}}
"""
