"""Whatever the text, the outcome is a result or a `cgraph.Error`."""

import contextlib
import math
import re

import numpy as np
import pytest
from support import EXAMPLES, RANDOMS, one_line, search

import cgraph
from cgraph.compiler.checker.program import check
from cgraph.compiler.ir.trees import as_padded, with_dims
from cgraph.compiler.library import OPERATIONS
from cgraph.compiler.ops.registry import _matches
from cgraph.grammar.source import from_text

pytestmark = pytest.mark.filterwarnings("ignore::cgraph.grammar.diagnostics.ProgramWarning")

INPUTS = {
    "s": "f32[]",
    "v": "f32[4]",
    "m": "f32[N, 4]",
    "x": "f32[N, 4, T]",
    "q": "f32[T, N, 4]",
    "p": "f32[N, 4, 5, T]",
    "u": "f16[1, 2, 3, 3, 3]",
    "e": "f32[N, 0, 4]",
    "n": "i32[N]",
    "k": "i64[N, 4, T]",
    "b": "bool[N, 4, T]",
}
TENSORS = [*INPUTS, "with_lengths(x, n, 2)", "with_lengths(q, n, 0)", "full([4, 4], 1.0)", "full([0], 1)"]
# There is nothing between the small and the vast, which would be valid and would fill the memory.
INTEGERS = ["0", "1", "1", "2", "2", "3", "4", "-1", "-2", "33", "2 ** 40", "2 ** 62", "-2 ** 62", "-2 ** 62 * 2"]
SIZES = ["T", "N", "-T", "T - 9", "T // 2", "T // (N - 2)", "T * 2 ** 62", "size(with_lengths(x, n, 2), 2)"]
FLOATS = ["0.5", "-0.0", "2.0", "-1.5", "1e-320", "1e308", "inf", "-inf", "inf - inf"]
STRINGS = ['""', '"a"', '"\\0"', '"\\ud800"', '"A·"', '"a b c -> c (a b)"', '"(a b) ... -> a b ..."', '"->"']
OTHERS = [
    "true",
    "false",
    "none",
    "f16",
    "i32",
    "bool",
    "zeros",
    "xavier_normal",
    "constant(1e308)",
    "normal(0, 1e308)",
]
SCALARS = [*TENSORS, *INTEGERS, *SIZES, *FLOATS, *STRINGS, *OTHERS]

CELL = "cell c(x, w = 4) -> (h) { state h: [w] h = tanh(linear(x, w) + h) }"
PAGES = "".join(path.read_text("utf-8") for path in sorted((EXAMPLES.parent / "docs").glob("*.md")))
PROGRAMS = [path.read_text("utf-8") for path in sorted(EXAMPLES.glob("*.cgraph"))]
PROGRAMS += re.findall(r"```cgraph\n(.*?)```", PAGES, re.S)
TOKEN = re.compile(r'"[^"\n]*"|\d+\.\d+|\w+|\|>|->|\.\.|//|\*\*|\n|\S')


def argument(draw, annotation=None):
    """Mostly of the kind that is asked for, since the others get no further than the signature."""
    words = re.findall(r"'(\w+)'", str(annotation))
    pools = [[f'"{word}"' for word in words]] * bool(words)
    if "Value" in str(annotation) and "tuple" not in str(annotation):
        pools += [TENSORS]
    kinds = {"int": INTEGERS, "float": FLOATS, "Symbolic": SIZES, "str": STRINGS, "bool": OTHERS[:2]}
    kinds |= {"Value": TENSORS, "DType": OTHERS[3:6], "Initializer": OTHERS[6:]}
    pools += [pool for kind, pool in kinds.items() if re.search(rf"\b{kind}\b", str(annotation))]
    pool = draw.choice(pools) if pools and draw.random() < 0.93 else SCALARS
    if draw.random() < (0.03 if "tuple" not in str(annotation) else 0.9 if not _matches(1, annotation) else 0.4):
        items = [draw.choice(pool) for _ in range(draw.choice([0, 1, 1, 2, 2, 3, 3, 4]))]
        return f"[{', '.join(f'[{item}, 1]' if draw.random() < 0.05 else item for item in items)}]"
    return draw.choice(pool)


