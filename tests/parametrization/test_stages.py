"""A pipeline stage is scaled as its part of the whole, and a model that is wrong is refused."""

import copy
import json
from functools import cache, partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import pipelining
from torch.testing import assert_close

from mupcheck.parametrization import Parametrization, apply_settings

WIDTH, DEPTH = 64, 4
TOKENS = torch.randint(32, (4, 6), generator=torch.Generator().manual_seed(0))
ADAM = {"lr": 0.01, "eps": 1e-4}


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.mlp = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.Tanh())

    def forward(self, x):
        return x + self.mlp(x)


class Net(nn.Module):
    def __init__(self, width, depth, tied=False):
        super().__init__()
        self.embed, self.head = nn.Embedding(32, width), nn.Linear(width, 32, bias=False)
        self.blocks = nn.ModuleDict({str(index): Block(width) for index in range(depth)})
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, x):
        x = self.embed(x)
        for block in self.blocks.values():
            x = block(x)
        return self.head(x)


@cache
def scaling(tied=False):
    return Parametrization(partial(Net, tied=tied), 16, "completep", base_depth=2, example=TOKENS)


def settings(tied=False):
    return json.loads(json.dumps(scaling(tied).settings(WIDTH, depth=DEPTH, **ADAM)))


def cut(model, index):
    """The first or the second half, as torch's manual splits a model."""
    setattr(model, "embed" if index else "head", nn.Identity())
    for name in ("0", "1") if index else ("2", "3"):
        del model.blocks[name]
    return model


def loss(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def pipelined_and_whole(way):
    torch.manual_seed(0)
    mup, rank = scaling(), dist.get_rank()
    whole = mup.model(WIDTH, DEPTH)
    if way == "file":
        part = cut(Net(WIDTH, DEPTH), rank)
        optimizer = apply_settings(part, settings())
        part.load_state_dict(whole.state_dict(), strict=False)
    elif way == "cut":
        part = cut(copy.deepcopy(whole), rank)
        optimizer = mup.scale_optimizer(part, torch.optim.AdamW(part.parameters(), **ADAM))
    else:
        model, points = copy.deepcopy(whole), {"blocks.2": pipelining.SplitPoint.BEGINNING}
        part = pipelining.pipeline(model, (TOKENS[:2],), split_spec=points).get_stage_module(rank)
        optimizer = torch.optim.AdamW(part.parameters(), **ADAM)
        for refused in (partial(mup.scale_optimizer, optimizer=optimizer), mup.rescale_init):
            with pytest.raises(ValueError, match="Scale the whole model before pipeline"):
                refused(part)
        mup.scale_optimizer(model, optimizer)
    stage = pipelining.PipelineStage(part, rank, 2, torch.device("cpu"))
    schedule, reference = pipelining.ScheduleGPipe(stage, 2, loss), mup.optimizer(whole, **ADAM)
    for _ in range(2):
        schedule.step(target=TOKENS) if rank else schedule.step(TOKENS)
        loss(whole(TOKENS), TOKENS).backward()
        for own in (optimizer, reference):
            own.step()
            own.zero_grad()
    for name, tensor in part.named_parameters():
        assert_close(tensor, whole.get_parameter(name))
    return len(list(part.parameters()))


@pytest.mark.parametrize("way", ["cut", "file", "traced"])
def test_two_stages_train_as_the_whole_model(two_ranks, way):
    assert two_ranks(pipelined_and_whole, way) == [9, 9]


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("index", [0, 1])
def test_a_stage_gets_the_init_and_the_note_of_the_whole(index, tied):
    torch.manual_seed(0)
    mup = scaling(tied)
    whole = mup.model(WIDTH, DEPTH)
    from_file, from_meta = cut(Net(WIDTH, DEPTH, tied), index), cut(copy.deepcopy(whole), index)
    from_meta.load_state_dict(from_file.state_dict())  # The model's own init.
    mup.rescale_init(from_meta)
    apply_settings(from_file, settings(tied))
    for stage in (from_file, from_meta):
        assert stage.state_dict().keys() <= whole.state_dict().keys()
        for name, tensor in stage.named_parameters():
            if tensor.ndim == 2:
                expected = whole.get_parameter(name).std().item()
                assert tensor.std().item() == pytest.approx(expected, rel=0.1), name


def without_biases(model):
    for block in cut(model, 0).blocks.values():
        block.mlp[1].bias = None
    return model


def without_norms(model):
    for block in model.blocks.values():
        block.mlp[0] = nn.Identity()
    return model


@pytest.mark.parametrize(
    ("spoil", "message"),
    [(without_biases, r"no blocks.\*.mlp.\*.bias"), (without_norms, "also lack one of embed")],
)
def test_a_model_that_lacks_tensors_by_mistake_is_refused(spoil, message):
    with pytest.raises(ValueError, match=message):
        scaling().optimizer(spoil(scaling().model(WIDTH, DEPTH)), **ADAM)
    with pytest.raises(ValueError, match=message):
        apply_settings(spoil(Net(WIDTH, DEPTH)), settings())


def test_a_stage_of_another_width_is_refused():
    with pytest.raises(ValueError, match=r"at width 64, embed.weight .* shape \(32, 48\)"):
        apply_settings(cut(Net(48, DEPTH), 0), settings())
