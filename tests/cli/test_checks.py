import json
from pathlib import Path

import numpy as np
import pytest

from mupcheck.coord_check import load

pytestmark = pytest.mark.usefixtures("no_figures")

SMALL = ["mlp", "widths=[32,64,128,256]", "steps=3"]


def test_run_stores_what_it_prints(mupcheck):
    result = mupcheck("run", "mlp", "steps=3", "optimizer.name=sgd", "statistics=l2", "--json")
    folder = Path("mupcheck-out/mlp")
    assert result.json == json.loads((folder / "report.json").read_text())
    assert result.json["verdict"] == "pass"
    assert result.json["config"]["optimizer"]["lr"] == 0.1
    assert result.json["config"]["base_width"] == 64
    data = load(folder).data
    assert (data["width"].nunique(), data["t"].max(), "l2" in data) == (5, 3, True)
    assert not (folder / "unfinished").exists()


def test_a_failure_names_the_tensor_and_can_be_waived(mupcheck):
    faulty = ["mlp", "steps=2", "scaling.rules.hidden.adam_lr=0"]
    findings = mupcheck("run", *faulty, "--json", status=1).json["findings"]
    assert set(findings[0]["names"]) == {"hidden.0.weight", "hidden.1.weight"}

    waivers = [f"--waive={finding['kind']}" for finding in findings]
    assert "Waived" in mupcheck("judge", "mupcheck-out/mlp", *waivers).stdout
    assert "Waived" in mupcheck("run", *faulty, *waivers).stdout
    assert "Waived" in mupcheck("judge", "mupcheck-out/mlp").stdout


def test_thin_evidence_is_inconclusive(mupcheck):
    assert "INCONCLUSIVE" in mupcheck("run", "mlp", "widths=[64,96]", status=3).stdout


def test_compare(mupcheck):
    result = mupcheck("compare", *SMALL, "--out", "out", "--json").json
    assert [result["verdict"], result["mup"]["verdict"], result["sp"]["verdict"]] == [
        "pass",
        "pass",
        "fail",
    ]
    assert mupcheck("judge", "out", "--json").json == result
    assert "SP  FAIL" in mupcheck("judge", "out").stdout
    mupcheck("judge", "out/sp", status=1)


@pytest.mark.parametrize(
    ("change", "status"), [("control.data.seed=1", 3), ("scaling.rules.hidden.adam_lr=0", 1)]
)
def test_compare_needs_both_a_pass_and_a_failing_control(mupcheck, change, status):
    mupcheck("compare", *SMALL, change, status=status)


BY_HAND = """
def build(width, mup=True):
    model = plain(width)
    if mup:
        model[4].weight.data *= (32 / width) ** 0.5
        model[4].bias.data.zero_()
    return model

def adam(model, lr, mup=True):
    matrices = [model[2].weight, model[4].weight]
    rest = [p for p in model.parameters() if all(p is not m for m in matrices)]
    ratio = model[2].in_features / 32 if mup else 1
    return torch.optim.Adam([{"params": matrices, "lr": lr / ratio}, {"params": rest}], lr=lr)
"""


def test_a_model_in_mup_by_hand(mupcheck, net):
    own = [*net(BY_HAND), "parametrization=none", "optimizer.factory=net.py:adam"]
    assert "lr" in mupcheck("run", *own, status=2).stderr
    off = ["control.model.options.mup=false", "control.optimizer.options.mup=false"]
    mupcheck("compare", *own, "optimizer.lr=0.003", *off)


WITH_PACKAGE = """
import mup

def sized(width):
    return nn.Sequential(*plain(width)[:-1], mup.MuReadout(width, 10))

def build(width):
    return mup.set_base_shapes(sized(width), sized(32), delta=sized(64))

def adam(model):
    return mup.MuAdam(model.parameters(), lr=0.003)
"""


def test_a_model_in_mup_by_the_mup_package(mupcheck, net):
    own = [*net(WITH_PACKAGE), "parametrization=none"]
    mupcheck("run", *own, "optimizer.factory=net.py:adam")
    mupcheck("run", *own, "optimizer.name=adam", status=1)


def test_own_arrays_and_loss(mupcheck, net):
    x = np.random.default_rng(0).standard_normal((200, 32))
    np.savez("data.npz", x=x, y=x[:, :10])
    arguments = net("def nothing(output, target): return 0 * output.sum() + 0 * target.sum()")
    mupcheck("run", *arguments, "data.path=data.npz")
    # With no gradient there is no update to judge, so this is the loss that was used.
    mupcheck("run", *arguments, "data.path=data.npz", "loss=net.py:nothing", status=3)


OWN_LOSS = """
class Net(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.body = plain(width)

    def forward(self, x, labels):
        logits = self.body(x)
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}

build = Net

def examples():
    return [{"x": torch.arange(32.0).mul(row).sin(), "labels": row % 10} for row in range(100)]
"""


def test_a_dataset_of_dicts_for_a_model_that_returns_its_loss(mupcheck, net):
    arguments = [*net(OWN_LOSS), "data.factory=net.py:examples"]
    mupcheck("compare", *arguments)
    assert "Remove loss" in mupcheck("run", *arguments, "loss=mse", status=2).stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run gtp", "Did you mean gpt"),
        ("run mlp parametrization=mpu", "parametrization cannot be 'mpu'"),
        ("run mlp model.name=gpt", "gpt reads text or tokens"),
        ("run gpt model.options.tide=true", "Did you mean tied"),
        ("run gpt model.options.tied='false'", "must be bool"),
        ("run gpt model.options.vocabulary=10", "vocabulary=256"),
        ("run gpt widths=[32,40]", "Width 40"),
        ("run mlp data.sequence_length=8", "no effect on vectors"),
        ("run mlp data.path=none.npz", "does not exist"),
        ("run mlp loss=hinge", "loss cannot be 'hinge'"),
        ("run mlp model.factory=net.py", "file.py:function"),
        ("run mlp model.factory=none.py:build", "does not exist"),
        ("run mlp model.factory=net.py:biuld", "Did you mean build"),
        ("run mlp model.factory=net.py:build depths=2", "must take `depth`"),
        ("run mlp model.factory=builtins:str", "not an nn.Module"),
        ("run mlp optimizer.options.momentum=0.9", "momentum"),
        ("run mlp scaling.rules.hidden.adamlr=0", "Did you mean adam_lr"),
        ("run mlp scaling.decay=independent", "product"),
        ("run mlp parametrization=none scaling.decay=constant", "no effect"),
        ("run mlp --format gif", "gif"),
        ("run hf", "Set model.config"),
        ("compare mlp parametrization=sp", "changes nothing"),
        ("compare mlp parametrization=none", "control.model.options"),
        ("compare mlp control.lr=1", "control: Unknown key lr"),
        ("explain mlp parametrization=none", "applies none"),
        ("judge nowhere", "nowhere"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(mupcheck, net, arguments, message):
    net()
    result = mupcheck(*arguments.split(), status=2)
    assert message in result.stderr
    assert not result.stdout
    assert not Path("mupcheck-out").exists()
