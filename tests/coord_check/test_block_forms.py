"""Verdicts along depth on blocks that are not plain pre-norm ones, under CompleteP by hand."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from mixtures import CLASSES, FEATURES, Mixture, batches
from torch import nn

from mupcheck.coord_check import check

BASE_WIDTH, BASE_DEPTH = 32, 2
DEEPER = {depth: (BASE_WIDTH, depth) for depth in (2, 4, 8)}
WIDER_TOO = {16 * depth: (16 * depth, depth) for depth in (2, 4, 8)}


class Block(nn.Module):
    def __init__(self, width, multiplier):
        super().__init__()
        self.multiplier, self.m = multiplier, width / BASE_WIDTH
        self.layer, self.norm = nn.Linear(width, width, bias=False), nn.RMSNorm(width)

    def forward(self, x):
        return x + self.multiplier * self.layer(self.norm(x).tanh())


class NormAfter(Block):
    """As Gemma's."""

    def forward(self, x):
        return x + self.multiplier * self.norm(self.layer(x.tanh()))


class NormAfterMixture(Block):
    def __init__(self, width, multiplier):
        super().__init__(width, multiplier)
        self.mixture = Mixture(width, 3, 2, "softmax", "loop", width)
        self.after = nn.RMSNorm(width)

    def forward(self, x):
        x = super().forward(x)
        return x + self.multiplier * self.after(self.mixture(x.tanh()))


class PostNorm(Block):
    """As BERT's."""

    def forward(self, x):
        return self.norm(x + self.multiplier * self.layer(x.tanh()))


class Gated(Block):
    """It ends in a layer with one output, as Qwen2-MoE's does."""

    def __init__(self, width, multiplier):
        super().__init__(width, multiplier)
        self.gate = nn.Linear(width, 1, bias=False)
        self.gate.weight.data *= self.m**-0.5

    def forward(self, x):
        return x + self.multiplier * self.layer(self.norm(x).tanh()) * self.gate(x).sigmoid()


class Enlarged(Block):
    """The input is sqrt(m) times as large, and the matrix starts and moves so much less."""

    def __init__(self, width, multiplier):
        super().__init__(width, multiplier)
        self.layer.weight.data *= self.m**-0.5

    def forward(self, x):
        return x + self.multiplier * self.layer(self.norm(x).tanh() * self.m**0.5)


class WithExtra(Block):
    """Only the first block has it, as only DeepSeek's first have a dense MLP."""

    def __init__(self, width, multiplier, own):
        super().__init__(width, multiplier)
        self.own, self.extra = own, nn.Linear(width, width, bias=False)

    def forward(self, x):
        return super().forward(x + self.own * self.extra(x.tanh()))


class Net(nn.Module):
    def __init__(self, width, depth, block, first, power):
        super().__init__()
        self.m, self.ratio = width / BASE_WIDTH, depth / BASE_DEPTH
        kinds = [first or block, *[block] * (depth - 1)]
        self.stem = nn.Linear(FEATURES, width)
        self.blocks = nn.Sequential(*(kind(width, self.ratio**power / 2) for kind in kinds))
        self.head = nn.Linear(width, CLASSES, bias=False)
        self.head.weight.data *= self.m**0.5

    def forward(self, x):
        h = self.blocks(self.stem(x))
        return self.head(F.rms_norm(h, h.shape[-1:]) / self.m)


def optimizer(net):
    def lr(name, tensor):
        is_on_stream = name.endswith("norm.weight") and isinstance(net.blocks[0], PostNorm)
        is_hidden = name.startswith("blocks") and tensor.ndim > 1
        power = 1.5 if isinstance(net.blocks[0], Enlarged) else 1
        return 3e-3 / (net.ratio if is_on_stream else net.m**power if is_hidden else 1)

    return torch.optim.Adam({"params": [p], "lr": lr(n, p)} for n, p in net.named_parameters())


def check_along(sizes, build):
    return check(
        {key: partial(build, *size) for key, size in sizes.items()},
        batches(),
        optimizer=optimizer,
        loss=F.cross_entropy,
        axis="depth" if sizes is DEEPER else "width",
        steps=2,
        progress=False,
    )


FORMS = {
    "a norm after the branch": (DEEPER, NormAfter, None),
    "a norm after a mixture": (DEEPER, NormAfterMixture, None),
    "a norm on the stream": (DEEPER, PostNorm, None),
    "a gate at the end": (WIDER_TOO, Gated, None),
    "a multiplier on an input": (WIDER_TOO, Enlarged, None),
    "a first block's own layer": (WIDER_TOO, Block, lambda w, k: WithExtra(w, k, own=k)),
    "the same, left unscaled": (DEEPER, Block, partial(WithExtra, own=1)),
}


@pytest.mark.parametrize("form", FORMS)
def test_scaled_branches_pass_and_unscaled_ones_are_named(form):
    sizes, block, first = FORMS[form]
    right, wrong = (
        check_along(sizes, partial(Net, block=block, first=first, power=power)) for power in (-1, 0)
    )
    assert right.verdict == "pass", str(right)
    assert [own.kind for own in wrong.findings] == ["residual-branches-unscaled"], str(wrong)


def test_large_branches_that_make_shallow_models_lag_are_no_fault():
    def build(width, depth):
        net = Net(width, depth, NormAfterMixture, None, power=-1)
        for block in net.blocks:
            block.multiplier *= 2
        return net

    report = check_along(DEEPER, build)
    assert (report.verdict, report.findings[0].kind) == ("inconclusive", "grows-slightly")
