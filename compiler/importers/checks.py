"""Writes the checks on sizes that an imported program would otherwise lose, and finds the sizes that they pin.

The builder's types may rest on a condition whose statement is never written, as when only a result's shape is used.
"""

from collections.abc import Collection, Iterator

from cgraph.compiler.checker.program import check
from cgraph.compiler.importers.builder import ProgramBuilder
from cgraph.compiler.ir.graph import Condition
from cgraph.compiler.ir.growth import rises, threshold
from cgraph.compiler.ir.sizes import Size, nonnegative, symbols, terms
from cgraph.compiler.ir.trees import symbols_in
from cgraph.grammar.diagnostics import CompileError
from cgraph.grammar.text import Source


def missing_checks(conditions: Collection[Condition], text: str) -> Iterator[tuple[str, Condition]]:
    """A statement for each of the conditions that the program `text` does not enforce, with that condition."""
    if not conditions:
        return
    try:
        held = set(check(Source(text)).conditions)
    except CompileError:  # it may need them in order to compile
        held = set()
    for condition in conditions:
        slack, exact = condition.slack, condition.exact
        facts = (fact for fact, _ in held if symbols(fact) <= symbols(slack))
        if held & {(slack, True), (-slack, True)} or (not exact and any(_implies(fact, slack) for fact in facts)):
            continue
        held.add((slack, exact))
        offset = sum(k for monomial, k in terms(slack) if not monomial)
        falls = nonnegative(offset - slack)
        size, bound = (offset - slack, offset) if falls else (slack - offset, -offset)
        side = "max" if falls else "min"
        limits = f"min={bound}, max={bound}" if exact else f"{side}={bound}"
        yield f"_ = sym_constrain_range({size}, {limits})  # {condition.message}", condition


def pinned_dimensions(builder: ProgramBuilder) -> dict[str, int]:
    """The inputs' dimensions to which the conditions leave only one value."""
    least, most = dict[str, int](), dict[str, int]()
    for condition in builder.conditions.values():
        if len(names := symbols(condition.slack)) != 1:
            continue
        (name,) = names
        for slack in (condition.slack, -condition.slack)[: 1 + condition.exact]:
            if rises(slack, name):
                least[name] = max(least.get(name, 0), threshold(slack, name))
            elif rises(excess := -slack - 1, name):
                most[name] = min(most.get(name, bound := threshold(excess, name) - 1), bound)
    declared = symbols_in(tuple(each.shape for each in builder.inputs.values()))
    return {name: most[name] for name in declared if most.get(name) == least.get(name, 0) != 0}


def _implies(fact: Size, slack: Size) -> bool:
    """Whether `slack` is not negative wherever `fact` is not."""
    name, *others = symbols(slack)
    if not others and rises(fact, name) and rises(slack, name):
        return threshold(fact, name) >= threshold(slack, name)
    return nonnegative(slack - fact)
