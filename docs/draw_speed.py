"""Draws speed.svg from the suite's table in performance.md."""

import itertools
import math
from pathlib import Path

FOLDER = Path(__file__).parent
LEFT, RIGHT, TOP, ROW, BAR = 130, 660, 56, 26, 16
GREY, LIGHT, DARK = "#6e7781", "#9ecbff", "#1f6feb"


def cases():
    """Each one's label, untuned ratio and tuned ratio."""
    lines = itertools.dropwhile(
        lambda line: "| Untuned |" not in line, (FOLDER / "performance.md").read_text("utf-8").splitlines()
    )
    head, _, *rows = ([cell.strip() for cell in line.split("|")] for line in itertools.takewhile(bool, lines))
    for row in (dict(zip(head, row)) for row in rows):
        yield f"{row['Workload']} {row['Batch']}".strip(), float(row["Untuned ratio"]), float(row["Tuned ratio"])


def chart():
    rows = list(cases())
    most, bottom = math.ceil(max(max(row[1:]) for row in rows)), TOP + ROW * len(rows)

    def x(ratio):
        return round(LEFT + (RIGHT - LEFT) * ratio / most, 1)

    def text(left, top, words, anchor="start"):
        return f'<text x="{left}" y="{top}" text-anchor="{anchor}">{words}</text>'

    def bar(left, top, width, height, colour):
        return f'<rect x="{left}" y="{top}" width="{width:.1f}" height="{height}" fill="{colour}"/>'

    parts = [text(LEFT, 18, "Speed as a multiple of PyTorch's best, in f16 on an H200")]
    for left, label, colour in [(LEFT, "tuned", DARK), (LEFT + 80, "untuned", LIGHT)]:
        parts += [bar(left, 30, 12, 12, colour), text(left + 18, 41, label)]
    for ratio in range(1, most + 1):
        parts += [bar(x(ratio), TOP - 4, 0.4, bottom - TOP, GREY), text(x(ratio), bottom + 12, f"{ratio}×", "middle")]
    for top, (label, untuned, tuned) in zip(range(TOP, bottom, ROW), rows):
        parts += [text(LEFT - 8, top + 14, label, "end"), text(x(max(tuned, untuned)) + 6, top + 14, f"{tuned:.2f}")]
        parts += [bar(LEFT, top, x(tuned) - LEFT, BAR - 4, DARK), bar(LEFT, top + BAR - 3, x(untuned) - LEFT, 6, LIGHT)]
    size = f'width="{RIGHT + 50}" height="{bottom + 20}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13" fill="{GREY}">'
    return "\n".join([head, *parts, "</svg>\n"])


if __name__ == "__main__":
    (FOLDER / "speed.svg").write_text(chart(), "utf-8")