def call(draw, name, inputs):
    parameters = list(OPERATIONS["gru" if name == "c" else name].signature.parameters.values())
    texts = []
    for place, parameter in enumerate(parameters):
        is_needed = parameter.default is parameter.empty or (place < 3 and parameter.default is None)
        if draw.random() < (0.95 if is_needed else min(0.5, 1.5 / len(parameters))):
            keyword = {"hidden_size": "w" if name == "c" else "hidden_size"}.get(parameter.name, parameter.name)
            if parameter.name in ("input", "data") and draw.random() < 0.8:
                texts.append(draw.choice(inputs))
            elif is_needed and draw.random() < 0.4 and "int" in str(parameter.annotation):
                texts.append(f"{keyword}={draw.choice('12')}")
            else:
                texts.append(f"{keyword}={argument(draw, parameter.annotation)}")
    return f"{name}({', '.join(texts)})"


def program(expression, definitions=""):
    used = set(re.findall(r"\b\w\b", expression))
    inputs = ", ".join(f"{name}: {type}" for name, type in INPUTS.items() if name in used or name == "x")
    return f"{definitions}\ngraph g({inputs}) -> (y) {{ {expression} }}"


def odd_call(draw):
    """Of any operation or a cell, on a plain or a marked tensor, or within a cell."""
    family = draw.choice(sorted({each.family for each in OPERATIONS.values()}))
    name = draw.choice(
        [name for name, each in sorted(OPERATIONS.items()) if each.family == family] + ["c"] * (family == "Recurrent")
    )
    if draw.random() < 0.1:
        step = re.sub(r"(?<![\w\"])[a-z]\b(?![(=\"])", lambda _: draw.choice("xh"), call(draw, name, "xh"))
        return program("y = d(q)", f"cell d(x: f32[N, T]) -> (y) {{ state h: [4] y = {step} h = h + x }}")
    fitting = {"1d": ["x", TENSORS[-4], "e"], "2d": "p", "3d": "u"}.get(name[-2:], TENSORS)
    text = call(draw, name, ["q", TENSORS[-3]] if family == "Recurrent" else fitting)
    results = draw.choice(["y", "y, _"]) if name in ("chunk", "split") else "y"
    return program(f"{results} = {'x * ' * (draw.random() < 0.05)}{text}", CELL * (name == "c"))


def odd_expression(draw):
    def expression(depth):
        if not depth:
            return argument(draw)
        a, b, c = (f"({expression(draw.randrange(depth))})" for _ in range(3))
        sign = draw.choice(["+", "-", "*", "/", "//", "%", "**", "<", "==", "!=", "and", "or"])
        others = [f"-{a}", f"not {a}", f"{a}[{b}]", f"{a} if {b} else {c}", f"[{a} for i in {b}..{c}]", f"[{a}, {b}]"]
        return draw.choice([f"{a} {sign} {b}"] * 9 + [f"maximum({a}, {b})", *others])

    use = draw.choice(["y = x * (%s)", "y = pad(x, [%s, 0])", "y = %s", "y: f32[N, 4, %s] = x", "weight y: f32[%s]"])
    return program(use % expression(2))


