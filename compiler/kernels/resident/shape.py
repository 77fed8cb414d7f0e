"""The outline of a cell: all that the choice of a resident kernel's schedule depends on."""

from enum import IntEnum

from cgraph.compiler.kernels.target import MmaType
from cgraph.grammar.frozen import frozen


class NotResident(Exception):
    """A cell has no resident kernel. The message says why."""


class Fold(IntEnum):
    """What a statistic makes of all the units of a row, as in `statistics.cuh`."""

    NONE = 0
    SUM = 1
    MAX = 2
    ARGMAX = 3
    POWERS = 4
    MOMENTS = 5

    @property
    def normalises(self) -> bool:
        """Whether it gives a mean and a scale."""
        return self in (Fold.POWERS, Fold.MOMENTS)


@frozen
class Product:
    """The matrices, one for each of its `gates`, that multiply one operand of `width` units.

    The widest of the gates has `units` units. The products of a `stage` are independent of one another, and their
    operands depend on earlier stages. A product `is_fed` if its operand is a step input that nothing else reads.

    depth: how many of the operand's units a row of a matrix multiplies.
    block: if that is not all of them, how many rows multiply the same ones.
    rows: the units that need rows of the matrices. A gate that is one wide has a copy for every unit of the cell.
    fold: a statistic is exchanged as an operand is, and so counts as a product with no gates and no depth.
    """

    stage: int
    gates: int
    width: int
    units: int
    is_fed: bool
    depth: int
    rows: int
    block: int = 0
    fold: Fold = Fold.NONE


@frozen
class CellShape:
    """What a schedule has to know of a cell.

    units: the width of its widest value.
    directions: how many recurrences share no value: each direction, or each of its independent heads.
    unfed_units: the same, but for the operands of fed products.
    input_weights: how many weights multiply step inputs, in one direction.
    stored_bytes: the size of an element of a step input.
    outputs: how many tensors it writes at each step.
    output_bytes: the size of a unit's share of them, with all their parts.
    step_inputs: how many tensors it reads anew at each step.
    constants: how many it reads once, such as biases.
    kept: how many of a unit's values outlive a stage.
    plain_operations: how many of its pointwise operations take about one instruction.
    functions: how many take more, such as `tanh`.
    is_one_step: whether all products come at once, and the states give every operand that is not fed.
    is_joined: whether it has two products, and does nothing with their gates but add them up in pairs.
    lookups: how many tables it reads by index.
    has_lengths: whether each row has a length of its own.
    in_vectors: whether the rows of its step inputs can be read in aligned vectors.
    """

    units: int
    unfed_units: int
    input_weights: int
    directions: int
    stored_bytes: int
    mma: MmaType
    products: tuple[Product, ...]
    outputs: int
    output_bytes: int
    step_inputs: int
    constants: int
    kept: int
    plain_operations: int
    functions: int
    is_one_step: bool
    is_joined: bool
    lookups: int
    has_lengths: bool
    in_vectors: bool

    @property
    def operand_bytes(self) -> int:
        return self.mma.dtype.bytes

    @property
    def widest(self) -> int:
        """The number of the product with the widest operand."""
        return max(range(len(self.products)), key=lambda k: self.products[k].depth, default=0)

    @property
    def stages(self) -> int:
        return len({product.stage for product in self.products})

    @property
    def most_gates(self) -> int:
        """The most gates that any one stage computes."""
        return max([1, *(sum(p.gates for p in self.products if p.stage == each.stage) for each in self.products)])

    @property
    def statistics(self) -> int:
        return sum(product.fold != Fold.NONE for product in self.products)

    @property
    def has_blocks(self) -> bool:
        return any(product.block for product in self.products)

    @property
    def only_multiplies(self) -> bool:
        """Whether units meet only in dense products, which is all that `wgmma` kernels have."""
        return not (self.statistics or self.has_blocks or self.lookups)

    @property
    def computed_units(self) -> int:
        """How many units the arithmetic is done for. An operand that is only multiplied may be wider."""
        return max((product.units for product in self.products), default=self.units)

    @property
    def weight_bytes(self) -> int:
        """The size of one direction's matrices, in which the gates of a product are padded to one height."""
        return sum(product.gates * product.depth * product.rows for product in self.products) * self.operand_bytes
