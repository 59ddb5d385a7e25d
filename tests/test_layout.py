"""What is installed, and what may import what. Every import counts, wherever it stands."""

import ast
import configparser
import graphlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
CORE = {"launch", "coord_check", "parametrization", "models"}
MAY_IMPORT = {
    "_base": set(),
    "launch": set(),
    "coord_check": {"launch"},
    "parametrization": set(),
    "configs": set(),
    "models": {"parametrization"},
    "megatron_adapter": CORE,
    "hf_adapter": CORE,
    "lightning_adapter": CORE,
    "transfer": CORE,
    "plots": {"coord_check", "transfer"},
    "cli": CORE | {"configs", "megatron_adapter", "hf_adapter", "transfer", "plots"},
}


def read_sources():
    paths = (path for folder in MAY_IMPORT for path in (ROOT / folder).rglob("*.py"))
    return {path.relative_to(ROOT).as_posix(): path.read_text() for path in paths}


class Layout:
    """The imports among source files, as (importer, module, name). Modules are tuples of names."""

    def __init__(self, sources):
        self.modules, statements = set(), []
        for path, text in sources.items():
            *package, stem = path.removesuffix(".py").split("/")
            module = tuple(package) if stem == "__init__" else (*package, stem)
            self.modules.add(module)
            tree = ast.parse(text)
            statements += [(module, package, node) for node in ast.walk(tree)]
        self.imports = [
            (importer, *target)
            for importer, package, node in statements
            for target in targets(node, package)
        ]

    def cycle(self, unit=lambda module: module):
        """Some units that import each other in a ring, or none."""
        graph = {}
        for importer, module, name in self.imports:
            reached = (*module, name) if (*module, name) in self.modules else module
            ends = unit(importer), unit(reached)
            if None not in ends and ends[0] != ends[1]:
                graph.setdefault(ends[0], set()).add(ends[1])
        try:
            graphlib.TopologicalSorter(graph).prepare()
        except graphlib.CycleError as error:
            return sorted({".".join(member) for member in error.args[1]})
        return []

    def private_names(self):
        """Imports of a name that its module keeps to itself."""
        return [
            f"{'.'.join(importer)} imports {'.'.join((*module, name))}"
            for importer, module, name in self.imports
            if name.startswith("_") and name != "_record_coords"  # So mup spells it.
        ]

    def folders_used_by(self, folder):
        return {(*module, name)[0] for by, module, name in self.imports if by[0] == folder}


def targets(node, package):
    if isinstance(node, ast.ImportFrom):
        start = ["mupcheck", *package][: len(package) + 2 - node.level] if node.level else []
        start += node.module.split(".") if node.module else []
        paths = [[*start, alias.name] for alias in node.names]
    elif isinstance(node, ast.Import):
        paths = [alias.name.split(".") for alias in node.names]
    else:
        return []
    return [(tuple(path[1:-1]), path[-1]) for path in paths if path[0] == "mupcheck"]


def room(module):
    return module[:2] if module[0] == "coord_check" and len(module) > 1 else None


@pytest.fixture(scope="module")
def layout():
    return Layout(read_sources())


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_a_folder_imports_only_those_below_it(layout, folder):
    assert {folder} <= layout.folders_used_by(folder) <= MAY_IMPORT[folder] | {folder, "_base"}


def test_no_modules_import_each_other(layout):
    assert layout.cycle() == []


def test_no_rooms_of_coord_check_import_each_other(layout):
    assert layout.cycle(room) == []


def test_no_module_imports_anothers_private_names(layout):
    assert layout.private_names() == []
    assert Layout({"cli/a.py": "from ..models.inner import _hidden"}).private_names()


@pytest.mark.parametrize(
    "back",
    [
        "from .a import f",
        "from . import a",
        "import mupcheck.cli.a",
        "def g():\n    from mupcheck.cli.a import f",
        "if TYPE_CHECKING:\n    from ..cli.a import f",
    ],
)
def test_a_cycle_of_modules_is_caught(back):
    assert Layout({"cli/a.py": "from .b import g", "cli/b.py": back}).cycle() == ["cli.a", "cli.b"]


def test_a_cycle_of_rooms_is_caught_where_no_modules_form_one():
    sources = {"coord_check/x/a.py": "from ..y.b import f", "coord_check/y/b.py": ""}
    sources |= {"coord_check/y/c.py": "from ..x.d import f", "coord_check/x/d.py": ""}
    assert Layout(sources).cycle() == []
    assert Layout(sources).cycle(room) == ["coord_check.x", "coord_check.y"]


def test_only_the_packages_of_the_manual_export_names():
    pages = " ".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    for path, text in read_sources().items():
        package = ".".join(["mupcheck", *Path(path).parent.parts])
        assert "__all__" not in text or package in pages, path


def test_the_wheel_has_every_package():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    folders = {path.parent for name in MAY_IMPORT for path in (ROOT / name).rglob("*.py")}
    packages = {".".join(["mupcheck", *folder.relative_to(ROOT).parts]) for folder in folders}
    assert set(setup["options"]["packages"].split()) == packages
