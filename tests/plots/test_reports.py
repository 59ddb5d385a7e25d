import base64
from dataclasses import replace
from functools import partial
from html.parser import HTMLParser
from xml.etree import ElementTree

import power_laws
import pytest

from mupcheck import coord_check
from mupcheck.coord_check.report import Exemption
from mupcheck.plots import plot_coordinates, render_page, write_comparison, write_files
from mupcheck.plots.canvas import Canvas
from mupcheck.plots.evidence import TITLES

HOSTILE = '<script>$\\x{$"'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.anchors, self.ids, self.text = set(), [], [], [], ""
        self.feed(html[html.index("<body") :])

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        for name, value in attrs:
            if name == "id":
                self.ids.append(value)
            elif name == "href" and value.startswith("#"):
                self.anchors.append(value[1:])
            elif name in ("src", "href"):
                self.links.append(value)

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def failed():
    report = power_laws.report((HOSTILE,), {f"{HOSTILE}.weight": 1.0})
    report.data = report.data.query("t == 2")
    report.warnings = [replace(report.findings[0], summary=f"Decay is `{HOSTILE}`.")]
    report.waived = [replace(report.findings[0], summary="An accepted fault.")]
    report.exemptions = [Exemption(names=("frozen",), reason=f"It is frozen. {HOSTILE}")]
    report.config = {"optimizer": {"lr": 0.01}, HOSTILE: HOSTILE}
    report.versions = {"torch": "2.9.1"}
    return report


def test_the_page_leads_with_the_verdict_and_keeps_names_as_text(failed):
    page = Page(render_page(failed))
    story = ["FAIL", "An update grows", f"{HOSTILE}.weight", "+1.00 (+0.90 to +1.10)", "Divide its"]
    story += ["Decay is", "An accepted", "It is frozen", "Figures", "optimizer.lr", "2.9.1"]
    assert sorted(story, key=page.text.index) == story
    assert "script" not in page.tags
    assert f"Decay is {HOSTILE}." in page.text  # As code, with no backticks.
    assert [link[:22] for link in page.links] == ["data:image/png;base64,"] * 5


def test_each_finding_links_to_the_entry_of_its_kind(failed):
    failed.findings = [replace(failed.findings[0], kind="epsilon")]
    failed.warnings = [replace(failed.findings[0], kind=kind) for kind in ("resumed", HOSTILE)]
    failed.waived = failed.findings
    page = Page(render_page(failed))
    assert (page.anchors, page.ids) == (["epsilon", "resumed", "epsilon"], ["epsilon", "resumed"])
    assert "swamps the gradient, which shrinks with width" in page.text


def test_files_and_page_share_one_drawing_of_each_figure(failed, tmp_path, monkeypatch):
    draws = []
    draw = Canvas.draw
    monkeypatch.setattr(Canvas, "draw", lambda *args: draws.append(draw(*args)))
    written = write_files(failed, tmp_path)
    assert sorted(tmp_path.iterdir()) == sorted(written)
    assert [path.name for path in written] == ["coordinates.png", "exponents.png", "report.html"]
    links = Page(written[-1].read_text(encoding="utf-8")).links
    assert [base64.b64decode(link[22:]) for link in links[3:]] == [
        p.read_bytes() for p in written[:2]
    ]
    assert len(draws) == 5  # The finding, the warning and the waived finding have one each.


def test_a_comparison_has_both_verdicts_and_vector_figures(failed, tmp_path):
    passed = replace(failed, verdict="pass", findings=[], config={"only": "here"})
    write_comparison({"muP": passed, HOSTILE: failed}, tmp_path, formats=("svg", "pdf"))
    assert (tmp_path / "compare.pdf").read_bytes().startswith(b"%PDF")
    assert ElementTree.parse(tmp_path / "compare.svg").getroot().tag.endswith("svg")
    assert not list(tmp_path.glob("*.png"))
    page = Page((tmp_path / "report.html").read_text(encoding="utf-8"))
    story = ["muP: PASS", f"{HOSTILE}: FAIL", "An update grows", "only", "optimizer.lr"]
    assert sorted(story, key=page.text.index) == story
    assert "script" not in page.tags


def test_a_bad_format_or_folder_is_refused_before_writing(failed, tmp_path):
    with pytest.raises(ValueError, match="'jpg': choose among png, svg and pdf"):
        write_files(failed, tmp_path, formats=("png", "jpg"))
    with pytest.raises(NotADirectoryError, match="create it first"):
        write_comparison({"SP": failed}, tmp_path / "absent")
    assert not list(tmp_path.iterdir())


def test_a_real_check_draws_no_bookkeeping_and_shows_itself_in_a_notebook():
    import torch

    def build(width):
        return torch.nn.TransformerEncoderLayer(width, 2, 2 * width, dropout=0.0, batch_first=True)

    def embedded(width):
        return torch.nn.Sequential(
            torch.nn.Linear(4, width), build(width), torch.nn.Linear(width, 1)
        )

    report = coord_check.check(
        {width: partial(embedded, width) for width in (8, 16, 32)},
        [(torch.linspace(-1, 1, 24).view(2, 3, 4), torch.ones(2, 3, 1))],
        optimizer=lambda model: torch.optim.AdamW(model.parameters(), lr=0.01),
        loss=torch.nn.functional.mse_loss,
        steps=2,
        seeds=1,
        max_seeds=1,
        progress=False,
    )
    rows = {axes.get_ylabel().removesuffix(" (l1)") for axes in plot_coordinates(report).axes}
    assert {"Activations", "Effective updates"} <= rows <= {"", *TITLES.values()}
    assert report._repr_html_().count("data:image/png") >= 2
