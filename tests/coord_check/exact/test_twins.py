"""Layouts and loops for which a twin must be found, each with a fault that it must then catch."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from small_checks import Net, adam, kinds, run
from torch import nn
from torch.utils.checkpoint import checkpoint

from mupcheck.coord_check import TorchEngine

exact = partial(run, widths=(32, 128), method="exact")


def through(function, outputs=lambda n: n, inputs=lambda n: n):
    """The MLP, with `function` between its hidden layer and its readout."""

    class Model(Net):
        def __init__(self, width):
            super().__init__(width)
            self.hidden = nn.Linear(width, outputs(width), bias=False)
            self.head = nn.Linear(inputs(width), 4, bias=False)
            nn.init.normal_(self.head.weight, std=0.2)

        def forward(self, x):
            return self.head(function(self.hidden(self.stem(x).tanh())) / self.m)

    return Model


def attend(q, k, v, **options):
    """Attention over the batch, on [batch, heads, size]."""
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    mixed = F.scaled_dot_product_attention(q, k, v, scale=4 / q.shape[-1], **options)
    return mixed[0].transpose(0, 1).flatten(1)


def fused(h):
    return attend(*(x.unflatten(-1, (-1, 8)) for x in h.chunk(3, -1)))


def per_head(h):
    return attend(*h.unflatten(-1, (-1, 24)).chunk(3, -1))


def grouped(h):
    n = h.shape[-1] // 2
    parts = h.split([n, n // 2, n // 2], -1)
    return attend(*(x.unflatten(-1, (-1, 8)) for x in parts), enable_gqa=True)


def one_key_head(h):
    parts = h[:, :-16], h[:, -16:-8], h[:, -8:]
    return attend(*(x.unflatten(-1, (-1, 8)) for x in parts), enable_gqa=True)


def rotary_pairs(h):
    def turn(x):
        angles = torch.arange(len(x))[:, None, None] * torch.logspace(0, -3, x.shape[-1] // 2)
        pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)).contiguous())
        return torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles)).flatten(-2)

    q, k, v = h.unflatten(-1, (3, 2, -1)).unbind(1)
    return attend(turn(q), turn(k), v)


def alibi(h):
    q, k, v = (x.unflatten(-1, (-1, 8)) for x in h.chunk(3, -1))
    slopes = 2 ** (-8 * torch.arange(1, q.shape[1] + 1) / q.shape[1])
    return attend(q, k, v, attn_mask=slopes[:, None, None] * torch.arange(len(h)))


def heads_in_a_loop(h):
    return torch.cat([head.softmax(-1) for head in h.split(8, -1)], -1)


LAYOUTS = {
    "fused qkv": through(fused, lambda n: 3 * n),
    "per-head qkv": through(per_head, lambda n: 3 * n),
    "grouped queries": through(grouped, lambda n: 2 * n),
    "one key head": through(one_key_head, lambda n: n + 16),
    "rotary pairs": through(rotary_pairs, lambda n: 3 * n),
    "interleaved gates": through(lambda h: h[:, ::2] * h[:, 1::2].sigmoid(), lambda n: 2 * n),
    "groups of a fixed size": through(lambda h: F.group_norm(h, h.shape[1] // 4)),
    "a fixed number of groups": through(lambda h: F.group_norm(h, 4)),
    "heads in a loop": through(heads_in_a_loop),
    "pixel shuffle": through(
        lambda h: F.pixel_shuffle(h[..., None, None], 2).amax((2, 3)), lambda n: 4 * n
    ),
    "noise": through(lambda h: F.dropout((h + torch.randn_like(h)).tanh(), 0.5)),
    "sinusoids": through(lambda h: (h + torch.arange(h.shape[1]).sin()).tanh()),
    "alibi": through(alibi, lambda n: 3 * n),
    "a slice of a broadcast": through(
        lambda h: h[..., None].expand(-1, -1, 2)[:, :, :1].tanh()[..., 0]
    ),
    "checkpointing": through(lambda h: checkpoint(torch.tanh, h, use_reentrant=False)),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout(name):
    assert exact(LAYOUTS[name]).verdict == "pass"
    report = exact(LAYOUTS[name], optimizer=partial(adam, hidden=-0.75))
    assert [(f.kind, f.names) for f in report.findings] == [("hidden-rate", ("hidden.weight",))]
    assert report.findings[0].exponent == pytest.approx(0.25, abs=0.01)


def own_step(model, optimizer, batch):
    def closure():
        optimizer.zero_grad()
        (loss := F.cross_entropy(model(batch[0]), batch[1])).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        return loss

    return optimizer.step(closure)


def by_hand(model, optimizer, batch):
    F.cross_entropy(model(batch[0]), batch[1]).backward()
    for group in optimizer.param_groups:
        for p in group["params"]:
            p.data -= group["lr"] * p.grad.sign()
            p.grad = None


LOOPS = {
    "a closure that clips": {"step": own_step, "loss": None},
    "no optimizer's step": {"step": by_hand, "loss": None},
    "accumulation": {"engine": TorchEngine("cpu", accumulation=2), "device": None},
    "bf16": {"engine": TorchEngine("cpu", precision="bf16"), "device": None},
    "fp16": {"engine": TorchEngine("cpu", precision="fp16"), "device": None},
    "a ratio of three": {"widths": (32, 96)},
    "the real target": {"widths": (32, 1024)},
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop(name):
    assert exact(**LOOPS[name]).verdict == "pass"
    report = exact(optimizer=partial(adam, hidden=-2), **LOOPS[name])
    assert report.verdict == "fail"
    assert report.findings[0].names == ("hidden.weight",)
    assert report.findings[0].exponent == pytest.approx(-1, abs=0.02)


def test_a_multiplier_in_the_loss():
    class Bare(Net):
        def forward(self, x):
            return self.head(self.hidden(self.stem(x).tanh()).tanh())

    def step(model, optimizer, batch, power):
        F.cross_entropy(model(batch[0]) * model.m**power, batch[1]).backward()
        optimizer.step()
        optimizer.zero_grad()

    assert exact(Bare, step=partial(step, power=-1), loss=None).verdict == "pass"
    report = exact(Bare, step=partial(step, power=-2), loss=None)
    assert kinds(report.findings) == ["readout-multiplier-doubled"]


def test_with_no_twin_the_exact_method_says_why_and_the_default_falls_back():
    uneven = through(lambda x: F.layer_norm(x, x.shape[1:]), lambda n: n + 12, lambda n: n + 12)
    report = exact(uneven)
    assert (report.verdict, kinds(report.findings)) == ("inconclusive", ["no-twin"])
    assert "goes from 44 to 140" in str(report)
    assert "Widths at which it is 44 and 132 will do" in str(report)
    report = run(uneven, method="auto")
    assert (report.verdict, report.method) == ("pass", "statistical")
    assert "no-twin" in kinds(report.warnings)


def test_a_layer_that_tells_units_apart_is_named():
    class Shifted(nn.Module):
        def forward(self, h):
            return h * h.roll(1, -1)

    def network(width):
        model = Net(width)
        model.hidden = nn.Sequential(model.hidden, Shifted())
        return model

    report = exact(network)
    assert [(f.kind, f.names) for f in report.findings] == [("no-twin", ("hidden.1",))]


def test_depth_has_no_twin():
    report = exact(axis="depth")
    assert (report.verdict, kinds(report.findings)) == ("inconclusive", ["no-twin"])


def test_a_scalar_whose_gradient_a_norm_cancels():
    class Scaled(Net):
        def __init__(self, width):
            super().__init__(width)
            self.gains = nn.Parameter(torch.ones(2))

        def forward(self, x):
            h = self.hidden(self.stem(x).tanh()) * self.gains[0] * self.gains[1]
            return self.head(F.rms_norm(h, h.shape[1:], eps=1e-12) / self.m)

    report = exact(Scaled)
    assert (report.verdict, report.exemptions[0].names) == ("pass", ("gains",))


def test_a_latent_of_a_fixed_size_behind_a_norm():
    class Latent(Net):
        def __init__(self, width):
            super().__init__(width)
            self.hidden, self.up = nn.Linear(width, 16, bias=False), nn.Linear(16, width)

        def forward(self, x):
            latent = F.rms_norm(self.hidden(self.stem(x).tanh()), (16,))
            return self.head(self.up(latent).tanh() / self.m)

    report = exact(Latent)
    assert (report.verdict, kinds(report.warnings)) == ("pass", ["fixed-inner-size"])
    assert exact(Latent, optimizer=partial(adam, hidden=0)).verdict == "fail"
