"""What is installed, and which folder may import which."""

import ast
import configparser
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
CORE = {"coord_check", "parametrization", "models"}
MAY_IMPORT = {
    "coord_check": set(),
    "parametrization": set(),
    "configs": set(),
    "models": {"parametrization"},
    "megatron_adapter": CORE,
    "hf_adapter": CORE,
    "transfer": CORE,
    "plots": {"coord_check", "transfer"},
    "cli": CORE | {"configs", "megatron_adapter", "hf_adapter", "transfer", "plots"},
}


def imported_folders(path):
    depth = len(path.relative_to(ROOT).parts)
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level == depth:
            yield (node.module or node.names[0].name).partition(".")[0]


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_a_folder_imports_only_those_below_it(folder):
    found = {name for path in (ROOT / folder).rglob("*.py") for name in imported_folders(path)}
    assert found <= MAY_IMPORT[folder] | {folder}
    assert found or not MAY_IMPORT[folder]


def test_the_wheel_has_every_package():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    folders = {path.parent for name in MAY_IMPORT for path in (ROOT / name).rglob("*.py")}
    packages = {".".join(["mupcheck", *folder.relative_to(ROOT).parts]) for folder in folders}
    assert set(setup["options"]["packages"].split()) == packages
