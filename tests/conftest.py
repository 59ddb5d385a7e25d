import gc
import os

# Test workers and their ranks share the cores, where spinning thread pools would starve them.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("MPLBACKEND", "Agg")
os.environ["WANDB_MODE"] = "offline"

import pytest


@pytest.fixture(autouse=True)
def quick_collections(monkeypatch):
    """A full collection would walk the millions of objects that all the tests have imported.

    So would counting them, which each check does to learn whether any are frozen.
    """
    gc.freeze()
    monkeypatch.setattr(gc, "get_freeze_count", lambda: 1)
    yield
    gc.unfreeze()


@pytest.fixture(scope="session")
def two_ranks():
    """``two_ranks(function, *args)`` runs it on two real ranks. See ranks.py."""
    from ranks import Ranks

    ranks = Ranks()
    yield ranks
    ranks.close()


def pytest_configure(config):
    """All other tests compare with numbers from a CPU, so only `pytest -m gpu` sees a GPU."""
    if config.option.markexpr != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file's servers start on one worker alone, and so do the two ranks."""
    for item in items:
        group = "ranks" if "two_ranks" in item.fixturenames else item.path.stem
        item.add_marker(pytest.mark.xdist_group(group))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device, and `pytest -m gpu`")


@pytest.fixture
def journal(tmp_path, monkeypatch):
    """The folder in which toy_script.py notes its starts. The working folder is beside it."""
    for name in ("journal", "project"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "project")
    return tmp_path / "journal"
