import base64
from dataclasses import replace
from html.parser import HTMLParser
from xml.etree import ElementTree

import power_laws
import pytest

from mupcheck.coord_check.report import Exemption
from mupcheck.plots import render_page, write_comparison, write_files
from mupcheck.plots.canvas import Canvas

HOSTILE = '<script>$\\x{$"'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(html[html.index("<body") :])

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def failed():
    report = power_laws.report((HOSTILE,), {f"{HOSTILE}.weight": 1.0})
    report.data = report.data.query("t == 2")
    report.warnings = [replace(report.findings[0], summary="Decay is coupled.")]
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
    assert [link[:22] for link in page.links] == ["data:image/png;base64,"] * 2


def test_files_and_page_share_one_drawing_of_each_figure(failed, tmp_path, monkeypatch):
    draws = []
    draw = Canvas.draw
    monkeypatch.setattr(Canvas, "draw", lambda *args: draws.append(draw(*args)))
    written = write_files(failed, tmp_path)
    assert sorted(tmp_path.iterdir()) == sorted(written)
    assert [path.name for path in written] == ["coordinates.png", "exponents.png", "report.html"]
    links = Page(written[-1].read_text(encoding="utf-8")).links
    assert [base64.b64decode(link[22:]) for link in links] == [p.read_bytes() for p in written[:2]]
    assert len(draws) == 2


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
