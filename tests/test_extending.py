"""An optimizer's rule and an engine can be added from outside the package."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from small_checks import batches
from typer.testing import CliRunner

from mupcheck.cli.app import app
from mupcheck.coord_check import check
from mupcheck.models import mlp
from mupcheck.parametrization import UPDATE_RULES, Parametrization, UpdateRule


@pytest.mark.parametrize(("is_scaled", "verdict"), [(True, "pass"), (False, "fail")])
def test_a_rule_of_ones_own(request, is_scaled, verdict):
    def factors(tensor, settings):
        return {"lr": tensor.factors.adam_lr if is_scaled else 1.0, "eps": tensor.factors.eps}

    UpdateRule(name="adagrad", factors=factors, optimizer=torch.optim.Adagrad).register()
    request.addfinalizer(partial(UPDATE_RULES.pop, "adagrad"))
    mup = Parametrization(partial(mlp.build, features=8, outputs=4), 32)
    for optimizer in (
        lambda model: mup.optimizer(model, "adagrad", lr=0.01),
        lambda model: mup.scale_optimizer(model, torch.optim.Adagrad(model.parameters(), lr=0.01)),
    ):
        options = {"optimizer": optimizer, "loss": F.cross_entropy, "method": "exact"}
        assert check(mup.models([32, 128]), batches(), **options).verdict == verdict


ENGINE = """
import torch
from mupcheck.coord_check.engines import Engine, Run, Step, observe_steps

class OwnRun(Run):
    def __init__(self, model, optimizer, objective):
        self.model, self.optimizers, self.objective = model, [optimizer], objective

    def step(self, batch, observe=None):
        (loss := self.objective(self.model, batch)).backward()
        with observe_steps(self.optimizers, observe):
            self.optimizers[0].step()
        self.model.zero_grad()
        return Step(loss=loss.detach())

    def forward(self, batch):
        return self.objective(self.model, batch).detach()

class OwnEngine(Engine):
    whole_model = True

    def __init__(self, device=None):
        self.device = torch.device("cpu")

    def start(self, model, optimizer, objective):
        return OwnRun(built := model(), optimizer(built), objective)
"""


@pytest.mark.parametrize(
    ("setting", "status"),
    [("probes=[gradients]", 0), ("parametrization=sp", 1), ("engine.clip=1", 2)],
)
def test_the_command_line_finds_an_engine_of_ones_own(tmp_path, monkeypatch, setting, status):
    (tmp_path / "own_engine.py").write_text(ENGINE)
    (metadata := tmp_path / "own_engine-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: own-engine\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[mupcheck.engines]\nown = own_engine:OwnEngine\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("mupcheck._base.storage.results.Result._draw", lambda *_: None)
    arguments = ["run", "mlp", "widths=32,64,128", "seeds=1", "engine.name=own", setting]
    result = CliRunner().invoke(app, [*arguments, "--out", str(tmp_path / "out")])
    assert result.exit_code == status, result.output
