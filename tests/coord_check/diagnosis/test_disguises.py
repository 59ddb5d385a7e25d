"""Faults that are hard to trace, each beside the correct model that looks most like it."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from small_checks import BASE, Net, adam, kinds, run
from torch import nn


def first_finding(report):
    assert report.verdict == "fail", report
    return report.findings[0].kind, report.findings[0].names[0]


def opaque(x):
    """The identity, through an operation that multipliers are not followed across."""
    return torch.complex(x, x).real


@pytest.mark.parametrize(
    "after_head",
    [opaque, lambda z: F.adaptive_avg_pool1d(z[..., None], 1)[..., 0]],
    ids=["opaque", "pooled"],
)
def test_a_readout_multiplier_counts_wherever_it_comes(after_head):
    class Late(Net):
        def __init__(self, width, power):
            super().__init__(width)
            self.power = power

        def forward(self, x):
            return after_head(super().forward(x) * self.m**self.power) / self.m

    assert run(partial(Late, power=1)).verdict == "pass"
    assert first_finding(run(partial(Late, power=0))) == (
        "readout-multiplier-doubled",
        "head.weight",
    )


@pytest.mark.parametrize(
    ("join", "kind"),
    [
        (lambda h, branch, m: h + F.gelu(branch) / m, "stray-multiplier"),
        (lambda h, branch, m: h + h.sigmoid() * branch / m, "stray-multiplier"),
        (lambda h, branch, m: torch.add(h, branch, alpha=1 / m), "stray-multiplier"),
        (lambda h, branch, m: h + opaque(branch) / m, "muted-layer"),
    ],
)
def test_a_branch_that_dies_out_with_width(join, kind):
    class Residual(Net):
        dies = False

        def forward(self, x):
            h = self.stem(x).tanh()
            return self.head(join(h, self.hidden(h), self.m if self.dies else 2) / self.m)

    assert run(Residual).verdict == "pass"
    Residual.dies = True
    assert first_finding(run(Residual)) == (kind, "hidden.weight")


class Mixing(Net):
    """Attention over the batch, in a module that is not named for it, with one growing head."""

    def __init__(self, width, weigh, power, small_queries=False):
        super().__init__(width)
        self.hidden = nn.Linear(width, 2 * width, bias=False)
        self.temperature, self.weigh = nn.Parameter(torch.ones(16, 1)), weigh
        self.scale = BASE**-0.5 * self.m**power
        self.hidden.weight.data[:width] *= self.m**-0.5 if small_queries else 1

    def forward(self, x):
        h = self.stem(x).tanh()
        query, key = self.hidden(h).chunk(2, -1)
        weights = self.weigh(query @ key.T * self.scale, self.temperature)
        return self.head((h + weights @ h) / self.m)


@pytest.mark.parametrize(
    "weigh",
    [
        lambda scores, temperature: (scores * temperature).softmax(-1),
        lambda scores, _: (scores * torch.ones(16, 16).tril()).softmax(-1),
        lambda scores, _: scores.tril() / 16,
    ],
    ids=["temperature", "mask", "no softmax"],
)
def test_an_attention_scale_whatever_follows_the_product(weigh):
    assert run(partial(Mixing, weigh=weigh, power=-1)).verdict == "pass"
    assert first_finding(run(partial(Mixing, weigh=weigh, power=-0.5)))[0] == "attention-scale"


def test_small_queries_in_a_fused_matrix_do_not_make_up_for_the_scale():
    model = partial(Mixing, weigh=lambda scores, _: scores.softmax(-1), small_queries=True)
    assert run(partial(model, power=-1)).verdict == "pass"
    assert first_finding(run(partial(model, power=-0.5)))[0] == "attention-scale"


@pytest.mark.parametrize("decay_is_scaled", [True, False])
def test_weight_decay_is_not_taken_for_an_update_from_a_gradient(decay_is_scaled):
    def network(width):
        model = Net(width)
        nn.init.zeros_(model.head.weight)
        return model

    def sgd(model, hidden):
        optimizer = adam(model, 0.05, hidden - 1, torch.optim.SGD, momentum=0.9, weight_decay=0.01)
        for group in optimizer.param_groups:
            group["lr"] *= model.m
            group["weight_decay"] *= 0.05 / group["lr"] if decay_is_scaled else 1
        return optimizer

    report = run(network, optimizer=partial(sgd, hidden=0))
    assert kinds(report.findings) == ([] if decay_is_scaled else ["decay-grows-with-width"])
    assert not report.warnings
    assert first_finding(run(network, optimizer=partial(sgd, hidden=-1)))[1] == "hidden.weight"


def test_a_scale_that_a_small_init_hides_is_cited_itself():
    def network(width):
        model = Mixing(width, weigh=lambda scores, _: scores.softmax(-1), power=-0.5)
        for parameter in model.stem.parameters():
            parameter.data /= model.m
        return model

    init, scale = run(network).findings
    assert (init.kind, scale.kind) == ("input-init", "attention-scale")
    assert scale.quantity == "scale_times_head_size"
    assert scale.exponent == pytest.approx(0.5)


def test_a_low_rank_adapter_whose_input_starts_small():
    def network(width):
        model = Net(width)
        model.hidden, model.up = nn.Linear(width, 4, bias=False), nn.Linear(4, width, bias=False)
        nn.init.normal_(model.hidden.weight, std=BASE**0.5 / width)
        nn.init.zeros_(model.up.weight)
        model.stem.register_forward_hook(lambda _, x, h: h + model.up(model.hidden(h)))
        model.forward = lambda x: model.head(model.stem(x).tanh() / model.m)
        return model

    assert run(network).verdict == "pass"
    assert first_finding(run(network, optimizer=partial(adam, hidden=0)))[1] == "hidden.weight"


def test_a_gain_that_starts_small_is_named_rather_than_the_readout_behind_it():
    def network(width):
        model = Net(width)
        model.hidden = nn.Sequential(model.hidden, nn.LayerNorm(width))
        nn.init.constant_(model.hidden[1].weight, 1 / model.m)
        return model

    assert first_finding(run(network)) == ("vector-init", "hidden.1.weight")


def test_a_rate_that_an_integer_division_makes_zero():
    def optimizer(model):
        built = adam(model)
        built.param_groups[1]["lr"] = 1e-2 * (1 // model.m)
        return built

    assert first_finding(run(optimizer=optimizer)) == ("not-trained-when-wide", "hidden.weight")


def test_a_rate_that_is_half_a_power_too_small():
    assert first_finding(run(optimizer=partial(adam, hidden=-1.5))) == (
        "hidden-rate",
        "hidden.weight",
    )


def test_a_lazy_layer():
    def network(width):
        model = Net(width)
        model.hidden = nn.LazyLinear(width, bias=False)
        return model

    assert run(network).verdict == "pass"
    assert first_finding(run(network, optimizer=partial(adam, hidden=0)))[1] == "hidden.weight"


def test_a_multiplier_that_torchs_parametrize_puts_on_a_weight():
    class Times(nn.Module):
        def __init__(self, factor):
            super().__init__()
            self.factor = factor

        def forward(self, weight):
            return weight * self.factor

    def network(width, power):
        model = Net(width)
        model.head = nn.Linear(width, 4)
        nn.init.normal_(model.head.weight, std=BASE**-0.5)
        nn.utils.parametrize.register_parametrization(model.head, "weight", Times(model.m**power))
        model.register_forward_hook(lambda module, _, logits: logits / module.m)
        return model

    report = run(partial(network, power=1))
    assert (report.verdict, kinds(report.warnings)) == ("pass", ["bias-behind-multiplier"])
    assert first_finding(run(partial(network, power=0)))[0] == "readout-multiplier-doubled"


def test_pruning_after_a_step_is_not_taken_for_the_step():
    def pruning(model, optimizer, batch):
        F.cross_entropy(model(batch[0]), batch[1]).backward()
        optimizer.step()
        optimizer.zero_grad()
        model.hidden.weight.data[:, ::2] = 0

    report = run(step=pruning, loss=None, optimizer=partial(adam, lr=1e-3))
    assert report.verdict == "inconclusive", report
    assert (report.findings[0].kind, report.findings[0].names) == ("unmeasured", ("hidden.weight",))
