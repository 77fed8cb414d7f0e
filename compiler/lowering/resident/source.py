"""The text of a resident kernel: the headers, a generated cell, and the numbers of a schedule."""

import functools
from importlib import resources

from cgraph.compiler.lowering.resident.schedules import Schedule

ENTRY = "resident_kernel"
HEADERS = ("basics", "hardware", "cell", "layout", "exchange", "streams", "products", "recurrence")


@functools.cache
def header(name: str) -> str:
    return (resources.files(__package__) / f"{name}.cuh").read_text("utf-8")


def headers() -> str:
    """They follow the prelude that every kernel has."""
    return "\n".join(map(header, HEADERS))


def kernel_source(cell: str, schedule: Schedule) -> str:
    numbers = ("blocks", "groups", "split", "octets", "rows", "tiles", "rounds")
    sizes = ("held", "depth", "slots", "shared_bytes")
    lines = [", ".join(f"{name.upper()} = {getattr(schedule, name)}" for name in names) for names in (numbers, sizes)]
    return f"""namespace {ENTRY}_parts {{
{cell}

struct Schedule {{
  static constexpr Scope SCOPE = Scope::{schedule.scope.name};
  static constexpr int {lines[0]};
  static constexpr int {lines[1]};
}};

extern "C" __global__ void __launch_bounds__({schedule.threads}, 1)
{ENTRY}(const __grid_constant__ Arguments<Cell> arguments) {{
  Recurrence<Layout<Cell, Schedule>>::launch(arguments);
}}
}}
"""
