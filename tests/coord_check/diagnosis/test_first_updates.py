"""Correct models whose first update misleads, each beside a fault that must still be caught.

The twin passes them. The statistical method alone may be unable to tell, but must not fail them.
"""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from small_checks import BASE, Net, adam, ladder, run
from torch import nn

from mupcheck.coord_check import check, judge


def outcome(report):
    return [report.verdict, *((f.kind, f.names[0]) for f in report.findings)]


def assert_correct(check_by):
    assert check_by(method="statistical", max_seeds=3).verdict != "fail"
    assert (report := check_by(method="auto")).verdict == "pass", report


def with_rates(model, powers, kind=torch.optim.Adam, lr=1e-3, **options):
    """Each parameter's rate goes as m to the power that its name has in `powers`, or else 0."""
    named = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
    groups = [{"params": [p], "lr": lr * model.m ** powers.get(name, 0)} for name, p in named]
    return kind(groups, **options)


class Deep(Net):
    """Torch's default init, under which each layer passes on a sixth of its input's variance."""

    def __init__(self, width, power=1.0):
        super().__init__(width)
        self.hidden = nn.ModuleList(nn.Linear(width, width) for _ in range(4))
        self.power = power

    def forward(self, x):
        x = self.stem(x).relu()
        for layer in self.hidden:
            x = layer(x).relu()
        return self.head(x / self.m**self.power)


@pytest.mark.parametrize(
    ("power", "kind"),
    [(1, None), (0.5, "readout-multiplier-missing"), (1.5, "readout-multiplier-doubled")],
)
def test_features_that_fade_with_their_biases_are_no_multiplier(power, kind):
    powers = {f"hidden.{layer}.weight": -1 for layer in range(4)}
    report = run(partial(Deep, power=power), optimizer=partial(with_rates, powers=powers))
    features = report.data.query("quantity == 'activation' and module == 'hidden.3' and t == 1")
    narrow, _, wide = features.groupby("width")["l1"].mean()
    assert wide < narrow / 2.5
    if kind:
        assert outcome(report) == ["fail", (kind, "head.weight")]
    else:
        assert_correct(partial(run, Deep, optimizer=partial(with_rates, powers=powers)))


class Gated(Net):
    """A residual branch behind a tiny gain, as LayerScale has."""

    def __init__(self, width):
        super().__init__(width)
        self.gain = nn.Parameter(torch.full((width,), 1e-7))

    def forward(self, x):
        x = self.stem(x).tanh()
        return self.head((x + self.gain * self.hidden(x)) / self.m)


def test_a_gradient_that_outgrows_epsilon():
    assert_correct(partial(run, Gated))
    # Epsilon hides this fault from the measured update.
    unscaled = run(Gated, optimizer=partial(adam, hidden=0))
    assert outcome(unscaled) == ["fail", ("hidden-rate-unscaled", "hidden.weight")]
    assert outcome(run(Gated, optimizer=partial(adam, eps=0.1)))[1][0] == "epsilon"


class ZeroReadout(Net):
    def __init__(self, width):
        super().__init__(width)
        nn.init.zeros_(self.head.weight)


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({}, None),
        ({"hidden": -0.5}, "hidden-rate-half-scaled"),
        ({"lr": 0.01, "eps": 1e-3}, "epsilon"),
    ],
)
def test_a_zero_readout_at_the_first_rate_of_a_warm_up(options, kind):
    check_by = partial(
        run, ZeroReadout, optimizer=partial(adam, **{"lr": 1e-5, "eps": 1e-6} | options)
    )
    if kind:
        assert [finding.kind for finding in check_by(method="auto").findings] == [kind]
        assert check_by().verdict != "pass"
    else:
        assert_correct(check_by)


def test_epsilon_does_not_cancel_a_rate_that_is_too_large():
    report = run(optimizer=partial(adam, hidden=-0.5, eps=1e-3))
    assert ("hidden-rate-half-scaled", "hidden.weight") in outcome(report)


class Tied(nn.Module):
    def __init__(self, width, power):
        super().__init__()
        self.m, self.power = width / BASE, power
        self.embed, self.head = nn.Embedding(64, width), nn.Linear(width, 64, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(0.5 * self.embed(tokens) / self.m**self.power)


@pytest.mark.parametrize(
    ("power", "rate", "findings"),
    [
        (1, 0, []),
        (2, 0, [("readout-multiplier-doubled", "head.weight")]),
        (1, 1, [("input-rate", "embed.weight")]),
    ],
)
def test_a_tied_embedding_that_starts_sure_of_each_token(power, rate, findings):
    tokens = torch.randint(64, (12, 9), generator=torch.Generator().manual_seed(0))
    check_by = partial(
        check,
        ladder(partial(Tied, power=power)),
        [(row[:-1], row[1:]) for row in tokens],
        optimizer=partial(with_rates, powers={"embed.weight": rate}),
        loss=F.cross_entropy,
        progress=False,
    )
    if findings:
        assert outcome(check_by(method="statistical")) == ["fail", *findings]
    else:
        assert_correct(check_by)


class Attending(Net):
    """One growing head over the batch, with queries and a readout that start at zero."""

    def __init__(self, width):
        super().__init__(width)
        self.query, self.key = nn.Linear(width, width, bias=False), nn.Linear(width, width)
        nn.init.zeros_(self.query.weight)
        nn.init.zeros_(self.head.weight)

    def forward(self, x):
        x = self.stem(x).tanh()
        weights = (self.query(x) @ self.key(x).T / x.shape[-1]).softmax(-1)
        return self.head((x + weights @ self.hidden(x)) / self.m)


def test_keys_that_wait_for_their_queries_under_sgd():
    def sgd(**changes):
        powers = dict.fromkeys(["stem.weight", "stem.bias", "key.bias", "head.weight"], 1)
        return partial(with_rates, powers=powers | changes, kind=torch.optim.SGD, lr=0.3)

    # The keys' first update is below fp32's resolution, so not even the twin can tell.
    for method in ("statistical", "auto"):
        assert run(Attending, optimizer=sgd(), method=method, max_seeds=3).verdict != "fail"
    report = run(Attending, optimizer=sgd(**{"query.weight": 0.5}))
    assert outcome(report) == ["fail", ("hidden-rate", "query.weight")]
    report = run(Attending, optimizer=sgd(**{"key.weight": 1}))
    assert outcome(report) == ["fail", ("hidden-rate", "key.weight")]


def test_a_key_bias_has_no_true_gradient_behind_a_frozen_weight_either():
    def biases_only(width):
        model = Attending(width)
        nn.init.normal_(model.query.weight, std=width**-0.5)
        nn.init.normal_(model.head.weight, std=BASE**-0.5)
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name.endswith("bias"))
        return model

    report = run(biases_only, optimizer=partial(with_rates, powers={}))
    assert report.verdict == "pass", report
    assert [e.names for e in report.exemptions if "true gradient" in e.reason] == [("key.bias",)]


