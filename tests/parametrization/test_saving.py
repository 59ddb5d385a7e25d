"""Weights that leave a scaled model are the same function elsewhere, or are refused there."""

import copy
import io
from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
import unusual_models as zoo
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from mupcheck.models import gpt
from mupcheck.parametrization import Parametrization, fold_multipliers, move_multiplier

REMEDY = "scaled model.*fold_multipliers"
GPT = partial(gpt.build, vocabulary=zoo.VOCABULARY, heads=2, bias=True)


@pytest.fixture(scope="module")
def mup():
    return Parametrization(GPT, 16, "depth_mup", base_depth=1, embedding_multiplier=3.0)


def through_torch(value, **options):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


def through_safetensors(state):
    safetensors = pytest.importorskip("safetensors.torch")
    return safetensors.load(safetensors.save(state))


def train(model, optimizer, steps=2):
    for _ in range(steps):
        optimizer.zero_grad()
        zoo.token_loss(model(zoo.tokens()), zoo.tokens(seed=1)).backward()
        optimizer.step()
    return model(zoo.tokens())


@pytest.mark.parametrize("through", [through_torch, through_safetensors])
def test_a_plain_model_refuses_saved_weights_and_a_scaled_one_resumes_exactly(mup, through):
    model, resumed = mup.model(48, 2), mup.model(48, 2)
    optimizer, other = (mup.optimizer(own, lr=0.01) for own in (model, resumed))
    train(model, optimizer)
    state = through(model.state_dict())
    with pytest.raises(RuntimeError, match=REMEDY):
        GPT(48, 2).load_state_dict(state)
    assert "fold_multipliers" in GPT(48, 2).load_state_dict(state, strict=False).unexpected_keys[0]
    resumed.load_state_dict(state)
    other.load_state_dict(through_torch(optimizer.state_dict()))
    assert torch.equal(train(resumed, other), train(model, optimizer))


@pytest.mark.parametrize(
    "wrap",
    [
        copy.deepcopy,
        partial(through_torch, weights_only=False),
        lambda model: nn.ModuleDict({"model": model}),
        partial(torch.compile, backend="eager"),
        checkpoint_wrapper,
    ],
)
def test_copies_and_wrappers_keep_the_note(mup, wrap):
    state = through_torch(wrap(mup.model(48, 2)).state_dict())
    wrap(mup.model(48, 2)).load_state_dict(state)
    with pytest.raises(RuntimeError, match=REMEDY):
        wrap(GPT(48, 2)).load_state_dict(state)


def test_a_moving_average_of_the_state_dict_keeps_the_note(mup):
    model = mup.model(48, 2)
    average = {key: torch.zeros_like(own) for key, own in model.state_dict().items()}
    for key, tensor in model.state_dict().items():
        average[key].lerp_(tensor, 0.1)
    model.load_state_dict(average)
    with pytest.raises(RuntimeError, match=REMEDY):
        GPT(48, 2).load_state_dict(through_torch(average))


def test_other_multipliers_are_refused_even_by_a_lenient_load(mup):
    state = through_torch(mup.model(48, 2).state_dict())
    with pytest.raises(RuntimeError, match="trained with other multipliers"):
        mup.tuned(output_multiplier=2.0).model(48, 2).load_state_dict(state, strict=False)


def test_a_model_with_no_multiplier_saves_a_plain_state_dict():
    zoo.mlp(16).load_state_dict(through_torch(Parametrization(zoo.mlp, 16).model(16).state_dict()))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_resumes_with_the_note_or_without(mup, tmp_path):
    model = mup.model(48, 2)
    dcp.save(get_model_state_dict(model), checkpoint_id=tmp_path / "noted")
    dcp.save(dict(model.named_parameters()), checkpoint_id=tmp_path / "bare")
    with pytest.raises(dcp.CheckpointException, match="allow_partial_load=True"):
        dcp.load(get_model_state_dict(model), checkpoint_id=tmp_path / "bare")
    for name in ("noted", "bare"):
        state = get_model_state_dict(resumed := mup.model(48, 2))
        planner = dcp.DefaultLoadPlanner(allow_partial_load=name == "bare")
        dcp.load(state, checkpoint_id=tmp_path / name, planner=planner)
        set_model_state_dict(resumed, state)
        assert torch.equal(resumed(zoo.tokens()), model(zoo.tokens()))
    dcp_to_torch_save(tmp_path / "noted", tmp_path / "model.pt")
    with pytest.raises(RuntimeError, match=REMEDY):
        GPT(48, 2).load_state_dict(torch.load(tmp_path / "model.pt"))


