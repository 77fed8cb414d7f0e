"""The text of a resident kernel: a generated cell, and the numbers of a schedule."""

from cgraph.compiler.kernels.headers import TENSOR_CORES
from cgraph.compiler.kernels.resident.schedules import Schedule

ENTRY = "resident_kernel"
_OWN = ("wgmma_hardware", "cell", "layout", "exchange", "step_inputs", "products", "wgmma", "recurrence")
HEADERS = (*TENSOR_CORES, *(f"resident/{name}" for name in _OWN))


def kernel_source(cell: str, schedule: Schedule) -> str:
    """The kernel for the source of a `Cell` structure under one schedule. It is compiled after `HEADERS`."""
    numbers = ("blocks", "groups", "split", "octets", "rows", "tiles", "rounds")
    sizes = ("held", "ring_steps", "slots", "shared_bytes")
    lines = [", ".join(f"{name.upper()} = {getattr(schedule, name)}" for name in names) for names in (numbers, sizes)]
    return f"""namespace {ENTRY}_parts {{
{cell}

struct Schedule {{
  static constexpr SyncScope SCOPE = SyncScope::{schedule.scope.name};
  static constexpr bool WGMMA = {str(schedule.wgmma).lower()};
  static constexpr int {lines[0]};
  static constexpr int {lines[1]};
}};

extern "C" __global__ void __launch_bounds__({schedule.threads}, 1)
{ENTRY}(const __grid_constant__ Arguments<Cell> arguments) {{
  Recurrence<Layout<Cell, Schedule>>::launch(arguments);
}}
}}
"""
