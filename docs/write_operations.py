"""Writes operations.md from the operations' own definitions. Run it after changing one."""

from pathlib import Path

from cgraph.compiler.ir.printing import literal
from cgraph.compiler.library import OPERATIONS

PAGE = Path(__file__).with_name("operations.md")
FAMILIES = ["Convolution", "Pointwise", "Recurrent", "Dense", "Normalisation", "Pooling", "Indexing", "Shape"]
FAMILIES += ["Spectra", "Sequences", "Training"]
INTRODUCTION = """# Operations

Each means what it means in PyTorch, and a pipe supplies its first argument. Arguments after `*` are given by name.
[The language](language.md) covers `name`, `init`, `weight`, `bias`, and where cgraph goes beyond PyTorch.
`python docs/write_operations.py` writes this page from the definitions.
"""


def parameters(signature):
    keyword_only = False
    for each in signature.parameters.values():
        if each.kind is each.KEYWORD_ONLY and not keyword_only:
            keyword_only = True
            yield "*"
        name = f"**{each.name}" if each.kind is each.VAR_KEYWORD else each.name
        yield name if each.default is each.empty else f"{name}={literal(each.default)}"


def page():
    lines = [INTRODUCTION]
    for family in FAMILIES:
        lines += [f"## {family}", "", "| Operation | Arguments | Meaning |", "|---|---|---|"]
        members = [OPERATIONS[name] for name in sorted(OPERATIONS) if OPERATIONS[name].family == family]
        for build in dict.fromkeys(operation.build for operation in members):
            first, *others = (operation for operation in members if operation.build is build)
            names = ", ".join(f"`{operation.name}`" for operation in (first, *others))
            lines.append(f"| {names} | `{', '.join(parameters(first.signature))}` | {first.summary} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page())
