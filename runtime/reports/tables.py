"""What the reports share: a base class, and the layout of a table."""

from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Self


class Report(str):
    """A report that is its own text. A subclass adds its figures as attributes."""

    @classmethod
    def from_lines(cls, lines: Iterable[str]) -> Self:
        return cls("".join(f"{line.rstrip()}\n" for line in lines))

    def __repr__(self) -> str:
        return str(self)


def aligned(rows: Sequence[Sequence[str]], left: Container[int]) -> Iterator[str]:
    """The lines of a table. Columns are flush right, except those numbered in `left`."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    for row in rows:
        cells = (cell.ljust(widths[k]) if k in left else cell.rjust(widths[k]) for k, cell in enumerate(row))
        yield "  ".join(cells).rstrip()