class OddBlock(nn.Module):
    """No layer has a usual name."""

    def __init__(self, width):
        super().__init__()
        self.head_dim = width // 2
        self.c, self.b, self.a, self.z = (nn.Linear(width, width) for _ in range(4))

    def forward(self, x):
        heads = (own(x).unflatten(-1, (2, -1)).transpose(1, 2) for own in (self.a, self.b, self.c))
        return self.z(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2).tanh())


class Residual(nn.Module):
    def __init__(self, branch):
        super().__init__()
        self.branch = branch

    def forward(self, x):
        return x + self.branch(x)


def odd(width, depth):
    blocks = nn.Sequential(*(Residual(OddBlock(width)) for _ in range(depth)))
    ends = nn.Embedding(zoo.VOCABULARY, width), nn.Linear(width, zoo.VOCABULARY)
    return nn.Sequential(ends[0], blocks, ends[1])


@pytest.mark.parametrize("build", [GPT, partial(GPT, tied=True), odd, zoo.TorchEncoder])
def test_any_model_folds_into_a_plain_one_and_back(build):
    size = (48,) if build is zoo.TorchEncoder else (48, 3)
    depth = {"scheme": "completep", "base_depth": 2} if size[1:] else {}
    mup = Parametrization(build, 16, attention_multiplier=5.0, **depth)
    model = mup.model(*size).eval()
    train(model, mup.optimizer(model, lr=0.01))
    folded = fold_multipliers(model, partial(build, *size), zoo.tokens())
    plain = build(*size).eval()
    plain.load_state_dict(through_torch(folded.state_dict()))
    assert_close(plain(zoo.tokens(seed=5)), model(zoo.tokens(seed=5)), rtol=1e-4, atol=1e-5)
    assert_close(mup.attach(folded, *size).state_dict(), model.state_dict())


class TF32(TorchDispatchMode):
    """Keeps 10 bits of each factor of a product."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
            args = [own.half().float() for own in args]
        return func(*args, **(kwargs or {}))


def test_folding_allows_for_rounded_products_but_not_for_another_function(mup):
    model = mup.model(48, 2)
    with TF32():
        plain = fold_multipliers(model, partial(GPT, 48, 2), zoo.tokens())
    assert_close(plain(zoo.tokens()), model(zoo.tokens()))
    model.register_forward_hook(lambda module, args, output: 1.05 * output)
    with TF32(), pytest.raises(ValueError, match="other logits"):
        fold_multipliers(model, partial(GPT, 48, 2), zoo.tokens())


class Fused(nn.Module):
    def __init__(self, width, tied=False):
        super().__init__()
        self.embed, self.norm = nn.Embedding(zoo.VOCABULARY, width), nn.LayerNorm(width)
        self.head = nn.Linear(width, zoo.VOCABULARY, bias=False)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, tokens, fused=False):
        hidden = self.norm(self.embed(tokens))
        return F.linear(hidden, self.head.weight) if fused else self.head(hidden)


@pytest.mark.parametrize(("tied", "width"), [(False, 48), (True, 80)])
@pytest.mark.parametrize("wrap", [copy.deepcopy, partial(torch.compile, backend="eager")])
def test_a_loss_that_skips_the_head_is_refused_until_the_multiplier_moves(tied, width, wrap):
    mup = Parametrization(partial(Fused, tied=tied), 16)
    model = wrap(mup.model(width))
    optimizer = mup.optimizer(model, lr=0.01)
    with pytest.raises(RuntimeError, match=r'move_multiplier\(model, "head"'):
        train(partial(model, fused=True), optimizer, steps=1)
    expected = train(model, optimizer)
    model = getattr(model, "_orig_mod", model)
    move_multiplier(model, "head", "norm")
    assert torch.equal(model(zoo.tokens()), expected)
    assert torch.equal(train(partial(model, fused=True), optimizer), model(zoo.tokens()))


def test_a_checkpointed_head_compiles_whole_and_its_code_is_shared():
    mup = Parametrization(Fused, 16)
    forward = partial(checkpoint, use_reentrant=False)
    compiled = torch.compile(lambda own, x: forward(own, x), backend="eager", fullgraph=True)
    for model in (mup.model(32), mup.model(32)):
        found = train(partial(compiled, model), mup.optimizer(model, lr=0.01))
        assert_close(found, model(zoo.tokens()))


def test_a_trial_pass_through_the_head_does_not_hide_a_fused_loss():
    mup = Parametrization(Fused, 16)
    model = mup.model(176)  # No other test compiles a head of this size.
    model(zoo.tokens())
    with pytest.raises(RuntimeError, match="was not called"):
        train(partial(model, fused=True), mup.optimizer(model, lr=0.01))
