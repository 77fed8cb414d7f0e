"""The outline of a cell: all that the choice of a resident kernel's schedule depends on."""

from dataclasses import dataclass

from cgraph.compiler.kernels.target import MmaType


class NotResident(Exception):
    """A cell has no resident kernel. The message says why."""


@dataclass(frozen=True)
class Product:
    """Matrices, or gates, that multiply one operand of `width`. A stage's operands depend on earlier stages."""

    stage: int
    gates: int
    width: int


@dataclass(frozen=True)
class CellShape:
    """What a schedule has to know of a cell. `kept` counts a unit's values that outlive a stage."""

    units: int
    directions: int
    stored_bytes: int
    mma: MmaType
    products: tuple[Product, ...]
    step_inputs: int
    constants: int
    kept: int
    plain_operations: int
    functions: int

    @property
    def operand_bytes(self) -> int:
        return self.mma.dtype.bytes

    @property
    def widest(self) -> int:
        return max(range(len(self.products)), key=lambda k: self.products[k].width, default=0)

    @property
    def stages(self) -> int:
        return len({product.stage for product in self.products})

    @property
    def most_gates(self) -> int:
        """Of a stage."""
        return max((sum(p.gates for p in self.products if p.stage == each.stage) for each in self.products), default=1)

    @property
    def weight_bytes(self) -> int:
        return sum(product.gates * product.width for product in self.products) * self.units * self.operand_bytes
