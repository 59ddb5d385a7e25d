"""Verdicts along experts and along joint paths, on a network that is scaled by hand."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from mixtures import Mixture, Net, batches
from torch import nn

from mupcheck.coord_check import check, judge
from mupcheck.parametrization import Parametrization

BASE = (16, 1, 4)
PATH = {16: BASE, 32: (32, 2, 8), 64: (64, 4, 16)}
COUNTS = {count: (32, 1, count) for count in (4, 8, 16)}
FEWER = {count: (32, 1, count) for count in (2, 4, 8)}
DEPTHS = {depth: (16, depth, 2) for depth in (2, 4, 8)}


def verdict(
    sizes,
    method="auto",
    kind=torch.optim.Adam,
    *,
    gate=0,
    branch=-1,
    hidden=-1,
    expert=0,
    router=0,
    eps=1e-12,
    **options,
):
    """Exponents: of the count on the gates and two rates, of depth on branches, and of width."""
    base = sizes[min(sizes)]

    def build(size):
        m, depth, count = (own / first for own, first in zip(size, base, strict=True))
        model = Net(*size[:2], experts=size[2], **options)
        model.ratios = m, count
        model.head.weight.data *= m**0.5
        model.head.register_forward_pre_hook(lambda _, args: args[0] / m)
        for block in model.blocks:
            block.mixture.multiplier = count**gate * depth**branch
            if block.dense:
                block.dense.register_forward_hook(lambda *args: args[2] * depth**branch)
        return model

    def optimizer(model):
        (m, count), groups = model.ratios, []
        for name, tensor in model.named_parameters():
            lr = m**hidden if name.startswith("blocks") and tensor.ndim > 1 else 1
            lr *= count ** (router if "router" in name else expert if "mixture" in name else 0)
            groups.append(
                {"params": [tensor], "lr": lr * (3e-3 if kind is torch.optim.Adam else 0.1)}
            )
        return kind(groups, eps=eps) if kind is torch.optim.Adam else kind(groups)

    return check(
        {key: partial(build, size) for key, size in sizes.items()},
        batches(),
        optimizer=optimizer,
        loss=F.cross_entropy,
        axis="experts" if sizes in (COUNTS, FEWER) else "depth" if sizes is DEPTHS else "width",
        method=method,
        steps=2,
        **({} if method == "exact" else {"seeds": 2}),
        progress=False,
    )


def found(report):
    return [
        (own.kind, *((fix.setting, fix.exponent) for fix in own.fixes)) for own in report.findings
    ]


SGD = {"kind": torch.optim.SGD, "gates": "softmax"}
GATES = ("gates-unscaled", ("multiplier", -1))
WITH_A_TWIN = {
    "sigmoid gates over the top-k": ({"gate": -1}, []),
    "SGD's rates times the count": (SGD | {"expert": 1, "router": 1}, []),
    "unscaled gates in a list": ({"spelling": "list"}, [GATES]),
    "gates over the root": (
        {"gate": -0.5, "spelling": "loop"},
        [("gates-unscaled", ("multiplier", -0.5))],
    ),
    "a falling rate": ({"gate": -1, "expert": -0.25}, [("expert-rate", ("lr", 0.25))]),
    "SGD's router left out": (SGD | {"expert": 1}, [("router-rate", ("lr", 1))]),
    "a large epsilon": ({"gate": -1, "eps": 1e-2}, [("epsilon", ("eps", -1))]),
}


@pytest.mark.parametrize("case", WITH_A_TWIN)
def test_the_twin_judges_a_growing_top_k(case):
    options, expected = WITH_A_TWIN[case]
    report = verdict(FEWER, "exact", **options)
    assert (report.verdict, found(report)) == ("fail" if expected else "pass", expected), str(
        report
    )
    assert all(finding.is_tried for finding in report.findings)


WITHOUT_A_TWIN = {
    "a rate by the root of the share": ({"gates": "normalized", "expert": -0.5}, [], []),
    "a softmax over all": ({"gates": "softmax"}, [], ["gates-start-small"]),
    "gates over the count": (
        {"gates": "normalized", "gate": -1},
        [("gates-unscaled", ("multiplier", 1))],
        [],
    ),
    "a growing rate": ({"gates": "normalized", "expert": 1}, [("expert-rate", ("lr", -1))], []),
}


@pytest.mark.parametrize("case", WITHOUT_A_TWIN)
def test_the_real_models_judge_a_fixed_top_k(case):
    options, expected, warnings = WITHOUT_A_TWIN[case]
    report = verdict(COUNTS, top_k=2, **options)
    assert (report.verdict, found(report)) == ("fail" if expected else "pass", expected), str(
        report
    )
    assert [own.kind for own in report.warnings] == ["no-twin", *warnings]


def test_the_real_models_name_unscaled_gates_in_a_list():
    report = verdict(FEWER, "statistical", spelling="list")
    assert found(report) == [GATES], str(report)
    assert "blocks.0.mixture.ffn.7.2.bias" in report.findings[0].fixes[0].names


def test_a_right_path_passes_and_says_what_grew():
    report = verdict(PATH, gate=-1, dense=True)
    assert report.verdict == judge(report.data).verdict == "pass", str(report)
    (warning,) = report.warnings
    assert "width from 16 to 64, depth from 1 to 4, experts from 4 to 16" in warning.summary


@pytest.mark.parametrize(
    ("options", "kind", "advice"),
    [
        ({"gate": -1, "branch": 0}, "residual-branches-unscaled", "base_depth/depth"),
        ({"gate": -1, "hidden": 0}, "path-updates", "along width or depth alone"),
        ({}, "path-updates", "along depth or experts alone"),
    ],
)
def test_a_wrong_path_names_the_axes_to_check(options, kind, advice):
    report = verdict(PATH, dense=True, **options)
    assert (report.verdict, found(report)) == ("fail", [(kind,)]), str(report)
    assert advice in report.findings[0].advice


def test_a_branchs_multiplier_may_stand_on_its_gates():
    right, wrong = (verdict(DEPTHS, branch=power) for power in (-1, 0))
    assert right.verdict == "pass", str(right)
    assert found(wrong) == [("residual-branches-unscaled",)], str(wrong)


@pytest.mark.parametrize(
    "options",
    [{"spelling": "loop"}, {"spelling": "list", "dense": True}],
    ids=["alone", "beside a dense branch"],
)
def test_a_fixed_number_of_experts_is_one_family_along_width_and_depth(options):
    sizes = {width: (width, width // 16, 2) for width in PATH}
    right, wrong = (verdict(sizes, branch=power, **options) for power in (-1, 0))
    assert right.verdict == "pass", str(right)
    assert found(wrong) == [("residual-branches-unscaled",)], str(wrong)


def test_another_routers_softmax_does_not_excuse_gates_that_shrink():
    def build(count):
        model = Net(32, experts=count, top_k=2)
        model.blocks[0].mixture.multiplier = 4 / count
        model.stem = nn.Sequential(model.stem, Mixture(32, 3, 2, "softmax", "einsum", 32))
        return model

    report = check(
        {count: partial(build, count) for count in COUNTS},
        batches(),
        optimizer=lambda model: torch.optim.Adam(model.parameters(), 3e-3),
        loss=F.cross_entropy,
        axis="experts",
        steps=2,
        seeds=2,
        progress=False,
    )
    assert found(report) == [("gates-unscaled", ("multiplier", 1))], str(report)


def test_experts_that_grow_with_width_are_no_multiplier():
    sizes = {width: (width, 1, width // 4) for width in PATH}
    options = {"gates": "normalized", "top_k": 2, "spelling": "loop"}
    report = verdict(sizes, **options)
    assert (report.verdict, report.warnings[0].kind) == ("pass", "joint-path"), str(report)
    assert "number of experts grows too" in verdict(sizes, "exact", **options).findings[0].summary


def test_experts_of_a_fixed_size_pass_with_their_gates_folded_in():
    mup = Parametrization(partial(Net, inner=8, spelling="loop"), 16, base_experts=2)
    report = check(
        mup.path_models((width, None, width // 8) for width in PATH),
        batches(),
        optimizer=partial(mup.optimizer, lr=3e-3),
        loss=F.cross_entropy,
        method="statistical",
        steps=2,
        seeds=2,
        progress=False,
    )
    assert report.verdict == "pass", str(report)


def test_a_size_that_hardly_grows_is_not_answered_for():
    report = verdict({16: (16, 2, 4), 32: (32, 2, 4), 64: (64, 3, 4)}, dense=True)
    assert (report.verdict, found(report)[0]) == ("inconclusive", ("slow-axis",)), str(report)


@pytest.mark.parametrize("axis", [1, -1], ids=["over time", "over channels"])
def test_pooled_channels_and_a_list_of_heads_are_neither_experts_nor_blocks(axis):
    class Pooled(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.conv, self.head = nn.Conv1d(1, width, 3), nn.Linear(width, 4)
            self.heads = nn.ModuleList(nn.Linear(width, 8) for _ in range(width // 8))
            if axis == 1:
                self.head = nn.Linear(2 * width, 4)

        def forward(self, x):
            x = self.conv(x[:, None]).mT
            if axis == 1:
                return self.head(torch.cat([x.max(1).values, x.mean(1)], -1))
            x = (x / x.abs().max(-1, keepdim=True).values).mean(1)
            return self.head(torch.cat([head(x) for head in self.heads], -1))

    report = check(
        {width: partial(Pooled, width) for width in (8, 16, 32)},
        batches(8),
        optimizer=lambda model: torch.optim.Adam(model.parameters()),
        loss=F.cross_entropy,
        method="statistical",
        steps=2,
        seeds=1,
        max_seeds=1,
        progress=False,
    )
    assert "joint-path" not in [own.kind for own in report.warnings]
    assert ("choices" in set(report.data["quantity"])) == (axis == -1)
