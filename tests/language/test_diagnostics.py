"""Mistakes in a program give located errors."""

import re

import pytest
from support import EXAMPLES, one_line

import cgraph
from cgraph.grammar.diagnostics import Code

HEAD = "block two(x, n: int = 1) -> (a, b) { a = x b = x } block loop(x) -> (y) { y = loop(x) }\n"
HEAD += "graph g(x: f32[N, 4, T], k: i32[3]) -> (y) {\n"

# The body, with `^` just before the place to be pointed at.
MISTAKES = [
    ("y = x |> ^3", "E0101", "an operation or `for`"),
    ("y = (x + ^)", "E0101", "expected a value"),
    ("y = x |> relu ^+ x", "E0101", "in parentheses"),
    ("y = x if ^[N] == [1] else x", "E0205", "one size at a time"),
    ("y = x^.permute(0, 2, 1)", "E0101", "`permute(x)`"),
    ("y = reshape(x, [x^.shape[0], -1])", "E0101", "`size(x, dim)`"),
    ("y = x[^:, 0]", "E0101", "`select(x, dim, index)`"),
    ("y = x ^@ x", "E0101", "`matmul(a, b)`"),
    ("y = x y ^+= 1", "E0101", "`y = y + ...`"),
    ("y, ^(h, c) = lstm(x, 3)", "E0101", "`y, h, c = "),
    ("y = x ^return y", "E0101", "no `return`"),
    ("y = x ^relu(x)", "E0101", "neither in a pipe nor assigned"),
    ("y = ^|> relu", "E0101", "has no input"),
    ("y = x ^for i in 0..2 { y = x }", "E0101", "a stage of a pipe"),
    ("y = x |> for i in range(3) ^{ relu }", "E0101", "`0..3`"),
    ("y = x |> ^flatten(1)", "E0102", "`rearrange`"),
    ('y = conv1d(x, 8, 3, ^activation="relu")', "E0104", "`|> relu`"),
    ('y = gru(x, 8, ^activation="relu")', "E0104", "write a `cell`"),
    ("y = conv1d(x, 4, 5, ^kernel_size=3)", "E0104", "if the first number is the input's size"),
    ("y = Dense(10)^(x)", "E0101", "`x |> linear(10)`"),
    ("y = x |> ^GRU(10)", "E0102", "Keras's is `batch_first=true`"),
    ("y = pad(x, [minimum(^q, T), 0])", "E0102", "`q` is not defined"),
    ("y = conv1d(x, ^3x3)", "E0101", "`[3, 3]`"),
    ('y = linear(x, name="{a ^b}")', "E0101", "expected the end of the field"),
    ("y = x |> for i in 0..1000 { for j in 0..1000 { ^reluu } }", "E0102", "did you mean `relu`"),
    ("y = cat([x, ^k], 1)", "E0203", "^ this is i32[3]"),
    ("y: ^f32[-1, 4, T] = x", "E0202", "name a size that varies"),
    ("y = x ^$", "E0101", "unexpected character"),
    ('y = linear(x, name=^"a)', "E0101", "never ends"),
    ('y = linear(x, name="{1 +^}")', "E0101", "expected a value"),
    ('y = linear(x, name="a^}")', "E0101", "unmatched"),
    ("y = relu(input=x, ^1)", "E0101", "follows a keyword"),
    ("^wieght w: f32[1] y = x", "E0101", "did you mean `weight`"),
    ("^state h: [4] y = x", "E0207", "only a cell has states"),
    ("y = x |> ^sofplus", "E0102", "did you mean `softplus`"),
    ("y = x + ^TRUE", "E0102", "did you mean `true`"),
    ("y: ^float32[1] = x", "E0102", "not a tensor type"),
    ("^true = x y = x", "E0103", "is a constant"),
    ("y = conv1d(x, 8, 3, ^strides=2)", "E0104", "did you mean `stride`"),
    ("y = ^conv1d(x, 8)", "E0104", "`kernel_size`"),
    ("y = ^relu(x, 1)", "E0104", "at most 1 positional"),
    ("y = softmax(x, 1, ^dim=1)", "E0104", "twice"),
    ("y = conv1d(x, 8, ^3.0)", "E0105", "found 3.0"),
    ("y = conv1d(x, 8, 3, stride=^0)", "E0105", "at least 1"),
    ('y = conv1d(x, 8, 3, padding=^"full")', "E0105", '"causal"'),
    ("y = conv1d(x, 8, 3, padding=^[1, 2])", "E0105", "[[before, after]]"),
    ('y = ^conv2d(unsqueeze(x, 2), 8, 1, padding="causal")', "E0105", "for one axis"),
    ('y = conv_transpose1d(x, 8, 3, padding=^"same")', "E0105", "`padding`"),
    ("y = conv_transpose1d(x, 8, 3, output_padding=^1)", "E0105", "below its stride"),
    ("y = x |> permute([2, 0, 1]) |> gru(4, reverse=^true, bidirectional=true)", "E0105", "both"),
    ('y = rearrange(x, ^"n c t -> n c")', "E0105", "`t` on one side"),
    ('y = rearrange(^x, "n c t -> n c t", c=0)', "E0202", "with a factor of 0"),
    ("y = x * (^1 // 0)", "E0105", "division by zero"),
    ("y = ^[x][1]", "E0105", "no index 1"),
    ("y = ^x if x > 0 else x", "E0105", "use `where`"),
    ("y, _ = two(x, ^1.5)", "E0105", "`n` must be an integer"),
    ("y = x |> ^chunk(2, 1) |> relu", "E0106", "2 results"),
    ("y = ^two(x)", "E0106", "2 results"),
    ("^y, h = x |> permute([2, 0, 1]) |> lstm(4)", "E0106", "3 results"),
    ("y = x * ^9 ** 9 ** 9", "E0108", "too large"),
    ("y = x |> for ^i in 0..1000000000 { relu }", "E0108", "at most"),
    ("y = ^conv1d(x, 10 ** 13, 1)", "E0108", "GiB"),
    ("y = linear(^k, 2)", "E0201", "floating-point"),
    ("y = where(^x, x, x)", "E0201", "boolean"),
    ("y = ^k + 2 ** 40", "E0201", "does not fit"),
    ("y = ^k + slice(k, stop=2)", "E0202", "i32[3] and i32[2]"),
    ("y = conv1d(^x, 8, 3, groups=3)", "E0202", "3 groups"),
    ("y = reshape(^k, [2, -1])", "E0202", "cannot reshape"),
    ("y = conv2d(^x, 8, 3)", "E0203", "^ this is f32[N, 4, T]"),
    ("y = softmax(^x, 3)", "E0203", "no axis 3"),
    ("^y: f32[N, 4, T // 2] = max_pool1d(x, 4)", "E0204", "is f32[N, 4, T // 4]"),
    ("^y: f32[T, 4, N] = x", "E0204", "declared as"),
    ("^y: f16[N, 4, T] = x", "E0204", "declared as"),
    ("y = linear(^x, 3)", "E0205", "fixed number of features"),
    ("y = conv1d(x, ^T, 1)", "E0205", "symbolic size `T`"),
    ("y = x if ^T > 3 else x", "E0205", "not known until"),
    ("y = ^with_lengths(x, k, 2)", "E0208", "give `batch_dim`"),
    ("y = x |> with_lengths(k, 2, 0) |> ^sum(0)", "E0208", "mixes the rows"),
    ('y = x |> conv1d(8, 1, name="c") |> ^conv1d(8, 1, name="c")', "E0206", "`c.weight`"),
]


