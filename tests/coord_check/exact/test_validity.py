"""A twin holds only under conditions. Where one fails, it may not blame or clear a tensor."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from small_checks import Net, adam, kinds, run
from torch import nn

from mupcheck.coord_check import check

auto = partial(run, method="auto")


class Rounded(Net):
    """Its inner size is rounded up as Llama's is, and grows 3.67 times while the width grows 4."""

    def __init__(self, width):
        super().__init__(width)
        self.inner = -(-8 * width // 3 // 16) * 16
        self.hidden = nn.ModuleList(
            [nn.Linear(width, 2 * self.inner, bias=False), nn.Linear(self.inner, width, bias=False)]
        )

    def forward(self, x):
        h = self.stem(x)
        gate, value = self.hidden[0](h).chunk(2, -1)
        return self.head((h + self.hidden[1](F.silu(gate) * value)) / self.m)


def by_fans(model, kind, power=0.0, by_width=False):
    """muP's learning rates for the inner size's own ratio, or for the width's."""
    m, inner = model.m, model.m if by_width else model.inner / 96
    outer, up, down = (
        (m, inner / m, m / inner) if kind is torch.optim.SGD else (1, 1 / m, 1 / inner)
    )
    parts = [model.stem, model.head, *model.hidden]
    lrs = [outer, outer, up, down * m**power]
    return kind(
        [{"params": p.parameters(), "lr": 0.01 * lr} for p, lr in zip(parts, lrs, strict=True)]
    )


@pytest.mark.parametrize("by_width", [False, True])
@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.SGD])
@pytest.mark.parametrize("power", [0, 0.5, -0.5])
def test_a_rounded_size_has_a_twin(kind, by_width, power):
    optimizer = partial(by_fans, kind=kind, by_width=by_width, power=power)
    report = run(Rounded, (32, 128), optimizer=optimizer, method="exact")
    fixes = [(fix.names, fix.exponent) for found in report.findings for fix in found.fixes]
    assert report.verdict == ("fail" if power else "pass"), report
    assert fixes == ([(("hidden.1.weight",), -power)] if power else [])


@pytest.mark.parametrize(("power", "verdict"), [(-1, "pass"), (-0.5, "fail"), (-1.5, "fail")])
def test_a_tiled_init_is_sized_by_its_operator_norm(power, verdict):
    def tiled(width):
        model, k = Net(width), width // 32
        block = torch.randn(32, 32, generator=torch.Generator().manual_seed(0)) / 32**0.5
        model.hidden.weight.data = block.repeat(k, k) * k**power
        return model

    assert auto(tiled).verdict == verdict


class OnSphere(torch.optim.Optimizer):
    """Muon whose steps have a fixed Frobenius norm, and so depend on the gradient's rank."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                u, radius = p.grad / p.grad.norm(), p.norm()
                for _ in range(14):
                    u = 1.5 * u - 0.5 * u @ u.T @ u
                p -= group["lr"] * radius * u / u.norm()
                p *= radius / p.norm()


@pytest.mark.parametrize(("power", "wrong"), [(0, "fail"), (-0.5, "pass")])
def test_an_optimizer_that_minds_the_rank_is_left_to_the_real_models(power, wrong):
    def build(width):
        model = Net(width)
        model.stem, model.head = nn.Linear(256, width), nn.Linear(width, 256, bias=False)
        nn.init.normal_(model.head.weight, std=0.1)
        return model

    def optimizer(model):
        rest = torch.optim.Adam([*model.stem.parameters(), model.head.weight], 3e-3)
        return [OnSphere([model.hidden.weight], 0.02 * model.m**power), rest]

    generator = torch.Generator().manual_seed(0)
    data = [(x, x.argmax(1)) for x in torch.randn(3, 512, 256, generator=generator)]
    models = {width: partial(build, width) for width in (32, 64, 128)}
    options = {"optimizer": optimizer, "loss": F.cross_entropy, "progress": False}
    assert check(models, data, max_seeds=3, **options).verdict != wrong
    assert kinds(check(models, data, method="exact", **options).findings) == ["no-twin"]


@pytest.mark.parametrize(("is_detached", "verdict"), [(True, "pass"), (False, "fail")])
def test_a_frozen_projection_aligns_only_with_features_that_get_its_gradient(is_detached, verdict):
    class Sketched(Net):
        def __init__(self, width):
            super().__init__(width)
            self.register_buffer("sketch", torch.randn(width, 4) / math.sqrt(width))
            self.back = nn.Linear(4, width, bias=False)

        def forward(self, x):
            h = self.hidden(self.stem(x).tanh())
            h = h + self.back((h.detach() if is_detached else h) @ self.sketch)
            return self.head(h.tanh() / self.m)

    assert run(Sketched, (32, 128), method="exact").verdict == verdict


def test_a_fixed_slice_of_the_width_leaves_the_verdict_to_the_real_models():
    class Sliced(Net):
        def __init__(self, width):
            super().__init__(width)
            self.gate = nn.Linear(12, width, bias=False)

        def forward(self, x):
            h = self.hidden(self.stem(x).tanh())
            return self.head(h * self.gate(h[:, :12]).sigmoid() / self.m)

    report = auto(Sliced)
    assert (report.verdict, report.method) == ("pass", "statistical")
    assert "reads a fixed part" in str(report)


def test_rows_whose_gradient_is_only_rounding():
    class Mixed(Net):
        def __init__(self, width):
            super().__init__(width)
            self.mix = nn.Linear(width, 8, bias=False)
            nn.init.zeros_(self.mix.weight)

        def forward(self, x):
            h = self.hidden(self.stem(x).tanh())
            gate, weights = (self.mix(h) / self.m + torch.linspace(-1, 1, 8)).split(4, -1)
            scale = weights.softmax(-1).sum(-1, keepdim=True) * gate.sigmoid().mean(-1, True)
            return self.head(h * scale / self.m)

    assert (
        run(Mixed, (32, 128), optimizer=partial(adam, eps=1e-12), method="exact").verdict == "pass"
    )


@pytest.mark.parametrize(("lr", "verdicts"), [(1e-4, {"fail"}), (3e-2, {"pass"})])
def test_weights_in_bf16_lose_small_steps(lr, verdicts):
    def step(model, optimizer, batch):
        F.cross_entropy(model(batch[0].bfloat16()).float(), batch[1]).backward()
        optimizer.step()
        optimizer.zero_grad()

    report = auto(
        lambda width: Net(width).bfloat16(), optimizer=partial(adam, lr=lr), step=step, loss=None
    )
    assert report.verdict in verdicts, report
    assert ("updates-lost-to-rounding" in kinds(report.findings)) == (report.verdict == "fail")


def test_the_exact_method_answers_for_the_widest_width():
    def clamped(model):
        optimizer = adam(model)
        optimizer.param_groups[1]["lr"] = 1e-2 / min(model.m, 4)
        return optimizer

    assert run(optimizer=clamped, method="exact").verdict == "fail"


def test_tf32_through_the_new_setting_does_not_break_it(request):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    assert run(widths=(32, 64), method="exact").verdict == "pass"
