"""A diagram as one HTML page that needs nothing else: the source, the graph, and the code of each kernel."""

import base64
import hashlib
import html
import re
from collections.abc import Iterator, Sequence
from importlib import resources
from string import Template

from cgraph.compiler.kernels.listing import code_of, heading
from cgraph.compiler.kernels.program import Kernel
from cgraph.compiler.kernels.target import Target
from cgraph.grammar.text import Source, printable
from cgraph.runtime.records import Choice
from cgraph.runtime.reports.explain import facts_of
from cgraph.runtime.reports.pictures.diagram import Box, Diagram, Group
from cgraph.runtime.reports.pictures.dot import to_svg

_ONLY_ON_A_GPU = ("runs as", "engine", "workspace")
_TOKEN = re.compile(
    r"""(?P<comment>\#.*) | (?P<string>"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*') | (?P<number>\d[\d.]*(?:e[+-]?\d+)?)
    | (?P<keyword>\|> | -> | (?:graph|block|cell|weight|state)(?=\s+\w) | (?:for|in|if|else|true|false|none)\b)
    | (?P<plain>\w+|.)""",
    re.VERBOSE,
)


def to_html(diagram: Diagram, source: Source, target: Target, choices: Sequence[Choice] | None) -> str:
    """Fills in `page.html`, with a hidden panel for each box and each kernel, which `page.js` shows on a click."""
    page, style, script = (resources.files(__package__).joinpath(f"page.{each}") for each in ("html", "css", "js"))
    lines = source.text.rstrip("\n").split("\n")
    code = script.read_text("utf-8")
    groups = {box.id: group for group in diagram.groups for box in group.boxes}
    panels = [_box_panel(box, groups.get(box.id), lines) for box in diagram.boxes]
    panels += [_group_panel(group, target, choices) for group in diagram.groups]
    return Template(page.read_text("utf-8")).substitute(
        title=_escaped(diagram.title),
        style=style.read_text("utf-8"),
        script=code,
        script_hash=base64.b64encode(hashlib.sha256(code.encode()).digest()).decode(),
        source="\n".join(_line(number, lines) for number in range(1, len(lines) + 1)),
        graph=to_svg(diagram),
        panels="\n".join(panels),
    )


def _escaped(text: str) -> str:
    return html.escape(printable(text.expandtabs(4)))


def _line(number: int, lines: Sequence[str]) -> str:
    """One line of the source, highlighted."""
    tokens = ((token.lastgroup, _escaped(token[0])) for token in _TOKEN.finditer(lines[number - 1]))
    text = "".join(text if kind == "plain" else f'<span class="{kind}">{text}</span>' for kind, text in tokens)
    return f'<div class="line" data-line="{number}">{text}</div>'


def _box_panel(box: Box, group: Group | None, lines: Sequence[str]) -> str:
    parts = [f"<h2>{_escaped(box.title)} <small>{_escaped(', '.join(box.layers))}</small></h2>"]
    parts += [_line(number, lines) for number in box.lines]
    parts += [f'<pre class="statement">{_escaped(box.statement)}</pre>']
    if box.role == "view":
        parts.append("<p>It needs no kernel: its users read the same memory in another way.</p>")
    links = (
        f'data-node="{box.id}" data-lines="{" ".join(map(str, box.lines))}" data-kernel="{group.id if group else ""}"'
    )
    return f"<section hidden {links}>{''.join(parts)}</section>"


def _group_panel(group: Group, target: Target, choices: Sequence[Choice] | None) -> str:
    kernels = group.kernels.items()
    parts = (part for k, kernel in kernels for part in _kernel(k, kernel, target, choices[k] if choices else None))
    return f'<section hidden data-group="{group.id}">{"".join(parts)}</section>'


def _kernel(number: int, kernel: Kernel, target: Target, choice: Choice | None) -> Iterator[str]:
    """The HTML about one kernel: its facts, and the code of each alternative, with the one that runs first."""
    facts = ((label, text) for label, text in facts_of(kernel, choice) if choice or label not in _ONLY_ON_A_GPU)
    yield f"<h3>{_escaped(heading(number, kernel))}</h3>"
    yield f"<dl>{''.join(f'<dt>{label}</dt><dd>{_escaped(text)}</dd>' for label, text in facts)}</dl>"
    if not choice and len(kernel.alternatives) > 1:
        yield "<p>The GPU chooses among these forms.</p>"
    shown = choice.alternative.title if choice else kernel.alternatives[0].title
    for alternative in sorted(kernel.alternatives, key=lambda each: each.title != shown):
        yield "<details open>" if alternative.title == shown else "<details>"
        yield f"<summary>{_escaped(alternative.title)}</summary>"
        for title, code in code_of(alternative.steps, target):
            yield f"<h4>{_escaped(title)}</h4><pre>{_escaped(code)}</pre>"
        yield "</details>"
