from functools import partial

import pytest
import torch
import unusual_models as zoo
from torch import nn
from torch.testing import assert_close

from mupcheck.parametrization import Parametrization


class Block(nn.Module):
    def __init__(self, width, depth):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.left = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width))
        self.right = nn.Linear(width, width)
        nn.init.normal_(self.right.weight, std=0.1 / depth**0.5)  # As GPT-2 does.

    def forward(self, x):
        normed = self.norm(x)
        return self.left(normed) + 0.5 * self.right(normed) + x


def stack(width, depth, block=Block):
    blocks = (block(width, depth) for _ in range(depth))
    return nn.Sequential(nn.Linear(4, width), nn.Sequential(*blocks), nn.Linear(width, 2))


def flat(width, depth):
    first, blocks, last = stack(width, depth)
    return nn.Sequential(first, *blocks, last)


@pytest.mark.parametrize(("scheme", "alpha"), [("depth_mup", 0.5), ("completep", 1.0)])
def test_blocks_follow_the_table_and_nothing_else_changes(scheme, alpha):
    mup = Parametrization(stack, 32, scheme, base_depth=2)
    block, x = mup.model(64, 8)[1][7], torch.randn(3, 64)
    normed = block.norm(x)
    branches = block.left.forward(normed) + 0.5 * block.right.forward(normed)  # Skips the hooks.
    assert_close(block(x), x + 4**-alpha * branches)
    # The model's own 1/sqrt(depth) is held at the base depth, or depth would count twice.
    assert block.right.weight.std().item() == pytest.approx(0.1 / 2**0.5 / 2**0.5, rel=0.05)

    adam, sgd = (mup.explain(64, name, 8).set_index("name") for name in ("adamw", "sgd"))
    assert adam.lr["1.7.right.weight"] == pytest.approx(4 ** (alpha - 1) / 2)
    assert adam.lr["1.7.norm.weight"] == pytest.approx(4 ** (alpha - 1))
    assert adam.eps["1.7.right.weight"] == pytest.approx(4**-alpha / 2)
    assert sgd.lr["1.7.right.weight"] == pytest.approx(4 ** (2 * alpha - 1))
    assert (adam.lr["0.weight"], adam.eps["2.weight"]) == (1, 1 / 2)


def test_plain_mup_leaves_depth_to_the_model():
    block = Parametrization(stack, 64, base_depth=2).model(64, 8)[1][0]
    assert block.right.weight.std().item() == pytest.approx(0.1 / 8**0.5, rel=0.05)
    assert torch.equal(block.right(torch.ones(64)), block.right.forward(torch.ones(64)))


def branches(build, **options):
    table = Parametrization(build, 16, "completep", base_depth=1, **options).explain(16, depth=2)
    return list(table.name[table.role == "residual"])


@pytest.mark.parametrize("norm_first", [True, False])
def test_branches_are_found_before_and_after_the_norm(norm_first):
    found = branches(partial(zoo.TorchEncoder, norm_first=norm_first))
    assert found == [f"layers.{i}.{name}" for i in "01" for name in ("self_attn", "linear2")]


@pytest.mark.parametrize(("norm_first", "rate"), [(True, 1), (False, 1 / 4)])
def test_a_norm_on_the_stream_itself_has_no_multiplier_to_slow_it(norm_first, rate):
    build = partial(zoo.TorchEncoder, norm_first=norm_first)
    table = Parametrization(build, 16, "completep", base_depth=1).explain(16, depth=4)
    norms = table.name.str.contains("norm")
    assert list(table.lr[norms]) == [rate] * 16
    assert set(table.lr[~norms].dropna()) == {1}


def test_the_head_of_a_flat_stack_keeps_its_rule_as_its_name_moves():
    mup = Parametrization(flat, 16, "depth_mup", base_depth=1)
    table = mup.explain(32, depth=4).set_index("name")
    assert (table.role["5.weight"], table.lr["5.weight"]) == ("readout", 1)
    assert table["std"]["5.weight"] == pytest.approx(48**-0.5)


class Gated(Block):
    def forward(self, x):
        return torch.addcmul(x, self.left(x), self.right(x).sigmoid())


def test_branches_that_cannot_be_found_must_be_named():
    build = partial(stack, block=Gated)
    with pytest.raises(ValueError, match=r"no residual branch in \*.*residual="):
        branches(build)
    assert branches(build, residual="*.left*") == ["1.0.left", "1.1.left"]