def diagnostics(source):
    with pytest.raises(cgraph.CompileError) as caught:
        cgraph.compile_source(source, device="cpu")
    return caught.value.diagnostics, str(caught.value)


@pytest.mark.parametrize(("body", "code", "text"), MISTAKES)
def test_mistake(body, code, text):
    (found,), rendered = diagnostics(HEAD + body.replace("^", "") + "\n}")
    assert (found.code, found.line, found.column) == (code, 3, body.index("^") + 1), rendered
    assert text in rendered


CALLEES = """block sized(x, T: int = 1, rate: float = 1) -> (y) { y = x }
cell step(x, features = 2) -> (h) { state h: [features] h = linear(x, features) + h }
graph g(x: f32[N, 4, T], q: f32[T, N, 4], k: i32[1, N, 2]) -> (y) {
"""


def underlined(call):
    line = f"y = {call} }}"
    return [line[each.column - 1 : each.span.end_column - 1] for each in diagnostics(CALLEES + line)[0]]


@pytest.mark.parametrize(
    ("call", "text"),
    [
        ("sized(x, rate=T)", "T"),  # "the symbolic size `T`" is not the parameter `T`
        ('conv1d(x, 8, 3, padding="`groups`")', '"`groups`"'),
        ('rearrange(x, "n (T c) t -> n T c t", T=2, t=T + 1)', "x"),  # "the size `T`" is not the keyword
        ("conv1d(x, 8, none)", "none"),  # the message names `out` first
    ],
)
def test_a_word_in_backquotes_does_not_mislead_the_underline(call, text):
    assert underlined(call) == [text]