class Contrastive(Net):
    def __init__(self, width):
        super().__init__(width)
        self.head = nn.Linear(8, width)
        self.temperature = nn.Parameter(torch.tensor(2.0))

    def forward(self, x):
        left, right = self.hidden(self.stem(x).tanh()), self.head(x)
        return self.temperature.exp() * (F.normalize(left) @ F.normalize(right).T)


@pytest.mark.parametrize("rate", [0, 0.5])
def test_a_temperature_on_cosines(rate):
    optimizer = partial(with_rates, powers={"hidden.weight": -1, "temperature": rate})
    if rate:
        assert outcome(run(Contrastive, optimizer=optimizer)) == [
            "fail",
            ("fixed-rate", "temperature"),
        ]
    else:
        assert_correct(partial(run, Contrastive, optimizer=optimizer))


def test_a_readout_in_the_form_with_no_multiplier_gets_the_one_fix_that_is_enough():
    class Folded(Net):
        def __init__(self, width):
            super().__init__(width)
            self.head.weight.data /= self.m

        def forward(self, x):
            return super().forward(x) * self.m**self.undone

    Folded.undone = 1
    assert outcome(run(Folded)) == ["fail", ("readout-rate", "head.weight")]
    Folded.undone = 0
    report = run(
        Folded, optimizer=partial(with_rates, powers={"hidden.weight": -1, "head.weight": -1})
    )
    assert outcome(report) == ["fail", ("readout-multiplier-doubled", "head.weight")]
    assert "Multiply the output of head.weight by width/base" in report.findings[0].advice


@pytest.mark.parametrize(
    ("t", "power", "expected"),
    [
        (4, 0.3, ("inconclusive", "grows-slightly")),
        (4, 0.5, ("fail", "grows-in-training")),
        (2, 0.3, ("fail", "grows-in-training")),
    ],
)
def test_slight_growth_in_a_late_step_is_neither_a_fault_nor_a_pass(t, power, expected):
    data = run().data
    rows = (data["quantity"] == "activation") & (data["module"] == "hidden") & (data["t"] == t)
    data.loc[rows, "l1"] = data.loc[rows, "width"] ** power
    report = judge(data)
    assert (report.verdict, report.findings[0].kind) == expected


def test_late_growth_is_a_fault_only_if_its_whole_interval_is_that_of_one():
    data = run().data
    rows = (data["quantity"] == "activation") & (data["module"] == "hidden") & (data["t"] == 4)
    data.loc[rows, "l1"] = data.loc[rows, "width"] ** (0.5 + 0.08 * (data.loc[rows, "seed"] - 1))
    (finding,) = (report := judge(data)).findings
    assert 0.2 < finding.interval[0] < 0.4 < finding.exponent
    assert (report.verdict, finding.kind) == ("inconclusive", "grows-slightly")


class Latent(Net):
    """All passes through 16 units, whose weights start as width ** power."""

    def __init__(self, width, power):
        super().__init__(width)
        self.hidden, self.up = nn.Linear(width, 16, bias=False), nn.Linear(16, width)
        nn.init.normal_(self.hidden.weight, std=BASE**-0.5 * self.m**power)

    def forward(self, x):
        return self.head(self.up(self.hidden(self.stem(x).tanh())).tanh() / self.m)


@pytest.mark.parametrize("method", ["statistical", "auto"])
def test_growth_in_an_inner_layer_of_a_fixed_size_is_blamed_on_its_init(method):
    options = {"widths": (128, 512, 2048), "method": method}
    report = run(partial(Latent, power=-0.5), **options)
    assert outcome(report) == ["fail", ("grows-in-training", "hidden")]
    assert "divide the layer's init by sqrt(width/base)" in report.findings[0].advice
    assert outcome(run(partial(Latent, power=-1), **options)) == ["pass"]


def test_a_latent_may_grow_by_half_a_power_only_if_a_norm_reads_it():
    class Normed(Latent):
        def forward(self, x):
            latent = nn.functional.rms_norm(self.hidden(self.stem(x).tanh()), (16,))
            return self.head(self.up(latent).tanh() / self.m)

    for model, power, verdict in (
        (Normed, 0.5, "pass"),
        (Normed, 1, "fail"),
        (Latent, 0.5, "fail"),
    ):
        data = run(partial(model, power=-0.5)).data
        rows = (data["quantity"] == "activation") & (data["module"] == "hidden") & (data["t"] == 4)
        data.loc[rows, "l1"] = data.loc[rows, "width"] ** power
        assert judge(data).verdict == verdict
