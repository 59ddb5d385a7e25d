"""Correct forms that look odd, and faults beside one another, by the generator's algebra."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from generated import Case, Outcome, score
from generated.case import LARGE_EPS
from generated.loops import Loop
from generated.network import Style
from torch import nn

from mupcheck.coord_check import check

STYLE = Style(
    seed=0,
    blocks=("mlp",),
    stem="tokens",
    head="plain",
    norm="rms",
    multiplier_on="input",
    bias_std=None,
    zero_branches=False,
    is_post_norm=False,
    repeats=1,
    dropout=0.0,
    is_checkpointed=False,
    returns_loss=False,
    cap=None,
    z_loss=None,
)
PLAIN = Case(
    style=STYLE,
    widths=(32, 64, 128),
    form="output multiplier",
    optimizer="adamw",
    is_contained=False,
    loop=None,
    schedule="constant",
    method="exact",
    eps=1e-12,
    scales_eps=False,
    decay=0.1,
    scales_decay=True,
)


def case(*changes, style=None, **options):
    return replace(PLAIN, style=replace(STYLE, **style or {}), changes=changes, **options)


UNDER_DION = {"style": {"data_scale": 8}, "widths": (16, 32, 64), "optimizer": "dion"}
UNDER_DION |= {"method": "auto", "decay": 0.0}
FAULTY = {
    "one factor of a product": case(
        ("blocks.0.branch.k.weight", "init", 0.5), style={"blocks": ("linear attention",)}
    ),
    "both factors of a product": case(
        ("blocks.0.branch.k.weight", "init", 0.5),
        ("blocks.0.branch.v.weight", "init", 0.5),
        style={"blocks": ("linear attention",)},
    ),
    "an init behind its own multiplier": case(
        ("blocks.0.branch.down.weight", "init", -0.5), style={"blocks": ("glu",)}, form="unit init"
    ),
    "multipliers on both sides of the stream": case(
        ("stem.weight", "multiplier", 1), style={"norm": None, "head": "table"}, form="unit init"
    ),
    "epsilon behind multipliers": case(eps=LARGE_EPS, form="unit init"),
    "a small readout under LARS": case(("head.weight", "multiplier", -1), optimizer="lars"),
    "a learning rate beside decay under SGD": case(("stem.weight", "lr", -1), optimizer="sgd"),
    "a readout and overwritten rates": case(
        ("head.weight", "multiplier", 1), loop=Loop(writes_from=1)
    ),
    "a readout and its tied table's init": case(
        ("head.weight", "multiplier", 1), ("stem.weight", "init", -0.5), style={"head": "tied"}
    ),
    "a zero matrix with a bias, behind two multipliers": case(
        ("head.weight", "multiplier", 1),
        style={"blocks": ("linear attention",), "zero_branches": True, "bias_std": 0.1},
        form="unit init",
    ),
    "epsilon on the few tensors that Muon leaves to Adam": case(
        eps=LARGE_EPS, optimizer="muon", form="no multipliers", style={"norm": None}
    ),
    "a tied table that starts small": case(("stem.weight", "init", -0.5), style={"head": "tied"}),
    "epsilon under RMSprop, beside a multiplier that hides it": case(
        ("blocks.0.branch.up.weight", "multiplier", 1),
        style={"norm": None},
        eps=LARGE_EPS,
        form="no multipliers",
        optimizer="rmsprop",
    ),
    "a multiplier whose step only the real models can judge": case(
        ("blocks.0.branch.down.weight", "multiplier", 1), form="unit init", **UNDER_DION
    ),
    "a learning rate that only they can judge": case(
        ("blocks.0.branch.down.weight", "lr", -1), **UNDER_DION
    ),
    "epsilon behind a zero readout, whose own gradient does not shrink": case(
        style={"head": "zero"}, eps=LARGE_EPS, form="no multipliers"
    ),
    "a multiplier that makes up for epsilon": case(
        ("blocks.0.branch.up.weight", "multiplier", 1), eps=LARGE_EPS
    ),
    "a bias that only dropout keeps from batch norm": case(
        ("blocks.0.branch.down.bias", "lr", 1),
        style={"norm": "batch", "bias_std": 0.1, "dropout": 0.1},
    ),
    "a multiplier that a bias follows": case(
        ("blocks.0.branch.up.weight", "multiplier", -1),
        style={"multiplier_on": "output", "bias_std": 0.1},
    ),
    "an init between a multiplier, a bias and a ReLU": case(
        ("blocks.0.branch.up.weight", "init", -1),
        style={"seed": 2605065745, "multiplier_on": "output", "bias_std": 0.1},
        form="unit init",
    ),
    "a multiplier that a zero bias follows": case(
        ("blocks.0.branch.up.weight", "multiplier", -1),
        style={"multiplier_on": "output", "bias_std": 0.0},
    ),
    "an inner readout with half its multiplier": case(
        ("blocks.0.branch.router.weight", "multiplier", 0.5), style={"blocks": ("mixture",)}
    ),
    "a multiplier before an adapter": case(
        ("stem.weight", "multiplier", 0.5),
        style={"blocks": ("bottleneck",), "norm": None, "multiplier_on": "output"},
        form="unit init",
    ),
    "without a twin, the gain of a weight-normed readout": case(
        ("head.gain", "init", 0.5),
        ("head.gain", "lr", 0.5),
        style={"head": "weight-normed"},
        method="statistical",
        decay=0.0,
    ),
    "without a twin, a readout that divides its many rows by their norms": case(
        ("blocks.0.branch.up.weight", "lr", 1),
        style={"head": "weight-normed", "data_scale": 8},
        widths=(16, 32, 64),
        method="statistical",
    ),
    "without a twin, that gain under LARS": case(
        ("head.gain", "lr", 0.5),
        style={"head": "weight-normed"},
        optimizer="lars",
        method="statistical",
    ),
    "without a twin, epsilon beside multipliers on the weights": case(
        style={"multiplier_on": "weight", "norm": None},
        eps=LARGE_EPS,
        form="unit init",
        method="statistical",
    ),
}


@pytest.mark.parametrize("name", FAULTY)
def test_the_fixes_undo_exactly_the_faults(name):
    report = FAULTY[name].check()
    assert score(FAULTY[name], report) is Outcome.MENDED, report


def test_growth_that_the_twin_denies_is_measured_again_before_it_fails():
    # Three draws of 16 squared ReLUs are all small.
    style = {"seed": 1373569076, "blocks": ("convolution",), "norm": None, "data_scale": 8}
    unlucky = case(style=style | {"stem": "tokens and positions", "head": "table"})
    unlucky = replace(unlucky, widths=(16, 32, 64), method="auto")
    assert [found.kind for found in unlucky.check(max_seeds=3).findings][:1] == ["grows-at-init"]
    assert (report := unlucky.check()).verdict == "pass", report


def test_slight_growth_in_a_step_that_the_twin_found_right_is_no_fault():
    # Its change levels off from width 120 on.
    style = {"seed": 2324006063, "blocks": ("excitation",), "norm": "batch", "bias_std": 0.0}
    options = {"widths": (24, 72, 120), "form": "no multipliers", "optimizer": "nesterov"}
    options |= {"loop": Loop(autocast=True), "method": "auto", "decay": 0.0}
    lagging = case(style=style | {"is_post_norm": True}, **options)
    assert (report := lagging.check()).verdict == "inconclusive", report


LATENTS = {
    "whose rescaled twin cannot be built": case(
        style={"seed": 1997660261, "blocks": ("linear attention", "latent"), "repeats": 2}
        | {"stem": "tokens and positions", "norm": None, "zero_branches": True, "dropout": 0.1},
        widths=(24, 72, 120),
        form="no multipliers",
        schedule="cosine",
        decay=0.0,
    ),
    "whose rescaled twin has noisy later steps": case(
        style={"seed": 4230586599, "blocks": ("latent",), "stem": "features", "norm": "group"}
        | {"head": "weight-normed", "bias_std": 0.1, "is_post_norm": True},
        widths=(24, 48, 96),
        form="no multipliers",
        optimizer="signum",
        loop=Loop(clip=1.0),
        scales_decay=False,
    ),
}


@pytest.mark.parametrize("name", LATENTS)
def test_a_latent_is_not_failed_by_the_twin_that_left_it_at_full_size(name):
    assert (report := LATENTS[name].check()).verdict == "pass", report


@pytest.mark.parametrize("seed", [0, 1, 4, 5])
def test_linear_attention_with_a_running_state_passes(seed):
    report = case(style={"blocks": ("linear attention",), "seed": seed}).check()
    assert report.verdict == "pass", report


@pytest.mark.parametrize("place", ["input", "output"])
def test_a_scalar_inside_an_adapter_belongs_to_one_of_its_layers(place):
    style = {"blocks": ("bottleneck",), "multiplier_on": place}
    report = case(style=style, form="one init", method="statistical").check()
    assert report.verdict == "pass", report


def test_a_scalar_behind_a_latents_norm_belongs_to_the_next_matrix():
    style = {"blocks": ("latent",), "zero_branches": True}
    report = case(style=style, form="one init", method="statistical").check()
    assert report.verdict != "fail", report


def test_a_misplaced_z_loss_behind_a_zero_readout_is_not_blamed_on_its_bias():
    style = {"seed": 306804132, "stem": "features", "head": "zero", "norm": "batch"}
    style |= {"bias_std": "torch's", "is_post_norm": True, "returns_loss": True, "z_loss": "before"}
    options = {"optimizer": "sgd", "schedule": "warm-up and cooldown", "decay": 0.0}
    faulty = case(style=style, form="unit init", **options)
    assert not score(faulty, report := faulty.check()).is_wrong, report


def test_a_zero_bias_does_not_make_later_inputs_fade():
    style = {"blocks": ("sliced gate", "linear attention"), "norm": None, "bias_std": 0.0}
    style |= {"seed": 2736679093, "stem": "features", "repeats": 2, "multiplier_on": "weight"}
    options = {"widths": (16, 32, 64), "form": "one init", "optimizer": "normuon"}
    report = case(style=style, method="statistical", **options).check(max_seeds=3)
    assert report.verdict == "inconclusive", report  # Without norms, it is too noisy to pass.


def test_without_a_twin_sgds_rates_may_follow_the_width_where_a_size_is_rounded():
    style = {"seed": 3979508175, "blocks": ("sliced gate", "glu"), "norm": None, "bias_std": 0.0}
    rounded = case(style=style, optimizer="sgd", decay=0.0, method="statistical")
    sizes = [rounded.skeleton(width).blocks[1].branch.down.weight.shape[1] for width in (32, 128)]
    assert sizes == [128, 384]
    assert (report := rounded.check()).verdict == "pass", report


def test_a_recurrence_that_starts_from_zeros_passes_without_a_twin():
    report = case(style={"blocks": ("state space",)}, method="statistical").check()
    assert report.verdict == "pass", report


@pytest.mark.parametrize("misplaced", ["cap", "z_loss"])
def test_a_term_before_the_logits_multiplier_fails(misplaced):
    report = case(style={misplaced: "before", "returns_loss": True, "head": "table"}).check()
    assert [finding.kind for finding in report.findings] == ["saturates-with-width"], report


def test_a_misplaced_cap_beside_another_fault_gets_no_fix_that_only_hides_it():
    faulty = case(("head.weight", "init", 1), style={"cap": "before"}, method="auto")
    report = faulty.check()
    assert "saturates-with-width" in [finding.kind for finding in report.findings], report
    assert score(faulty, report) is Outcome.CAUGHT, report


def test_coupled_decay_moves_no_weight_of_a_twin_that_waits_for_its_gradient():
    lagging = ("blocks.0.branch.up.weight", "lr", -0.5)
    faulty = case(lagging, style={"head": "zero"}, optimizer="adam", is_decay_coupled=True)
    fixes = [fix for finding in faulty.check().findings for fix in finding.fixes]
    assert [(*fix.names, fix.setting, -fix.exponent) for fix in fixes] == [lagging]


@pytest.mark.parametrize(("power", "outcome"), [(0, Outcome.PASSED), (0.5, Outcome.MENDED)])
def test_steps_too_small_for_fp32_are_judged_by_their_rule(power, outcome):
    faint = case(("blocks.0.norm.weight", "lr", power), optimizer="sgd", decay=0.0)

    def optimizer(model):
        (sgd,) = faint.optimizers(model)
        groups = [own | {"params": [p]} for own in sgd.param_groups for p in own["params"]]
        (gain,) = (own for own in groups if own["params"][0] is model.blocks[0].norm.weight)
        gain["lr"] *= 3e-4
        return torch.optim.SGD(groups)

    report = faint.check(optimizer=optimizer)
    assert score(faint, report) is outcome, report


class WeightNormed(nn.Module):
    def __init__(self, width, power):
        super().__init__()
        self.factor, self.stem = (width / 32) ** power, nn.Linear(8, width)
        self.head = nn.utils.parametrizations.weight_norm(nn.Linear(width, 3, bias=False))
        gain, direction = self.head.parameters()
        nn.init.constant_(gain, self.factor)
        nn.init.normal_(direction)

    def forward(self, x):
        return self.head(self.stem(x).tanh())


@pytest.mark.parametrize("method", ["auto", "statistical"])
@pytest.mark.parametrize(("power", "verdict"), [(-0.5, "pass"), (0, "fail")])
def test_a_weight_normed_readout_has_a_gain_of_one_over_root_m(power, verdict, method):
    def optimizer(net):
        gain, direction = net.head.parameters()
        groups = [{"params": [gain], "lr": 1e-2 * net.factor}]
        return torch.optim.Adam([*groups, {"params": [direction, *net.stem.parameters()]}], 1e-2)

    inputs = torch.randn(4, 32, 8, generator=torch.Generator().manual_seed(0))
    data = [(x, x[:, :3].argmax(1)) for x in inputs]
    models = {width: partial(WeightNormed, width, power) for width in (32, 64, 128)}
    report = check(models, data, optimizer=optimizer, loss=F.cross_entropy, method=method)
    assert report.verdict == verdict, report


def check_tokens(build, optimizer):
    tokens = torch.randint(8, (4, 16, 4), generator=torch.Generator().manual_seed(0))
    return check(
        {width: partial(build, width) for width in (32, 128)},
        [(x, x.roll(1, 1)) for x in tokens],
        optimizer=optimizer,
        loss=lambda logits, y: F.cross_entropy(logits.flatten(0, 1), y.flatten()),
        method="exact",
    )


class Positions(nn.Module):
    """sqrt(width) stands on the sum of the embedding and a table of positions."""

    def __init__(self, width, is_learned):
        super().__init__()
        self.m, self.embed = width / 32, nn.Embedding(8, width)
        table = torch.randn(4, width)
        self.positions = nn.Parameter(table) if is_learned else nn.Buffer(table)
        self.head = nn.Linear(width, 8, bias=False)
        nn.init.normal_(self.head.weight, std=0.2)

    def forward(self, x):
        return self.head(((self.embed(x) + self.positions) * self.m**0.5).tanh() / self.m)


@pytest.mark.parametrize(
    ("is_learned", "kind"), [(True, "stray-multiplier"), (False, "saturates-with-width")]
)
def test_a_multiplier_on_a_sum_is_charged_to_all_its_terms_or_to_none(is_learned, kind):
    report = check_tokens(
        partial(Positions, is_learned=is_learned),
        lambda net: torch.optim.Adam(net.parameters(), 1e-2),
    )
    (found,) = report.findings
    assert found.kind == kind, report
    mended = [{"embed.weight", "positions"}] if is_learned else []
    assert [set(fix.names) for fix in found.fixes if fix.exponent == -0.5] == mended


class Pooling(nn.Module):
    """Learned queries attend to the tokens. Its matrices start m^power too large."""

    def __init__(self, width, power):
        super().__init__()
        self.m, self.embed = width / 32, nn.Embedding(8, width)
        self.queries = nn.Parameter(torch.randn(4, width))
        self.pool = nn.MultiheadAttention(width, width // 16, bias=False, batch_first=True)
        self.head = nn.Linear(width, 8, bias=False)
        nn.init.normal_(self.pool.in_proj_weight, std=width**-0.5 * self.m**power)
        nn.init.normal_(self.head.weight, std=0.2)

    def forward(self, x):
        queries, h = self.queries.expand(len(x), -1, -1), self.embed(x)
        return self.head((queries + self.pool(queries, h, h)[0]) / self.m)


@pytest.mark.parametrize("power", [0, 0.5])
def test_learned_queries_are_not_blamed_for_the_matrix_that_reads_them(power):
    def optimizer(net):
        others = [net.embed.weight, net.queries, net.head.weight]
        groups = [{"params": others}, {"params": net.pool.parameters(), "lr": 1e-2 / net.m}]
        return torch.optim.Adam(groups, 1e-2)

    report = check_tokens(partial(Pooling, power=power), optimizer)
    fixes = [(*f.names, f.setting, f.exponent) for own in report.findings for f in own.fixes]
    expected = ("fail", [("pool.in_proj_weight", "init", -power)]) if power else ("pass", [])
    assert (report.verdict, fixes) == expected, report


class Gated(nn.Module):
    def __init__(self, width, choices):
        super().__init__()
        self.m, self.stem = width / 32, nn.Linear(8, width)
        self.router, self.head = (nn.Linear(width, n, bias=False) for n in (choices, 3))
        nn.init.zeros_(self.router.weight)
        nn.init.zeros_(self.head.weight)

    def forward(self, x):
        h = self.stem(x) / self.m
        return self.head(h * self.router(h).softmax(-1)[:, :1].clamp(min=0.9))


@pytest.mark.parametrize(("choices", "verdict"), [(1, "pass"), (2, "inconclusive")])
def test_a_router_without_a_gradient_is_exempt_only_if_it_can_never_get_one(choices, verdict):
    inputs = torch.randn(8, 32, 8, generator=torch.Generator().manual_seed(0))
    report = check(
        {width: partial(Gated, width, choices) for width in (32, 128)},
        [(x, x[:, :3].argmax(1)) for x in inputs],
        optimizer=lambda net: torch.optim.Adam(net.parameters(), 1e-2),
        loss=F.cross_entropy,
        method="exact",
    )
    assert report.verdict == verdict, report


def test_a_layers_multiplier_on_its_input_is_no_growth_of_the_layer_before():
    report = case(style={"blocks": ("latent",)}, form="one init").check()
    assert report.verdict == "pass", report


class LatentAttention(nn.Module):
    """As LongCat's: part of the latent has no norm, and the queries get a multiplier in parts."""

    def __init__(self, width):
        super().__init__()
        self.m, self.heads = width / 16, width // 8
        self.down, self.out = nn.Linear(width, 12, bias=False), nn.Linear(width, width, bias=False)
        self.queries, self.keys = (nn.Linear(8, width // n, bias=False) for n in (1, 2))
        self.queries.weight.data *= self.m**-0.5

    def forward(self, x):
        latent, shared = self.down(x).split([8, 4], -1)
        latent = F.rms_norm(latent, (8,))
        q, k = (
            own(latent).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for own in (self.queries, self.keys)
        )
        q = torch.cat([part * self.m**0.5 for part in q.chunk(2, -1)], -1)
        keys = torch.empty_like(q)
        keys[..., :4].copy_(k)
        keys[..., 4:].copy_(shared[:, None])
        return x + self.out(F.scaled_dot_product_attention(q, keys, q).transpose(1, 2).flatten(2))


def test_layers_behind_a_latent_that_sets_the_twin_apart_get_no_blame():
    def build(width):
        blocks = (LatentAttention(width) for _ in range(2))
        model = nn.Sequential(nn.Linear(8, width), *blocks, nn.Linear(width, 3, bias=False))
        model[-1].weight.data *= (width / 16) ** 0.5
        model[-1].register_forward_pre_hook(lambda _, args: args[0] * 16 / width)
        return model

    def optimizer(model):
        powers = {"down": -1, "out": -1, "queries": -0.5}
        return torch.optim.Adam(
            {"params": [own], "lr": 1e-2 * model[1].m ** powers.get(name.split(".")[1], 0)}
            for name, own in model.named_parameters()
        )

    inputs = torch.randn(4, 8, 6, 8, generator=torch.Generator().manual_seed(0))
    report = check(
        {width: partial(build, width) for width in (16, 128)},
        [(x, x[..., :3]) for x in inputs],
        optimizer=optimizer,
        loss=F.mse_loss,
        method="exact",
    )
    assert report.verdict == "pass", report


@pytest.mark.parametrize(("norm", "outcome"), [("batch", "passed"), ("rms", "caught and mended")])
def test_the_rate_of_a_bias_matters_unless_a_norm_removes_it(norm, outcome):
    own = case(("blocks.0.branch.down.bias", "lr", 0.5), style={"norm": norm, "bias_std": 0.1})
    report = own.check()
    assert score(own, report).value == outcome, report
    assert (score(own, replace(report, verdict="pass")) is Outcome.PASSED) == (norm == "batch")
