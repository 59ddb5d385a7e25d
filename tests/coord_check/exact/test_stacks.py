"""The exact check under other engines, on transformers' architectures, and on the zoo."""

from functools import partial

import engine_cases as cases
import pytest
from hf_configs import random_batch
from transformers import AutoConfig
from zoo import CASES, is_fixable

from mupcheck.coord_check import DDPEngine, FSDPEngine, check
from mupcheck.hf_adapter import builder
from mupcheck.megatron_adapter import DeepSpeedEngine
from mupcheck.models.losses import cross_entropy
from mupcheck.parametrization import Parametrization

ENGINES = {
    "ddp": partial(DDPEngine, accumulation=2),
    "fsdp": partial(FSDPEngine, clip=1.0),
    "zero 2 in bf16": partial(DeepSpeedEngine, zero_stage=2, precision="bf16"),
    "zero 3": partial(DeepSpeedEngine, zero_stage=3),
}


def verdicts(name):
    """Of a correct model, of one with a wrong step, and of one with a wrong forward pass."""
    scheme = cases.scaled("lean")

    def doubled(width):
        model = scheme.model(width)
        model.head.register_forward_pre_hook(lambda _, args: args[0] * 16 / width)
        return model

    options = {"loss": cross_entropy, "engine": ENGINES[name](), "method": "exact", "steps": 3}
    return [
        cases.summary(
            check(
                {width: partial(build, width) for width in (32, 128)},
                cases.data_for("mlp"),
                optimizer=cases.leaving_out(culprit, 3e-3),
                **options,
            )
        )
        for build, culprit in ((scheme.model, None), (scheme.model, cases.CULPRIT), (doubled, None))
    ]


@pytest.mark.parametrize("name", ENGINES)
def test_on_two_ranks(two_ranks, name):
    doubled = ("fail", [("readout-multiplier-doubled", ("head.weight",))])
    assert two_ranks(verdicts, name) == [[*cases.RIGHT_VERDICTS, doubled]] * 2


@pytest.mark.parametrize(
    ("kind", "fixed"),
    [
        *((kind, "head_size") for kind in ("llama", "gpt_neox", "mixtral", "olmoe")),
        *((kind, "head_count") for kind in ("llama", "gpt_neox", "gemma2", "phi3")),
    ],
)
def test_transformers_with_added_and_with_growing_heads(kind, fixed):
    build = builder(
        AutoConfig.for_model(kind), shrink=True, fixed=fixed, depth=1 + (kind == "gemma2")
    )

    def exact(scheme):
        scaled = Parametrization(build, build.widths[0], scheme)
        return check(
            scaled.models(build.widths[:2]),
            [random_batch(build, seed) for seed in range(3)],
            optimizer=partial(scaled.optimizer, lr=3e-3),
            method="exact",
            steps=3,
        )

    assert (report := exact("mup")).verdict == "pass", report
    if fixed == "head_count":
        fixes = {fix.setting for fix in exact("sp").findings[0].fixes}
        assert {"init", "lr", "multiplier", "attention_scale"} <= fixes


@pytest.mark.parametrize("name", CASES)
def test_the_zoo(name):
    case = CASES[name]
    report = case.check(method="exact", steps=None if "zero" in name or "warm" in name else 3)
    if case.culprit is None:
        assert report.verdict == "pass", report
    else:
        assert (report.verdict, [found.kind for found in report.findings]) == ("fail", [case.kind])
        assert case.names_culprit(report), report
        assert report.findings[0].is_tried or not is_fixable(case), report
