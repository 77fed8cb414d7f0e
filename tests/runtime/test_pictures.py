"""DOT, SVG, the page in a real browser, and the grammar for editors."""

import json
import re
import shutil
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from support import EXAMPLES, needs_graphviz, normal, one_line

import cgraph
from cgraph.runtime.reports.profile import Profile

NETWORK = """graph g(x: f32[N, 64, T]) -> (y) {
  a = x |> conv1d(64, 3, name="conv")
    |> batch_norm(name="norm")
    |> relu
  y = a |> rearrange("n c t -> t n c")
    |> gru(32, name="rnn")
}"""
HOSTILE = r'</script><img src=x onerror=alert(1)> &amp; \N \" ]; "$title'
SVG = {"": "http://www.w3.org/2000/svg"}


@pytest.fixture(scope="module")
def model():
    return cgraph.compile_source(NETWORK, device="cpu")


def hostile_model():
    name = HOSTILE.replace("\\", "\\\\").replace('"', '\\"')
    source = f'# {HOSTILE} \x1b\x00\ngraph node(edge: f32[N, 2]) -> (y) {{ y = linear(edge, 2, name="{name}") }}'
    return cgraph.compile_source(source, device="cpu")


def texts(svg, kind):
    groups = ElementTree.fromstring(svg).iterfind(f".//g[@class='{kind}']", SVG)
    return [" ".join(" ".join(text.text for text in group.iterfind(".//text", SVG)).split()) for group in groups]


def test_fused_operations_share_a_group(model):
    groups = re.findall(r"subgraph cluster_\w+ \{(.*?)\}", model.draw("dot"), re.S)
    assert [re.findall(r"<b>(\w+)</b>", group) for group in groups] == [["conv1d", "relu"], ["gru"]]


@needs_graphviz
def test_nodes_name_their_layers_and_lines_and_edges_their_types(model):
    svg = model.draw(N=2)
    nodes = ["x", "conv1d conv, norm · lines 2, 3", "relu line 4", "permute line 5", "gru rnn · line 6", "y"]
    assert sorted(texts(svg, "node")) == sorted(nodes)
    assert {*texts(svg, "edge")} == {"f32[2, 64, T]", "f32[2, 64, T - 2]", "f32[T - 2, 2, 64]", "f32[T - 2, 2, 32]"}
    assert model._repr_svg_() == model.draw(format="svg")


@needs_graphviz
@pytest.mark.parametrize("name", ["lines", "ligru", "vad"])
def test_a_page_has_every_kernel(name):
    model = cgraph.compile(EXAMPLES / f"{name}.cgraph", device="cpu")
    assert re.findall("<h3>(.*?)</h3>", model.draw("html")) == re.findall("^kernel .*", model.dump("kernels"), re.M)


@pytest.mark.parametrize("slow", ["conv1d", "gru"])
def test_a_profile_gives_times_and_colours(device, slow):
    """The times are set here, since on a busy machine either kernel may take longer."""
    model = cgraph.compile_source(NETWORK, device=device)
    measured = model.profile(normal(1, 64, 500))
    seconds = {"conv1d": 1e-4, "gru": 1e-4, slow: 1.2e-3}
    kernels = [replace(each, launches=(("", seconds.get(each.operations[0], 0)),)) for each in measured.kernels]
    dot = model.draw("dot", Profile.of("g", kernels, measured.dims))
    groups = re.findall(r'fillcolor="#(\w+)",\s+label=<<table.*?>([\d,.]+ µs · \d+%)', dot)
    (hot, longer), (cool, shorter) = groups if slow == "conv1d" else groups[::-1]
    assert (longer, shorter) == ("1,200.0 µs · 92%", "100.0 µs · 8%")
    assert hot == "fa8c64" and cool > hot and "f32[498, 1, 32]" in dot


def test_wrong_arguments_are_refused(model):
    other, own = one_line("x: f32[N, 64, T]", "relu(x)").profile(normal(1, 64, 9)), model.profile(normal(1, 64, 9))
    for text, arguments in {
        "another program": {"profile": other},
        "other sizes": {"profile": own, "N": 2},
        "what `model.profile` gives": {"profile": True},
        '"svg", "dot" or "html"': {"format": "png"},
    }.items():
        with pytest.raises(cgraph.InputError, match=re.escape(text)):
            model.draw(**arguments)


