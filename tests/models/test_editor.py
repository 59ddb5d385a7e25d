import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Categorical, kl_divergence
from torch.testing import assert_close

from mupcheck.models import editor, gpt, text

TOKENS, TARGETS = text(8).batch(0, 3)


@pytest.fixture
def target():
    torch.manual_seed(0)
    return editor.Frozen(gpt.build(16, 2))


def test_edits_are_added_to_each_blocks_output_and_measured_against_it(target):
    model, frozen = editor.build(32, target=target), target.model
    memory, hidden, norms = model.reader(TOKENS[:, :4]), frozen.embed(TOKENS[:, 4:]), []
    for block, writer in zip(frozen.blocks, model.writers, strict=True):
        hidden = block(hidden)
        edit = writer(hidden, memory)
        norms.append(edit.norm(dim=-1) / hidden.norm(dim=-1))
        hidden = hidden + edit
    output = model(TOKENS)
    assert_close(output["logits"], frozen.head(frozen.norm(hidden)))
    assert_close(output["edits"], torch.stack(norms, 1))
    assert not any(module._forward_hooks for module in model.modules())


def test_the_editor_reads_the_first_text_and_cannot_see_ahead_in_the_second(target):
    model = editor.build(32, target=target)

    def moved(position):
        changed = TOKENS.index_fill(1, torch.tensor([position]), 7)
        difference = model(changed)["logits"] - model(TOKENS)["logits"]
        return (difference.abs().amax((0, 2)) > 1e-6).tolist()

    assert moved(1) == [True] * 4
    assert moved(6) == [False, False, True, True]


def test_only_the_editor_trains_and_only_it_grows(target):
    narrow, wide = (editor.build(width, target=target).train() for width in (16, 64))
    loss = editor.EditorLoss(0.1)
    inputs, prepared = loss.prepare((TOKENS, TARGETS))
    loss(wide(inputs), prepared).backward()
    for (name, big), small in zip(wide.named_parameters(), narrow.parameters(), strict=True):
        is_target = name.startswith("target.")
        assert (big.grad is None) == is_target == (big.shape == small.shape)
    assert not wide.target.training


@pytest.mark.parametrize("uses_teacher", [False, True])
def test_the_loss_and_its_metrics(uses_teacher, target):
    logits = torch.randn(3, 4, 256)
    edits = torch.tensor([[0.8, 0.0, 0.0, 0.0], [0.4, 0.36, 0.04, 0.0]]).expand(3, 2, 4)
    fit = entropy = F.cross_entropy(logits.flatten(0, 1), TARGETS[:, 4:].flatten())
    if uses_teacher:
        having_read_both = Categorical(logits=target.model(TOKENS)[:, 4:])
        fit = kl_divergence(having_read_both, Categorical(logits=logits)).mean()
    loss = editor.EditorLoss(0.5, target.model if uses_teacher else None)
    output, prepared = {"logits": logits, "edits": edits}, loss.prepare((TOKENS, TARGETS))[1]
    assert_close(loss(output, prepared), fit + 0.5 * 0.2)
    expected = {"l0": torch.tensor(3 / 8), "l1": torch.tensor(0.2), "edits": edits[0]}
    assert_close(loss.metrics(output, prepared), expected | {"cross_entropy": entropy})


def test_a_transformers_model_can_be_the_target():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_embd=8, n_head=2, n_layer=3, vocab_size=256, n_positions=8)
    target = editor.Frozen(transformers.GPT2LMHeadModel(config))
    assert target.layers == [f"transformer.h.{index}" for index in range(3)]
    model = editor.build(16, target=target)
    plain = target.model(TOKENS[:, 4:]).logits
    assert not torch.allclose(model(TOKENS)["logits"], plain, atol=1e-3)
    for writer in model.writers:
        nn.init.zeros_(writer.edit.weight)
    assert_close(model(TOKENS)["logits"], plain)


def test_layers_are_chosen_by_pattern(target):
    assert editor.Frozen(target.model, "blocks.*.mlp").layers == ["blocks.0.mlp", "blocks.1.mlp"]
    with pytest.raises(ValueError, match="No module of the target matches"):
        editor.Frozen(target.model, "layers.*")
    with pytest.raises(ValueError, match="gives no hidden states"):
        editor.Frozen(target.model, "blocks")