@pytest.mark.parametrize(
    ("call", "texts"),
    [
        ("conv1d(x, out_channels=0, kernel_size=3)", ["0"]),
        ("linear(q, out=1.5)", ["1.5"]),
        ("conv1d(x, 1.5, 3, out_channels=8)", ["out_channels", "1.5"]),
        ("linear(q, 3, true, q, weight=1.5)", ["linear(q, 3, true, q, weight=1.5)", "1.5"]),
        ("step(q, 2, 0)", ["0"]),
        ("step(q, num_layers=0)", ["0"]),
        ("step(q, h=k)", ["k"]),
        ("step(q, weight=[])", ["weight"]),
        ("sized(x, name=3)", ["3"]),
        ("linear(q, 3, init=normal(0, true))", ["true"]),
        ("squeeze(x, 0, 1)", ["0, 1"]),
    ],
)
def test_an_argument_is_underlined_however_it_is_given(call, texts):
    assert underlined(call) == texts


def test_the_rendered_form_follows_block_calls():
    assert diagnostics(HEAD + "  y = loop(x)\n}")[1].splitlines() == [
        "error[E0107]: the block `loop` calls itself",
        " --> <source>:1:79",
        "  |",
        f"1 | {HEAD.splitlines()[0]}",
        f"  | {' ' * 78}^^^^^^^",
        "  = note: in `loop`, called on line 3",
        "  = help: repeat a block with `for`",
    ]


def test_independent_mistakes_come_together_without_their_consequences():
    found, _ = diagnostics(HEAD + "a = nope(x)\n b = relu(a)\n c = conv2d(x, 1, 1)\n y = b + c }")
    assert [each.line for each in found] == [3, 5]


def test_mistakes_in_one_pipe_and_in_one_call_come_together():
    body = "y = x |> Conv1d(in_channels=4, out=8, strides=2) |> two(nope) |> rleu |> softmax(axis=1) |> linear(2.5)"
    found, _ = diagnostics(f"{HEAD}{body} }}")
    marked = [body[each.column - 1 : each.span.end_column - 1] for each in found]
    assert marked == ["Conv1d", "in_channels", "strides", "nope", "rleu", "axis", "2.5"]


def test_a_block_is_checked_even_after_a_mistake_in_its_input():
    source = "block b(x: f32[N, C]) -> (y) { y = x |> linear(C) |> tnah }\ngraph g(x: f32[1, 2]) -> (y) { y = b(z) }"
    assert [each.message for each in diagnostics(source)[0]] == [
        "`z` is not defined",
        "there is no operation or block `tnah`",
    ]


@pytest.mark.parametrize(
    ("body", "count"),
    [
        ('a = b(x, 3, name="{q}") y = b(x, 4, name="{r}")', 2),
        ("y = conv1d(x, 4, 3,\nstride=2 padding=1,\nname='a')", 1),
    ],
)
def test_going_on_after_a_mistake_invents_none(body, count):
    block = 'block b(x, n) -> (y) { y = conv1d(x, n, 3, name="c") }'
    assert len(diagnostics(f"{block}\n{HEAD}{body} }}")[0]) == count


def test_a_long_sum_compiles():
    assert one_line("x: f32[]", " + ".join("x" * 400))(1) == 400


def test_mistakes_of_syntax_come_together():
    source = """graph g(x: f32[N]) -> (y) {
      a = relu(x +)
      b = clamp(x,
        min=0,
        max=1
      c = x
        |> nn.ReLU()
        |> relu(,)
        |> for i in 0..2 { relu }
      y = c
    }
    block b(x) -> y { y = x }
    block fine(x) -> (y) { y = x }"""
    found, rendered = diagnostics(source)
    assert [each.line for each in found] == [2, 6, 7, 8, 12]
    assert "the `(` on line 3 is still open" in rendered


