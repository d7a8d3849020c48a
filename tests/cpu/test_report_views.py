import copy
import json
import pathlib

import pytest
import torch
from rich.console import Console
from torch import nn

import qfx
from tests.browser import launch_chromium, open_page
from tests.helpers import TinyLanguageModel

IDS = torch.arange(12).view(3, 4)
MARKUP_NAMES = [
    "</script><script>alert(1)</script><!--",
    "<img src=x onerror=alert(1)>",
    "\"double\" 'single' &amp; `${name}` $title \\u003c",
    "[bold red]x[/] [/nothing] :smile: [link=x]",
    "__proto__",
]


class SequentialDict(nn.ModuleDict):
    def forward(self, x):
        for layer in self.values():
            x = layer(x)  # <b>text</b> [/too]
        return x


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def report():
    return qfx.explain(qfx.quantize_compile(TinyLanguageModel(depth=3), "int4", skip="layers.2.down"), IDS)


@pytest.fixture(scope="module")
def markup_comparison():
    """A comparison with markup in its weight names and title. Its report has a graph and a skipped weight."""
    original = SequentialDict({name: nn.Linear(64, 64, bias=False) for name in MARKUP_NAMES})
    original.name_or_path = '<i title="x">$data'
    model = torch.compile(qfx.quantize(copy.deepcopy(original), "int4", skip=MARKUP_NAMES[1]), backend="qfx")
    return qfx.compare(original, model, torch.randn(1, 64))


def test_page_navigation_and_filter(browser, report, tmp_path):
    page_text = report.to_html(tmp_path / "page.html")
    assert (
        page_text == (tmp_path / "page.html").read_text("utf-8")
        and str(pathlib.Path(__file__).parent.parent) not in page_text
    )
    with open_page(browser, tmp_path / "page.html") as page:
        names, source = page.locator("td.name span:first-child"), page.locator("#source pre")
        group_names = ["embed.weight", "layers.*.up.weight", "layers.*.down.weight", "layers.2.down.weight"]
        assert names.all_text_contents() == group_names
        assert "6of 7 weights" in page.text_content("#cards") and "1 recompile" in page.text_content("#cards")
        assert "skip pattern 'layers.2.down'" in page.text_content("#findings")

        heights = page.locator(".bar i").evaluate_all("bars => bars.map(bar => parseFloat(bar.style.height))")
        errors = [report.layers[index].error for index in (0, 1, 3, 5, 2, 4)]
        error_ratios = [error / errors[0] for error in errors]
        assert [height / heights[0] for height in heights] == pytest.approx(error_ratios, rel=1e-3)

        page.locator(".bar").nth(3).click()
        layer = report.layers[5]
        assert page.text_content("tr.layer[aria-expanded=true] td.name") == layer.name == "layers.2.up.weight"
        assert f"helpers.py:{layer.source.line}{layer.source.code}" in page.text_content("tr.detail")
        page.click("tr.detail button")
        (launch,) = layer.launches
        assert page.text_content("#tabs .current").startswith("Graph 1") and launch.graph == 1
        assert source.text_content() == report.graphs[1].kernels[launch.kernel]
        assert page.text_content("#recompile code") == report.recompiles[0]

        page.click("#tabs button:first-child")
        graph, (up,), (down,) = report.graphs[0], report.layers[1].launches, report.layers[2].launches
        marked = {side: page.locator(f"#{side} .rewritten b").all_text_contents() for side in ("before", "after")}
        assert marked["before"].count("addmm") == marked["after"].count("qfx.linear") == 2
        assert page.locator("#before").bounding_box()["y"] == page.locator("#after").bounding_box()["y"]
        for side, op, index, kernel in [
            ("after", "qfx.linear", 1, down),
            ("before", "addmm", 0, up),
            ("after", "relu", 0, up),
        ]:
            page.locator(f"#{side} .node", has_text=op).nth(index).click()
            assert source.text_content() == graph.kernels[kernel.kernel]
        for label, text in [("GEMM library", report.cores[up.core]), ("Whole graph", graph.code)]:
            page.get_by_role("button", name=label).click()
            assert source.text_content() == text
        page.check("#all-nodes")
        assert page.locator("#before .node").count() == sum(node.op != "input" for node in graph.nodes_before)

        page.fill("#filter", "RELU")
        assert page.locator(".bar").count() == 3 and page.locator("#after .node b").all_text_contents() == ["relu"]
        page.fill("#filter", "float32 down")
        assert names.all_text_contents() == ["layers.2.down.weight"]
        page.fill("#filter", "no such thing")
        assert "No weight matches" in page.text_content("tbody")


def test_names_are_escaped_in_html_and_in_a_notebook(browser, markup_comparison, tmp_path):
    def assert_names_are_text(root):
        assert root.locator("h1").text_content() == 'qfx <i title="x">$data'
        assert root.locator("td.name").all_text_contents() == [f"{name}.weight" for name in MARKUP_NAMES]
        assert set(root.locator("#after .chip").all_text_contents()) == set(MARKUP_NAMES)
        root.locator("tr.layer").nth(1).click()
        assert "# <b>text</b> [/too]" in root.locator("tr.detail").text_content()
        assert root.locator("img").count() == 0 and root.locator("script").count() == 2

    markup_comparison.to_html(tmp_path / "page.html")
    with open_page(browser, tmp_path / "page.html") as page:
        assert_names_are_text(page)
        assert page.text_content("#overrides") == str(markup_comparison).splitlines()[-1]
        assert (
            f"{markup_comparison.layers[0].error:.2%} in {markup_comparison.layers[0].name[:-7]}"
            in page.text_content("#cards")
        )
    (tmp_path / "notebook.html").write_text("<meta charset=utf-8>" + markup_comparison.report._repr_html_(), "utf-8")
    with open_page(browser, tmp_path / "notebook.html") as page:
        assert_names_are_text(page.frame_locator("iframe"))


def test_names_are_escaped_in_the_terminal_and_in_json(markup_comparison):
    console = Console(width=300, force_terminal=True)
    for result in (markup_comparison, markup_comparison.report):
        with console.capture() as colored:
            console.print(result)
        names = [layer.name for layer in result.layers]
        assert len(names) >= 4 and [layer["name"] for layer in json.loads(result.to_json())["layers"]] == names
        assert all(name in str(result) and name in colored.get() for name in names)
        assert "\x1b" in colored.get() and "\x1b" not in str(result)
    assert "# <b>text</b> [/too]" in str(markup_comparison.report)
    model = qfx.quantize(SequentialDict({"a\x1b[2J\nb": nn.Linear(64, 8)}))
    assert str(qfx.explain(model, torch.randn(64))).splitlines()[1].startswith(r"a\x1b[2J\nb.weight")


def test_overrides_line_is_not_wrapped_on_a_narrow_terminal(markup_comparison, monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    *table, last = str(markup_comparison).splitlines()
    assert max(map(len, table)) <= 40 < len(last) and eval(f"dict({last})") == {
        "overrides": markup_comparison.overrides
    }


def test_model_without_weights(browser, tmp_path):
    report = qfx.explain(nn.ReLU(), torch.ones(1))
    report.to_html(tmp_path / "page.html")
    with open_page(browser, tmp_path / "page.html") as page:
        assert "No error is known" in page.text_content("#chart") and page.is_hidden("#graphs")
    assert "no weights" in str(report)


def test_unwritable_path_raises(report, tmp_path):
    for path in (tmp_path, tmp_path / "missing" / "page.html", 3):
        with pytest.raises(qfx.QfxError, match=r"^path "):
            report.to_html(path)
    assert list(tmp_path.iterdir()) == []
