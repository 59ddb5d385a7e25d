"""Models that are not in muP, and whose faults a twin could overlook. None may pass."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from small_checks import Net, adam, kinds, run
from torch import nn

from mupcheck.coord_check import judge, load

exact = partial(run, widths=(32, 128), method="exact")


def drawn(draw):
    def network(width):
        model = Net(width)
        model.hidden.weight.data = draw(width) / width**0.5
        return model

    return network


INITS = {
    "all positive": lambda n: torch.rand(n, n),
    "rank one": lambda n: torch.randn(n, 1) * torch.randn(1, n),
    "a small mean": lambda n: torch.randn(n, n) + 0.01 * n**0.5,
    "a quarter of a power too large": lambda n: torch.randn(n, n) * n**0.25 / 2,
}


@pytest.mark.parametrize("name", INITS)
def test_an_init_is_judged_by_more_than_its_rounded_size(name):
    report = exact(drawn(INITS[name]))
    assert (report.verdict, report.findings[0].names) == ("fail", ("hidden.weight",))


@pytest.mark.parametrize("draw", [torch.eye, lambda n: nn.init.orthogonal_(torch.empty(n, n))])
def test_structure_that_keeps_the_spectral_norm_passes(draw):
    assert exact(drawn(lambda n: draw(n) * n**0.5)).verdict == "pass"


def test_a_wrong_scale_on_tiny_logits_behind_a_fused_layer():
    class Attending(Net):
        def __init__(self, width, power):
            super().__init__(width)
            self.hidden, self.scale = nn.Linear(width, 3 * width, bias=False), self.m**power / 8
            self.hidden.weight.data *= 0.05

        def forward(self, x):
            q, k, v = self.hidden(h := self.stem(x).tanh())[None].chunk(3, -1)
            mixed = F.scaled_dot_product_attention(q, k, v, scale=self.scale)[0]
            return self.head((h + mixed) / self.m)

    assert exact(partial(Attending, power=-1)).verdict == "pass"
    assert kinds(exact(partial(Attending, power=-0.5)).findings) == ["attention-scale"]


def test_a_power_of_width_in_a_logarithm():
    class Gained(Net):
        def __init__(self, width, power):
            super().__init__(width)
            self.log_gain = nn.Parameter(torch.tensor(2 * self.m**power).log())

        def forward(self, x):
            h = self.stem(x).tanh()
            return self.head((h + self.hidden(h) * self.log_gain.exp()).tanh() / self.m)

    assert exact(partial(Gained, power=0)).verdict == "pass"
    assert exact(partial(Gained, power=-0.5)).verdict == "fail"


def test_a_power_of_width_in_a_table():
    class Tabled(Net):
        def forward(self, x):
            h = self.stem(x).tanh()
            table = torch.rand(h.shape[1]) / self.m**0.5
            return self.head((h + self.hidden(h) * table).tanh() / self.m)

    assert kinds(exact(Tabled).findings) == ["stray-multiplier"]


def test_growth_that_a_norm_hides_and_the_learning_rate_makes_up_for():
    def network(width):
        model = drawn(lambda n: torch.randn(n, n) * (n / 32) ** 0.5)(width)
        model.hidden = nn.Sequential(model.hidden, nn.LayerNorm(width, elementwise_affine=False))
        return model

    optimizer = partial(adam, hidden=-0.5)
    assert exact(network, optimizer=optimizer).verdict == "fail"
    assert run(network, optimizer=optimizer, method="auto").verdict == "fail"


def test_some_rows_of_a_matrix_that_move_too_far():
    def step(model, optimizer, batch):
        before = model.hidden.weight.detach().clone()
        F.cross_entropy(model(batch[0]), batch[1]).backward()
        optimizer.step()
        optimizer.zero_grad()
        rows = len(before) // 8
        model.hidden.weight.data[:rows].lerp_(before[:rows], 1 - 1 / model.m)

    for method in ("exact", "auto"):
        report = run(step=step, loss=None, method=method)
        assert (report.verdict, kinds(report.findings)) == ("inconclusive", ["twin-mismatch"])


def test_a_fault_in_the_widest_model_only():
    def floored(model):
        optimizer = adam(model)
        optimizer.param_groups[1]["lr"] = max(optimizer.param_groups[1]["lr"], 1e-2 / 8)
        return optimizer

    report = run(optimizer=floored, method="auto")
    assert (report.verdict, report.findings[0].names) == ("fail", ("hidden.weight",))


def test_a_learning_rate_that_rounds_to_zero():
    def optimizer(model):
        groups = adam(model)
        groups.param_groups[1]["lr"] = 1e-2 * (1 // model.m)
        return groups

    assert kinds(exact(optimizer=optimizer).findings) == ["not-trained-when-wide"]


def test_a_trained_tensor_outside_the_model():
    def network(width):
        model = Net(width)
        model.hidden, model.listed = nn.Identity(), [model.hidden]
        model.hidden.register_forward_hook(lambda _, __, h: model.listed[0](h))
        return model

    def optimizer(model):
        return torch.optim.Adam([*model.parameters(), model.listed[0].weight], lr=1e-2)

    assert exact(network, optimizer=optimizer).verdict == "inconclusive"


def test_epsilon_that_cancels_a_learning_rate_that_is_too_large():
    report = exact(optimizer=partial(adam, hidden=0, eps=1.0))
    assert (report.verdict, report.findings[0].names) == ("fail", ("hidden.weight",))


def test_a_tensor_that_has_yet_to_move():
    def network(width):
        model = Net(width)
        nn.init.zeros_(model.head.weight)
        return model

    assert kinds(exact(network, steps=2).findings) == ["no-gradient-yet"]
    assert exact(network).verdict == "pass"


def test_factories_that_ignore_their_width():
    assert exact(lambda width: Net(32)).verdict == "inconclusive"


def test_true_but_small_differences_are_warnings():
    report = exact(optimizer=partial(adam, kind=torch.optim.AdamW, weight_decay=0.1))
    assert (report.verdict, kinds(report.warnings)) == ("pass", ["decay-changes-with-width"])


@pytest.mark.parametrize(("hidden", "verdict"), [(-1, "pass"), (-0.85, "fail")])
@pytest.mark.parametrize("method", ["exact", "auto"])
def test_stored_data_is_judged_as_it_was(tmp_path, method, hidden, verdict):
    report = run(optimizer=partial(adam, hidden=hidden), method=method)
    stored = load(report.save(tmp_path, figures=()))
    for again in (stored, judge(stored.data)):
        assert (again.verdict, again.method, str(again)) == (verdict, "exact", str(report))


def test_the_default_records_what_the_statistical_method_does_and_adds_no_seeds():
    options = {"optimizer": partial(adam, hidden=-0.8), "max_seeds": 6}
    auto, statistical = run(method="auto", **options).data, run(**options).data
    assert (auto.seed.nunique(), statistical.seed.nunique()) == (3, 6)
    recorded = auto[~auto.quantity.str.startswith("twin_")]
    assert recorded.equals(statistical[statistical.seed < 3].reset_index(drop=True))


def test_options_that_the_exact_method_cannot_honour():
    with pytest.raises(ValueError, match="records no statistics"):
        exact(statistics=["l2"])
    with pytest.warns(UserWarning, match="no effect on the exact method"):
        exact(seeds=5)
    with pytest.raises(ValueError, match="Unknown method 'twin'"):
        run(method="twin")


def test_a_fault_at_a_width_between_the_twins():
    def optimizer(model):
        return adam(model, hidden=-0.5 if model.m == 4 else -1)

    report = run(optimizer=optimizer, method="auto")
    assert (report.verdict, report.findings[0].names) == ("inconclusive", ("hidden.weight",))
    assert "at width 128 a learning rate or an attention scale is 2 times" in str(report)


@pytest.mark.parametrize(("floor", "warnings"), [(0, []), (1e-4, ["rates-overwritten"])])
def test_a_schedule_with_one_floor_for_all_groups(floor, warnings):
    cosine = partial(torch.optim.lr_scheduler.CosineAnnealingLR, T_max=100_000, eta_min=floor)
    assert kinds(exact(scheduler=cosine).warnings) == warnings


@pytest.mark.parametrize(("floor", "verdict"), [(1e-6, "pass"), (1e-3, "fail")])
def test_a_floor_that_waits_behind_a_warm_up(floor, verdict):
    def scheduler(optimizer):
        kind = torch.optim.lr_scheduler
        parts = [kind.LinearLR(optimizer, 0.01), kind.CosineAnnealingLR(optimizer, 1000, floor)]
        return kind.SequentialLR(optimizer, parts, [100])

    report = exact(scheduler=scheduler)
    (found,) = report.findings + report.warnings
    assert report.verdict == verdict
    assert (found.kind, found.names) == ("rates-overwritten", ("hidden.weight",))


@pytest.mark.parametrize(
    ("norm", "verdict"),
    [
        (lambda y: y, "pass"),
        (F.normalize, "inconclusive"),
        (lambda y: y * y.square().mean(1, True).rsqrt(), "inconclusive"),
    ],
)
def test_under_sgd_a_norm_magnifies_the_gradient_behind_a_readout(norm, verdict):
    """The real readout's output starts as 1/sqrt(width), and a twin's does not."""

    class Normed(Net):
        def forward(self, x):
            return norm(super().forward(x))

    def sgd(model):
        return adam(model, lr=1e-2 * model.m, kind=torch.optim.SGD)

    assert exact(Normed, widths=(32, 256), optimizer=sgd).verdict == verdict


@pytest.mark.parametrize(("power", "verdict"), [(-0.5, "pass"), (-1, "fail")])
def test_a_fixed_random_matrix(power, verdict):
    class Projected(Net):
        def __init__(self, width):
            super().__init__(width)
            self.register_buffer("mix", torch.randn(width, width) * self.m**power / 6)

        def forward(self, x):
            return self.head(self.hidden((self.stem(x) @ self.mix).tanh()).tanh() / self.m)

    assert exact(Projected).verdict == verdict


def test_dropout_that_depends_on_width():
    def network(width):
        model = Net(width)
        model.stem = nn.Sequential(model.stem, nn.Dropout(1 - 0.9 / model.m))
        return model

    assert [(f.kind, f.names) for f in exact(network).findings] == [("no-twin", ("stem.1",))]


@pytest.mark.parametrize(("pooled", "verdict"), [(torch.mean, "pass"), (torch.sum, "inconclusive")])
def test_a_weak_penalty_that_is_summed_over_width(pooled, verdict):
    def step(model, optimizer, batch):
        penalty = pooled(model.stem(batch[0]).square(), 1).mean()
        (F.cross_entropy(model(batch[0]), batch[1]) + 1e-5 * penalty).backward()
        optimizer.step()
        optimizer.zero_grad()

    report = exact(step=step, loss=None)
    assert (report.verdict, "the loss is" in str(report)) == (verdict, verdict != "pass")


@pytest.mark.parametrize("is_capped_last", [True, False])
def test_a_logit_cap_that_comes_before_the_multiplier(is_capped_last):
    class Capped(Net):
        def forward(self, x):
            logits = self.head(self.hidden(self.stem(x).relu()).relu() / 100)
            inner, outer = (self.m, 1) if is_capped_last else (1, self.m)
            return (logits / inner / 30).tanh() * 30 / outer

    assert kinds(exact(Capped).findings) == ([] if is_capped_last else ["saturates-with-width"])


@pytest.mark.parametrize("power", [0, 0.5, -0.5])
def test_random_frequencies_that_follow_width(power):
    class Fourier(Net):
        def __init__(self, width):
            super().__init__(width)
            self.register_buffer("frequencies", torch.randn(8, width) * self.m**power)

        def forward(self, x):
            h = self.stem(x) + (x @ self.frequencies).cos()
            return self.head(self.hidden(h).relu() / self.m)

    report = exact(Fourier)
    assert ("the input of cos" in str(report), report.verdict != "pass") == (bool(power),) * 2


def test_momentum_that_follows_width():
    report = exact(optimizer=lambda model: adam(model, betas=(1 - 0.1 / model.m, 0.999)))
    assert report.verdict == "inconclusive"
    assert "betas goes from (0.9, 0.999) to (0.975, 0.999)" in str(report)


@pytest.mark.parametrize(
    ("norm", "verdict"),
    [
        (lambda h: h, "pass"),
        (lambda h: F.layer_norm(h, h.shape[1:]), "inconclusive"),
        (lambda h: h * h.square().mean(1, True).rsqrt(), "inconclusive"),
    ],
)
def test_some_rows_of_a_fused_matrix_that_start_ever_smaller(norm, verdict):
    class Fused(Net):
        def __init__(self, width):
            super().__init__(width)
            self.hidden = nn.Linear(width, 2 * width, bias=False)
            self.hidden.weight.data[width:] /= self.m**0.5

        def forward(self, x):
            usual, small = self.hidden(self.stem(x).tanh()).chunk(2, 1)
            return self.head((usual + norm(small)) / self.m)

    report = exact(Fused)
    assert report.verdict == verdict
    assert (report.findings + report.warnings)[0].names == ("hidden.weight",)


@pytest.mark.parametrize(
    ("power", "verdict", "found"),
    [
        (0, "pass", []),
        (-1, "pass", ["decay-changes-with-width"]),
        (1, "fail", ["decay-grows-with-width"]),
    ],
)
def test_decay_that_the_loop_applies(power, verdict, found):
    def step(model, optimizer, batch):
        F.cross_entropy(model(batch[0]), batch[1]).backward()
        optimizer.step()
        optimizer.zero_grad()
        model.hidden.weight.data.mul_(1 - 1e-3 * model.m**power)

    report = exact(step=step, loss=None)
    assert (report.verdict, kinds(report.findings + report.warnings)) == (verdict, found)


class WithToken(Net):
    """Its class token has a row of its own, which only a position embedding may fill out."""

    def __init__(self, width, token, position):
        super().__init__(width)
        self.token = nn.Parameter(torch.randn(1, width) * self.m**token / 8)
        self.position = nn.Parameter(torch.randn(8, 1, width) * self.m**position / 8)

    def forward(self, x):
        rows = torch.cat([self.token, self.stem(x).tanh()]) + self.position
        rows = self.hidden(F.layer_norm(rows, rows.shape[-1:])).mean(0)
        return self.head((rows[1:] + rows[0]).tanh() / self.m)


@pytest.mark.parametrize(
    ("token", "position", "verdict"), [(-0.5, 0, "pass"), (0, -0.5, "pass"), (-0.5, -0.5, "fail")]
)
def test_added_terms_may_start_small_unless_a_norm_restores_them(token, position, verdict):
    report = exact(partial(WithToken, token=token, position=position))
    assert report.verdict == verdict
    assert all(
        found.kind == "vector-init" and "position" in found.names for found in report.findings
    )


def test_a_token_that_is_too_small_to_convict_does_not_pass():
    def network(width):
        model = WithToken(width, -0.5, 0)
        model.position.data.zero_()
        return model

    report = exact(network, widths=(16, 64))
    assert (report.verdict, report.findings[0].names) == ("inconclusive", ("token",))


class WithVector(Net):
    """Its vector is too small to show in any output, and too short for one draw to convict."""

    def __init__(self, width, name, power, seed=None):
        super().__init__(width)
        generator = None if seed is None else torch.Generator().manual_seed(seed + width)
        self.name, values = name, torch.randn(width, generator=generator)
        self.register_parameter(name, nn.Parameter(values * self.m**power / 100))

    def forward(self, x):
        h = (self.stem(x) + getattr(self, self.name)).tanh()
        return self.head(self.hidden(h).tanh() / self.m)


@pytest.mark.parametrize("name", ["bias", "token"])
@pytest.mark.parametrize("method", ["exact", "auto"])
def test_a_short_vector_that_starts_ever_larger(name, method):
    report = run(partial(WithVector, name=name, power=0.5), (24, 48, 96), method=method)
    assert (report.verdict, report.findings[0].names) == ("fail", (name,))
    assert report.findings[0].fixes[0].exponent == -0.5


def test_a_short_vector_that_is_large_by_luck():
    def luck(seed):
        few, many = (WithVector(width, "token", 0, seed).token for width in (16, 64))
        return many.std() / few.std()

    unlucky = next(seed for seed in range(1000) if 4**0.3 < luck(seed) < 4**0.4)

    def network(width):
        return WithVector(width, "token", 0, unlucky if torch.initial_seed() == 0 else None)

    assert exact(network, widths=(16, 64)).verdict == "pass"
    always = exact(partial(WithVector, name="token", power=0, seed=unlucky), widths=(16, 64))
    assert (always.verdict, always.findings[0].names) == ("inconclusive", ("token",))