# A body with a habit or a slip, and the same after every fix.
FIXES = [
    ("y = x |> Conv1d(4, 8, 3) |> ReLU()", "y = x |> conv1d(8, 3) |> relu()"),
    ("y = nn.Conv1d(x, 4, 8, kernel_size=3)", "y = conv1d(x, 8, kernel_size=3)"),
    ("y = x |> Conv1D(8, 3, 2) |> MaxPooling1D(pool_size=2)", "y = x |> conv1d(8, 3, 2) |> max_pool1d(kernel_size=2)"),
    ("y = x |> conv1d(in_channels=4, filters=8, kernel_size=3)", "y = x |> conv1d(out=8, kernel_size=3)"),
    ("y = x |> conv1d((8), 3, in_channels=4)", "y = x |> conv1d((8), 3)"),
    ('y = x |> conv1d(8, 3, strides=2, padding="SAME")', 'y = x |> conv1d(8, 3, stride=2, padding="same")'),
    ("y = torch.nn.functional.softmax(x, axis=1)", "y = softmax(x, dim=1)"),
    (
        "y = x |> BatchNorm1d(4, momentum=0.1) |> Dropout(0.5) |> relu",
        "y = x |> batch_norm(4, momentum=0.1) |> dropout(0.5) |> relu",
    ),
    ("y = x |> relu(inplace=True) |> dropout(rate=0.1, training=True)", "y = x |> relu() |> dropout(p=0.1)"),
    ("y = x |> permute(0, 2, 1) |> reshape(N, -1)", "y = x |> permute([0, 2, 1]) |> reshape([N, -1])"),
    ("y = x |> BatchNormalization()", None),
    ("y = x |> LSTM(8)", None),
    ("y = x |> LSTM(4, 8)", 'y = x |> rearrange("n c t -> t n c") |> lstm(8)'),
    ("y = Dense(x, units=3)", 'y = linear(x |> rearrange("n c t -> n t c"), out_features=3)'),
    ("y = x |> conv2d(2, 1)", None),
    ("y = x |> sum(1) |> conv1d(2, 1)", "y = x |> sum(1) |> unsqueeze(1) |> conv1d(2, 1)"),
    (
        "y = x |> permute([0, 2, 1]) |> conv1d(2, 1)",
        'y = x |> permute([0, 2, 1]) |> rearrange("n t c -> n c t") |> conv1d(2, 1)',
    ),
    (
        "y = x |> stack2 |> gru(3, batch_first=true)",
        'y = x |> stack2 |> rearrange("n c h w -> n h (c w)") |> gru(3, batch_first=true)',
    ),
    ("y = k |> linear(2)", "y = k |> cast(f32) |> linear(2)"),
    ("y: float32[3] = cast(k, float32)", "y: f32[3] = cast(k, f32)"),
    ("y = x |> relu |>", "y = x |> relu "),
    ("a = x |> relu |>\n y = a", "a = x |> relu \n y = a"),
    ("a = x | > relu;y = a;", "a = x |> relu y = a"),
    ("y = (x > 0) | (x < 1)", None),
    ("y = x |> Conv1d(16, 3, 2)", "y = x |> conv1d(16, 3, 2)"),
    ("y = x |> Conv1d(4, out_channels=8, kernel_size=3)", "y = x |> conv1d(out_channels=8, kernel_size=3)"),
    ("y = x |> Conv1d((4), 8, 3)", None),
    ("y = x |> log10", None),
    (
        "y = x |> permute([2, 0, 1]) |> conv1d(2, 1)",
        'y = x |> permute([2, 0, 1]) |> rearrange("t n c -> n c t") |> conv1d(2, 1)',
    ),
    ("a = relu(x) // first layer\n y = a", "a = relu(x) # first layer\n y = a"),
    ("y = x |> relu // comment", "y = x |> relu # comment"),
    ("y = clamp(x,\n min=0 max=1)", "y = clamp(x,\n min=0, max=1)"),
    ("y = clamp(x, 0 1)", "y = clamp(x, 0, 1)"),
    ("y = x |> for i in 0..2 { |> relu }", "y = x |> for i in 0..2 {  relu }"),
    ('width = 2 y = x |> conv1d(2, 1, name=f"c{widht}")', 'width = 2 y = x |> conv1d(2, 1, name="c{width}")'),
    ("y = x // the input itself", "y = x # the input itself"),
]


