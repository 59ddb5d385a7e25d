"""The manual is true: its examples run, its links lead somewhere, and it names every finding."""

import re
import sys
from pathlib import Path

import pytest

from mupcheck.coord_check.diagnosis.kinds import KINDS, Severity

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    """Blocks marked `python` run. Fragments are marked `py`."""
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_the_examples_of_a_page_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = type(sys)("example")
    monkeypatch.setitem(sys.modules, "example", module)
    for number, code in enumerate(examples(page), 1):
        if named := re.match(r"# (\w+\.py)\n", code):
            Path(named[1]).write_text(code)
        exec(compile(code, f"{page.name}, example {number}", "exec"), vars(module))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    assert {f"docs/{page.name}" for page in PAGES[1:]} <= set(
        re.findall(r"docs/\w+\.md", PAGES[0].read_text())
    )


def test_every_kind_of_finding_is_explained():
    kinds = {kind.label for kind in KINDS if kind.severity is not Severity.EXEMPTION}
    explained = set(re.findall(r"`([a-z-]+)`", (ROOT / "docs/verdict.md").read_text()))
    assert len(kinds) > 30
    assert kinds <= explained
