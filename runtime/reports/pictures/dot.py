"""A diagram in Graphviz's language, and laid out by Graphviz as SVG."""

import html
import shutil
import subprocess
import textwrap
from collections.abc import Iterator

import networkx as nx

from cgraph.compiler.kernels.listing import lines_text
from cgraph.grammar.diagnostics import Error
from cgraph.grammar.text import one_line
from cgraph.runtime.reports.pictures.diagram import Box, Diagram, Group

_INK, _FAINT, _EDGE, _COOL = "#1f2933", "#3e4c59", "#9aa5b1", "#e8eff7"
_COLD, _HOT = (255, 247, 230), (250, 140, 100)
_LOOKS = {
    "input": f'style="rounded,filled", fillcolor="{_INK}", fontcolor="white"',
    "output": f'style="rounded,filled", fillcolor="{_INK}", fontcolor="white"',
    "operation": 'style="filled", fillcolor="white"',
    "view": 'style="dashed,filled", fillcolor="white"',
}
_ONE_LINE, _LABEL_WIDTH, _LONGEST_LABEL = 34, 48, 200
_BOX_POINTS = 190  # wide enough for an arrow to pass between a group's title and its time
_INSTALLING = "apt install graphviz`, `dnf install graphviz` or `conda install -c conda-forge graphviz"


def to_dot(diagram: Diagram) -> str:
    return "".join(f"{line}\n" for line in _lines(diagram))


def to_svg(diagram: Diagram) -> str:
    """Lays the diagram out by running Graphviz's `dot`."""
    program = shutil.which("dot")
    if program is None:
        raise Error(
            f"drawing needs Graphviz's `dot` on the PATH; install it with `{_INSTALLING}`. DOT output needs none"
        )
    try:
        done = subprocess.run([program, "-Tsvg"], input=to_dot(diagram), capture_output=True, encoding="utf-8")
    except OSError as error:
        raise Error(f"cannot run Graphviz's `{program}`: {error.strerror}") from None
    if done.returncode or "<svg" not in done.stdout:
        raise Error(f"Graphviz cannot lay the graph out: {done.stderr.strip() or f'exit status {done.returncode}'}")
    return done.stdout[done.stdout.index("<svg") :]


def _lines(diagram: Diagram) -> Iterator[str]:
    """The lines of the DOT text, with a cluster for each kernel."""
    font = 'fontname="Helvetica,Arial,sans-serif"'
    grouped = {box.id for each in diagram.groups for box in each.boxes}
    trunk = set(nx.dag_longest_path(nx.DiGraph([(arrow.start, arrow.end) for arrow in diagram.arrows])))
    yield "digraph cgraph {"
    yield f'  graph [{font}, label=<<b>{_text(diagram.title, 80)}</b>>, labelloc=t, fontcolor="{_INK}", fontsize=12,'
    yield "    ranksep=0.08, nodesep=0.3, pad=0.1, newrank=true]"
    yield f'  node [{font}, shape=box, fontsize=11, width={_BOX_POINTS / 72:.2f}, height=0.26, margin="0.1,0.03",'
    yield f'    color="{_FAINT}", fontcolor="{_INK}"]'
    yield f'  edge [{font}, fontsize=9, arrowsize=0.6, color="{_FAINT}", fontcolor="{_FAINT}"]'
    yield from (f"  {_box(box, trunk)}" for box in diagram.boxes if box.id not in grouped)
    for group in diagram.groups:
        sides = (("left", group.title), ("right", group.time))
        cells = "".join(f'<td align="{side}" width="{_BOX_POINTS // 2}">{_text(text)}</td>' for side, text in sides)
        yield f"  subgraph cluster_{group.id} {{"
        yield f'    graph [id={group.id}, fontsize=9, margin=6, style="rounded,filled", color="{_EDGE}",'
        yield f'      fillcolor="{_colour(group)}",'
        yield f'      label=<<table border="0" cellpadding="0" cellspacing="0"><tr>{cells}</tr></table>>]'
        yield from (f"    {_box(box, trunk)}" for box in group.boxes)
        yield "  }"
    yield from (f"  {arrow.start} -> {arrow.end} [label=<  {_text(arrow.type)}>]" for arrow in diagram.arrows)
    yield "}"


def _box(box: Box, trunk: set[str]) -> str:
    """A box's DOT statement. `trunk` has the ids of the boxes on the longest path."""
    label = f"<b>{_text(box.title)}</b>"
    if box.role in ("operation", "view"):
        caption = " · ".join(filter(None, [", ".join(box.layers), lines_text(box.lines)]))
        gap = "<br/>" if len(box.title + caption) > _ONE_LINE else "   "
        label += f'{gap}<font point-size="9" color="{_FAINT}">{_text(caption)}</font>'
    straight = ", group=trunk" if box.id in trunk else ""  # Graphviz keeps the arrows within a group straight
    return f"{box.id} [id={box.id}, label=<{label}>, {_LOOKS[box.role]}{straight}]"


def _colour(group: Group) -> str:
    if group.heat is None:
        return _COOL
    return "#" + "".join(f"{round(cold + (hot - cold) * group.heat):02x}" for cold, hot in zip(_COLD, _HOT))


def _text(text: str, width: int = _LABEL_WIDTH) -> str:
    r"""Text wrapped and escaped for an HTML-like label, in which Graphviz still expands `\N` and the like."""
    text = one_line(text)
    lines = textwrap.wrap(text if len(text) <= _LONGEST_LABEL else f"{text[:_LONGEST_LABEL]}…", width) or [" "]
    return "<br/>".join(html.escape(line.replace("\\", r"\\")) for line in lines)
