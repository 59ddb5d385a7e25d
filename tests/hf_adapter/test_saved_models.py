"""What a MupTrainer writes is the model that it trained."""

import pytest
import torch
from torch.testing import assert_close

pytest.importorskip("transformers")

from trainers import ROWS, arguments, mup
from transformers import AutoModelForCausalLM, Trainer, set_seed

from mupcheck.hf_adapter import MupTrainer, check_trainer, export

TOKENS = ROWS[0]["input_ids"][None]


def trainer(folder, **settings):
    set_seed(0)
    args = arguments(folder, **{"max_steps": 4} | settings)
    return MupTrainer(mup().model(96), args, train_dataset=ROWS, parametrization=mup())


def logits(model):
    return getattr(model, "_original_forward", model.eval())(TOKENS).logits


@pytest.mark.parametrize("bf16", [False, True])
def test_the_saved_model_and_the_exported_one_are_the_trained_function(bf16, tmp_path):
    (own := trainer(tmp_path / "saved", bf16=bf16)).train()
    own.save_model()
    export(own.model, tmp_path / "exported")
    for name in ("saved", "exported"):
        plain = AutoModelForCausalLM.from_pretrained(tmp_path / name)
        assert_close(logits(plain), logits(own.model))
        assert_close(logits(mup().attach(plain, 96)), logits(own.model))


def test_a_checkpoint_resumes_exactly_and_a_plain_model_refuses_it(tmp_path):
    (whole := trainer(tmp_path, save_strategy="steps", save_steps=2)).train()
    (resumed := trainer(tmp_path)).train(str(tmp_path / "checkpoint-2"))
    assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)
    with pytest.raises(ValueError, match="need mupcheck's multipliers"):
        AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-2")

    whole.save_model()
    whole.save_state()
    with pytest.raises(ValueError, match="folded into the weights"):
        trainer(tmp_path).train(str(tmp_path))


def test_a_model_that_cannot_be_folded_is_still_saved(tmp_path):
    own = trainer(tmp_path)
    own.model.model.norm.register_forward_hook(lambda module, args, output: output.tanh())
    with pytest.warns(UserWarning, match="without folding"):
        own.save_model()
    with pytest.raises(ValueError, match="need mupcheck's multipliers"):
        AutoModelForCausalLM.from_pretrained(tmp_path)
    plain = AutoModelForCausalLM.from_pretrained(tmp_path, transformers_weights=None)
    assert torch.equal(plain.lm_head.weight, own.model.lm_head.weight)


def test_with_liger_the_hidden_states_carry_the_multiplier(tmp_path):
    own = trainer(tmp_path, use_liger_kernel=True)
    expected = logits(own.model)
    own.create_optimizer()
    # All that Liger's forward takes from the model; its kernel needs a GPU.
    hidden, weight = own.model.model(TOKENS).last_hidden_state, own.model.lm_head.weight
    assert_close(hidden @ weight.T, expected)
    assert_close(logits(own.model), expected)

    plain = Trainer(mup().model(96), own.args, train_dataset=ROWS)
    with pytest.raises(ValueError, match="Liger's fused loss does not call the head"):
        check_trainer(plain, mup().models([64, 128, 256]), progress=False)
