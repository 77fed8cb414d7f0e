"""`frozen` makes the classes that `dataclass(frozen=True)` does."""

from dataclasses import FrozenInstanceError, dataclass, field, fields, replace
from functools import partial

import pytest

from cgraph.grammar.frozen import frozen

EACH_WAY = pytest.mark.parametrize("decorator", [frozen, partial(dataclass, frozen=True)], ids=["ours", "standard"])


def classes(decorator):
    @decorator
    class Base:
        size: int
        notes: list = field(default_factory=list, compare=False, repr=False)

    @decorator(kw_only=True)
    class Child(Base):
        type: str
        scale: float = 1.0

        def __post_init__(self):
            object.__setattr__(self, "twice", 2 * self.size)

    return Base, Child


@EACH_WAY
def test_fields_are_given_by_position_by_name_or_by_default(decorator):
    Base, Child = classes(decorator)
    child = Child(3, type="a")
    assert vars(child) == {"size": 3, "notes": [], "type": "a", "scale": 1.0, "twice": 6}
    assert Base(3).notes is not Base(3).notes and Base(3, ["x"]).notes == ["x"]
    assert replace(child, size=4).twice == 8
    for wrong in (lambda: Base(), lambda: Base(1, size=1), lambda: Base(1, other=1), lambda: Child(3, [], "a")):
        with pytest.raises(TypeError):
            wrong()
    with pytest.raises(FrozenInstanceError):
        child.size = 4


@EACH_WAY
def test_instances_compare_hash_and_print_by_their_fields(decorator):
    Base, Child = classes(decorator)
    assert Base(3, ["x"]) == Base(3) != Base(4) and Base(3) != Child(3, type="a")
    assert hash(Base(3)) == hash((3,)) and hash(Child(3, type="a")) == hash((3, "a", 1.0))
    assert repr(Child(3, type="a")) == "classes.<locals>.Child(size=3, type='a', scale=1.0)"


@EACH_WAY
def test_a_class_may_compare_by_identity_and_keeps_its_own_methods(decorator):
    @decorator(eq=False)
    class Own:
        size: int

        def __repr__(self):
            return "own"

    assert Own(1) != Own(1) and Own.__hash__ is object.__hash__ and repr(Own(1)) == "own"


def test_the_two_kinds_derive_from_each_other():
    @dataclass(frozen=True)
    class Standard(classes(frozen)[0]):
        second: int = 2

    @frozen
    class Ours(Standard):
        third: int = 3

    assert [each.name for each in fields(Ours(1))] == ["size", "notes", "second", "third"]
    assert Standard(1).second == Ours(1).second == 2
