"""The manual is true: its examples run, its links lead somewhere, and its reference is fresh."""

import ast
import re
import runpy
import sys
from pathlib import Path

import pytest

from mupcheck._base import glossary
from mupcheck.coord_check.diagnosis.kinds import KINDS, Severity
from mupcheck.coord_check.schema import meanings, quantities

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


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
    assert {page.relative_to(ROOT).as_posix() for page in PAGES[1:]} <= set(
        re.findall(r"docs/[\w/]+\.md", PAGES[0].read_text())
    )


def test_the_reference_is_what_the_code_gives():
    for path, write in runpy.run_path(str(ROOT / ".ci/reference.py"))["PAGES"].items():
        assert path.read_text(encoding="utf-8") == write(), "Run python .ci/reference.py."


def kinds_given_to_findings():
    for package in ROOT.glob("*/py.typed"):
        for path in package.parent.rglob("*.py"):
            if "Finding(" in (source := path.read_text()):
                calls = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call))
                for call in (call for call in calls if ast.unparse(call.func) == "Finding"):
                    yield from (own.value for own in call.keywords if own.arg == "kind")


def test_every_kind_of_finding_has_an_entry_and_no_entry_is_left_over():
    kinds = {kind.label for kind in KINDS if kind.severity is not Severity.EXEMPTION}
    kinds |= {node.value for node in kinds_given_to_findings() if isinstance(node, ast.Constant)}
    assert kinds == set(glossary.MEANINGS)


def test_every_quantity_has_a_meaning():
    assert {*quantities.MEASURED, *quantities.SUPPORTING} <= set(meanings.MEANINGS)
