"""The schemes on real models, before a judge that knows nothing of how they were scaled.

``compare`` exits with 0 only if the model passes and its control fails.
"""

import pytest

pytestmark = pytest.mark.usefixtures("no_figures")

NARROW_MLP = ["mlp", "widths=16,32,64,128", "model.options.depth=1", "steps=2"]


def first_fault(report):
    return report["findings"][0]["kind"], report["findings"][0]["exponent"]


@pytest.mark.parametrize("preset", ["mlp", "resnet", "llama"])  # The README's test has gpt.
def test_a_preset_passes_under_mup_and_fails_under_sp(mupcheck, preset):
    mupcheck("compare", preset)


@pytest.mark.parametrize(
    ("preset", "optimizer"),
    [*((preset, "sgd") for preset in ("mlp", "resnet", "gpt", "llama")), ("gpt", "adam")],
)
def test_so_it_does_under_other_optimizers(mupcheck, preset, optimizer):
    mupcheck("compare", preset, f"optimizer.name={optimizer}", "steps=2", "method=exact")


def test_a_mixture_of_experts(mupcheck):
    mupcheck("compare", "moe", "model.options.depth=1", "steps=2")


def test_completep_passes_along_depth_and_unscaled_branches_fail(mupcheck):
    result = mupcheck("compare", "depth", "depths=2,6,18", "steps=2", "--json").json
    kind, exponent = first_fault(result["sp"])
    assert (kind, exponent) == ("residual-branches-unscaled", pytest.approx(1, abs=0.1))


@pytest.mark.parametrize(
    ("adjustment", "wrong_norm", "exponent"),
    [("original", -1, -1), ("match_rms_adamw", "null", 0.5), ("spectral_unclamped", 0.5, 0.5)],
)
def test_muon_passes_with_its_rule_and_with_no_other(mupcheck, adjustment, wrong_norm, exponent):
    muon = ["optimizer.name=muon", f"optimizer.options.adjust_lr_fn={adjustment}"]
    control = f"control.scaling.rules.hidden.muon_norm={wrong_norm}"
    finding = mupcheck("compare", *NARROW_MLP, *muon, control, "--json").json["sp"]["findings"][0]
    assert finding["names"] == ["hidden.0.weight"]
    assert finding["exponent"] == pytest.approx(exponent, abs=0.15)


@pytest.mark.parametrize(
    ("scheme", "exponent"), [("sp_fan_in", 1), ("sp_constant", 1), ("ntk", 0.5)]
)
def test_under_the_other_schemes_adams_hidden_updates_grow(mupcheck, scheme, exponent):
    report = mupcheck("run", "mlp", "steps=2", f"parametrization={scheme}", "--json", status=1).json
    (finding,) = (own for own in report["findings"] if "hidden.0.weight" in own["names"])
    assert finding["exponent"] == pytest.approx(exponent, abs=0.15)


def test_a_users_table_for_another_form_of_mup_passes(mupcheck):
    rule = "{init: -1, multiplier: 0, adam_lr: -1, sgd_lr: -1, eps: 0}"
    mupcheck("run", "mlp", "steps=2", f"scaling.rules.readout={rule}")


@pytest.mark.parametrize("kind", ["gpt2", "bert", "vit"])
def test_a_transformers_architecture_needs_no_hint(mupcheck, kind):
    pytest.importorskip("transformers")
    from hf_configs import small_config

    small_config(kind).save_pretrained("model")
    sizes = ["widths=32,128", "method=exact", "steps=2"]
    assert "Shrunk for the check" in mupcheck("compare", "hf", "model.config=model", *sizes).stderr


def test_a_hybrid_is_checked_whole_and_its_report_says_so(mupcheck):
    pytest.importorskip("transformers").Qwen3NextConfig().save_pretrained("model")
    command = ["compare", "hf", "model.config=model", "widths=32,64", "method=exact", "--json"]
    result = mupcheck(*command)
    covered = result.json["mup"]["config"]["coverage"]
    assert sorted(covered["kinds"].values()) == [12, 36]
    assert all(kind in result.stderr for kind in covered["kinds"])
    assert "lose a kind of layer" in mupcheck(*command, "model.options.depth=1", status=2).stderr
