"""MkDocs hooks. The README is the home page, and its table of pages is the navigation."""

import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text(encoding="utf-8")


def on_config(config):
    table = README.partition("## Documentation")[2]
    config.nav = [{"Home": "index.md"}]
    for section, links in re.findall(r"^\| ([\w ]+) \| (\[.*) \|$", table, re.MULTILINE):
        pages = re.findall(r"\[([^]]+)\]\(docs/([\w/]+\.md)\)", links)
        config.nav.append({section: [{title: page} for title, page in pages]})


def on_files(files, config):
    files.append(File.generated(config, "index.md", content=README.replace("](docs/", "](")))
    files.append(File.generated(config, "site.css", abs_src_path=str(ROOT / ".ci/site.css")))
    for path in sorted(ROOT.glob("examples/*.py")):
        files.append(File.generated(config, f"examples/{path.name}", abs_src_path=str(path)))


def on_page_markdown(markdown, **_):
    return markdown.replace("](../README.md", "](index.md").replace("](../examples/", "](examples/")
