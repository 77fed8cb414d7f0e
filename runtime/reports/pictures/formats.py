"""The formats that a picture comes in."""

from collections.abc import Sequence

from cgraph.compiler.kernels.target import Target
from cgraph.grammar.text import Source
from cgraph.runtime.errors import InputError
from cgraph.runtime.records import Choice
from cgraph.runtime.reports.pictures.diagram import Diagram
from cgraph.runtime.reports.pictures.dot import to_dot, to_svg
from cgraph.runtime.reports.pictures.explorer import to_html


def picture(format: object, diagram: Diagram, source: Source, target: Target, choices: Sequence[Choice] | None) -> str:
    """A diagram as text in a format. `choices` say how each kernel ran, if it has been timed on a GPU."""
    match format if isinstance(format, str) else type(format).__name__:
        case "dot":
            return to_dot(diagram)
        case "svg":
            return to_svg(diagram)
        case "html":
            return to_html(diagram, source, target, choices)
        case other:
            raise InputError(f'a picture\'s format is "svg", "dot" or "html", found {other}')
