"""Widths that cannot fit, and checks that stop half way."""

import errno
import shutil
import sys

import pandas as pd
import pytest
import torch
from small_checks import Net, adam, kinds, run

from mupcheck._base.storage import finished_runs as resume


class Counting:
    """A network that notes each width it trains, and may raise at one."""

    def __init__(self, error=None):
        self.error, self.trained = error, set()

    def __call__(self, width):
        model = Net(width)
        model.register_forward_hook(lambda *_: self.note(width))
        return model

    def note(self, width):
        self.trained.add(width)
        if self.error and width == 64:
            raise self.error


OPTIONS = {"widths": (16, 32, 64), "seeds": 2, "max_seeds": 2}


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, ZeroDivisionError, KeyboardInterrupt])
def test_the_same_call_goes_on_from_the_finished_widths(tmp_path, error):
    with pytest.raises(error):
        run(Counting(error), resume=tmp_path, **OPTIONS)
    report = run(network := Counting(), resume=tmp_path, **OPTIONS)
    assert network.trained == {64}
    assert "resumed" in kinds(report.warnings)
    pd.testing.assert_frame_equal(report.data, run(**OPTIONS).data)


def test_a_full_disk_loses_no_finished_run_and_keeps_no_half_written_one(tmp_path, monkeypatch):
    write_json = resume.write_document

    def fills_up(value, path):
        if path.name.startswith("64-"):
            path.write_text("[{")
            raise OSError(errno.ENOSPC, "No space left on device")
        write_json(value, path)

    with monkeypatch.context() as patch:
        patch.setattr(resume, "write_document", fills_up)
        with pytest.raises(OSError, match="No space"):
            run(resume=tmp_path, **OPTIONS)
    run(network := Counting(), resume=tmp_path, **OPTIONS)
    assert network.trained == {64}


def test_runs_with_other_settings_are_never_mixed_in(tmp_path):
    run(widths=(8,), seeds=1, resume=tmp_path)
    with pytest.raises(ValueError, match="steps: 4 -> 3"):
        run(widths=(8,), seeds=1, resume=tmp_path, steps=3)


def test_a_check_that_finished_lends_no_run_to_the_next(tmp_path):
    run(resume=tmp_path, **OPTIONS)
    run(network := Counting(), resume=tmp_path, **OPTIONS)
    assert network.trained == {16, 32, 64}


def test_another_optimizer_is_refused_though_it_is_the_same_at_the_base_width(tmp_path):
    options = {"widths": (32, 48, 64), "seeds": 1, "resume": tmp_path}
    with pytest.raises(ZeroDivisionError):
        run(Counting(ZeroDivisionError), **options)
    with pytest.raises(ValueError, match=r"optimizer\.lr"):
        run(optimizer=lambda model: adam(model, hidden=0), **options)


@pytest.mark.parametrize("project", ["first", "copy"])
def test_an_edited_module_is_noticed_however_late_it_is_imported(tmp_path, monkeypatch, project):
    def loss(output, _):
        import late_helper

        return late_helper.SCALE * output.square().mean()

    (first := tmp_path / "first").mkdir()
    (first / "late_helper.py").write_text("SCALE = 1")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):  # noqa: PT012
        patch.syspath_prepend(first)
        run(Counting(ZeroDivisionError), loss=loss, resume=first / "runs", **OPTIONS)
    del sys.modules["late_helper"]
    shutil.copytree(first, tmp_path / "copy")
    monkeypatch.syspath_prepend(tmp_path / project)
    (tmp_path / project / "late_helper.py").write_text("SCALE = 20")
    with pytest.raises(ValueError, match=f"{project}/late_helper.py has changed"):
        run(loss=loss, resume=tmp_path / project / "runs", **OPTIONS)