def test_without_graphviz_it_says_how_to_install_it(model, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(cgraph.Error, match="apt install graphviz"):
        model.draw("html")
    with pytest.warns(UserWarning, match="apt install graphviz"):
        assert model._repr_svg_() is None
    assert model.draw("dot").startswith("digraph")


@needs_graphviz
def test_names_stay_text_in_a_picture():
    label = next(text for text in texts(hostile_model().draw(), "node") if text.startswith("linear"))
    assert label == f"linear {HOSTILE} · line 2"


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if not path:
        pytest.skip("Chromium is not installed")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def opened(browser, tmp_path):
    """The page may load nothing but itself, and may cause no error."""
    page, path, events = browser.new_page(), tmp_path / "page.html", []
    page.on("request", lambda request: events.append(request.url))
    for kind in ("pageerror", "console", "dialog"):
        page.on(kind, lambda event: events.append(str(event)))

    def open_page(text):
        path.write_text(text, "utf-8")
        page.goto(path.as_uri())
        return page

    yield open_page
    assert events == [path.as_uri()]


@needs_graphviz
def test_a_click_shows_the_lines_and_the_code(model, opened):
    page = opened(model.draw("html"))

    def shown():
        lines = [line.get_attribute("data-line") for line in page.locator("#source .chosen").all()]
        return lines, page.inner_text("#details")

    source, graph = (page.locator(each).bounding_box() for each in ("#source", "#graph"))
    assert source["x"] + source["width"] <= graph["x"] and "kernel 0" not in shown()[1]
    page.locator(".node", has_text="conv1d").click()
    lines, details = shown()
    assert lines == ["2", "3"] and '"kind": "conv_fprop"' in details and "resident" not in details
    page.click('#source [data-line="6"]')
    lines, details = shown()
    assert lines == ["6"] and "__global__" in details and "kernel 0" not in details
    assert "gru" in page.locator(".node.chosen").first.text_content()
    page.locator(".node", has_text="permute").press("Enter")
    assert shown()[0] == ["5"] and "needs no kernel" in shown()[1]
    page.locator(".cluster text", has_text="kernel 0").click()
    assert page.locator(".node.chosen").count() == 2
    width = page.locator("svg").bounding_box()["width"]
    page.get_by_label("Zoom in").click()
    assert page.locator("svg").bounding_box()["width"] == pytest.approx(1.25 * width, abs=1)


@needs_graphviz
def test_names_stay_text_in_a_page(opened):
    page = opened(hostile_model().draw("html"))
    page.locator(".node", has_text="linear").click()
    assert page.locator("img").count() == 0 and page.locator("script").count() == 1
    assert HOSTILE in page.inner_text("#source") and HOSTILE in page.inner_text("h2:visible")


def test_the_grammar_for_editors_tells_tokens_apart():
    """As TextMate does outside strings: the earliest match wins, and then the first rule."""
    grammar = json.loads((EXAMPLES.parent / "editors/vscode/cgraph.tmLanguage.json").read_text())
    rules = [
        (re.compile(rule.get("match") or f"{rule['begin']}.*?({rule['end']})"), rule) for rule in grammar["patterns"]
    ]
    line, scopes, place = (
        'cell c(x: f32[N]) { state h: [2] weight = x |> relu(n=1.5, m="#") |> for i in 0..true # z',
        {},
        0,
    )
    while found := [(match, rule) for pattern, rule in rules if (match := pattern.search(line, place))]:
        match, rule = min(found, key=lambda each: each[0].start())
        scopes |= {match[int(k)]: each["name"] for k, each in rule.get("captures", {"0": rule}).items()}
        place = match.end()
    expected = {
        **{"cell": "storage", "c": "entity", "state": "storage", "weight": "variable", "f32": "support.type"},
        **{"relu": "support.function", "n": "variable.parameter", "1.5": "constant", "0": "constant", '"#"': "string"},
        **{"|>": "keyword", "for": "keyword", "true": "constant", "# z": "comment"},
    }
    assert {text: scopes[text][: len(scope)] for text, scope in expected.items()} == expected