@pytest.mark.parametrize(("body", "mended"), FIXES)
def test_suggested_fixes_compile(body, mended):
    head = HEAD.replace("block two", "block stack2(x) -> (y) { y = stack([x, x], 3) } block two")
    source = f"{head}{body}\n}}"
    for _ in range(5):
        try:
            cgraph.compile_source(source, device="cpu")
        except cgraph.CompileError as error:
            if not (fix := error.diagnostics[0].fix):
                assert mended is None, error
                return
            source = applied(source, fix)
    assert source == f"{head}{mended}\n}}"
    assert cgraph.compile_source(source, device="cpu").outputs


def applied(source, edits):
    starts = [0, *(match.end() for match in re.finditer("\n", source))]
    for edit in sorted(edits, key=lambda edit: edit.span, reverse=True):
        span = edit.span
        start, end = starts[span.line - 1] + span.column - 1, starts[span.end_line - 1] + span.end_column - 1
        source = source[:start] + edit.text + source[end:]
    return source


def test_python_constants_and_tuples_are_accepted():
    def dump(call):
        return one_line("x: f32[N, 1, 8, 8]", call).dump("parsed")

    assert dump("conv2d(x, 2, (3, 1), padding=((1, 0), 0,), bias=False, name=None) |> sum((1,), True)") == dump(
        "conv2d(x, 2, [3, 1], padding=[[1, 0], 0], bias=false) |> sum([1], true)"
    )
    assert one_line("True: f32[None]", "True + size(True, 0) // None")([1.0]) == 2


@pytest.mark.parametrize(
    ("call", "warns"),
    [
        ("conv1d(4, 16, 3)", True),
        ("conv1d(4, 20, 5)", True),
        ("conv1d(4, 64, 4, 2)", True),
        ("lstm(4, 16)", True),
        ("conv1d(4, 16, stride=3)", False),
        ("conv1d(4, 16, 8)", False),
        ("conv1d(5, 16, 3)", False),
        ("lstm(4, 2)", False),
    ],
)
def test_a_leading_input_size_is_doubted(call, warns, recwarn):
    one_line("x: f32[N, 4, T]" if "conv" in call else "x: f32[T, N, 4]", f"x |> {call}")
    assert ["leave the first number out" in str(each.message) for each in recwarn] == ([True] if warns else [])


def test_an_excerpt_is_safe_short_and_aligned():
    _, rendered = diagnostics(f'graph g(x: f32[1]) -> (y) {{ a = [{"1, " * 999}"\x1b[2J漢字"] y = z }}')
    *_, line, underline = [each for each in rendered.splitlines() if "|" in each]
    assert "\x1b" not in rendered and len(line) < 200
    assert underline.index("^") == line.index("z") + len("漢字")


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("", "no `graph`"),
        ("graph g(x: f32[1]) -> (y) {", "the end of the text"),
        ("graph g(x: f32[1]) -> (y) { z = x }", "never assigns its result `y`"),
        ("graph g(x: f32[1]) -> (y) { y = 3 }", "must be a tensor"),
        ("graph g(x) -> (y) { y = x }", "needs a type"),
        ("graph g(x: f32[2 * N]) -> (y) { y = x }", "`N` is not defined"),
        ("graph g(x: f32[1], x: f32[1]) -> (y) { y = x }", "already defined"),
        ("layer c(x) -> (h) { state h: [4] h = x }", "found `layer`"),
        ("graph g(x: f32[1]) -> (y) { y = " + "-" * 5000 + "x }", "nested too deeply"),
    ],
    ids=range(9),
)
def test_mistakes_in_definitions(source, text):
    assert text in diagnostics(source)[1]


@pytest.mark.parametrize(("options", "text"), [({"precision": "half"}, "`f16`"), ({"wieghts": {}}, "`weights`")])
def test_bad_options(options, text):
    with pytest.raises(cgraph.CompileError, match=text) as caught:
        cgraph.compile(EXAMPLES / "keyword.cgraph", **options)
    assert caught.value.diagnostics[0].code == Code.OPTION


def test_a_missing_file(tmp_path):
    with pytest.raises(cgraph.CompileError, match=r"E0001.*gone\.cgraph.*No such file"):
        cgraph.compile(tmp_path / "gone.cgraph")