def damaged_program(draw):
    text = re.sub(r"#.*", "", draw.choice(PROGRAMS))
    tokens = TOKEN.findall(re.sub(r"\b(64|96|128|256|384|512|768|1024)\b", lambda wide: str(int(wide[0]) // 16), text))
    for _ in range(draw.choice([1, 1, 1, 2, 4])):
        place, stray = draw.randrange(len(tokens)), [*"()[]{},:=\"'\\$\0²", "for", "if", "|>", *sorted(OPERATIONS)]
        alike = [token for token in [*tokens, *SCALARS] if token[0].isalpha() == tokens[place][0].isalpha()]
        if draw.random() < 0.4:
            place, alike = draw.choice([k for k, token in enumerate(tokens) if token[0].isdigit()] or [0]), INTEGERS
        new = draw.choice([[], [tokens[place]] * 2, [draw.choice(stray)], *[[draw.choice(alike)]] * 4])
        tokens[place : place + 1] = new
    return " ".join(tokens)


def outcome(source):
    """How far it gets: "refused", "compiled" or "ran"."""
    try:
        graph = check(from_text(source))
        if graph.weight_bytes > 1 << 24:
            return "compiled"
        model = cgraph.compile_source(source, seed=0, device="cpu")
    except cgraph.Error as error:
        assert all(each.line for each in getattr(error, "diagnostics", ())), "a mistake has no place"
        return "refused"
    for stage in ("parsed", "optimized"):
        assert check(from_text(model.dump(stage))).weights.keys() <= graph.weights.keys()
    with contextlib.suppress(cgraph.Error):
        for stage in ("kernels", "cudnn", "cuda"):
            model.dump(stage)
    dims = {name: 2 if name == "N" else 8 for name in graph.symbols()}
    counts = [math.prod(with_dims(as_padded(type.shape), dims)) for node in graph for type in node.types]
    if any(1 << 22 < count < 1 << 40 for count in counts):
        return "compiled"
    inputs = [np.ones(with_dims(type.shape, dims), type.dtype.numpy) for type in model.inputs.values()]
    try:
        model(*inputs)
    except cgraph.Error:
        return "compiled"
    return "ran"


@pytest.mark.rounds(1)
@pytest.mark.parametrize("make", [odd_call, odd_expression, damaged_program])
def test_any_program_gives_a_result_or_an_error(make, round):
    outcomes = set()

    def attempt(source):
        outcomes.add(outcome(source))

    search(attempt, 100, round, RANDOMS.map(make))
    assert "refused" in outcomes and len(outcomes) > 1


@pytest.mark.parametrize(
    "expression",
    [
        "max_pool2d(p, 2 ** 31, 2 ** 40, ceil_mode=true)",
        "conv1d(x, 2, 1, stride=2 ** 61, padding=2 ** 61)",
        "conv_transpose1d(x, 2, 2, dilation=2 ** 61, padding=2 ** 60)",
        "reshape(e, [0, 2 ** 62, 2 ** 62])",
    ],
)
def test_a_vast_array_on_the_way_is_a_lack_of_memory(expression):
    model = cgraph.compile_source(program(f"y = {expression}"), seed=0, device="cpu")
    with pytest.raises(cgraph.DeviceError, match="no array can have the shape"):
        model(*(np.ones(with_dims(type.shape, {"N": 2, "T": 8})) for type in model.inputs.values()))


@pytest.mark.parametrize("call", ["conv1d(x, weight=%s)", "conv_transpose1d(x, weight=%s)"])
def test_a_vast_filter_is_lowered_without_listing_its_taps(call):
    assert "1099511627776" in one_line("x: f32[N, 1, T]", call % "full([1, 1, 2 ** 40], 1.0)").dump("cuda")


def test_the_least_integer_can_start_a_slice():
    assert outcome(program("y = slice(x, 2, -2 ** 62 * 2, step=2 ** 40)")) == "ran"


def test_a_measured_dimension_needs_a_name_that_can_be_written():
    with pytest.raises(cgraph.CompileError, match="letters, digits and `_`"):
        one_line("x: f32[T, N], n: i32[N]", 'pack(x, n, size_name="A·")')


@pytest.mark.parametrize(
    ("text", "message"),
    [("1" * 200_000 + "a", "neither a number nor a name"), ('"' + '\\"' * 100_000, "never ends")],
    ids=["number", "string"],
)
def test_a_long_broken_token_is_one_mistake(text, message):
    with pytest.raises(cgraph.CompileError, match=message) as caught:
        one_line("x: f32[]", f"x * {text}")
    assert len(caught.value.diagnostics) == 1
