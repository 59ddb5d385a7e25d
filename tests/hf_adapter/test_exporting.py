import pytest
import torch
from torch.testing import assert_close

pytest.importorskip("transformers")

from hf_configs import ARCHITECTURES, random_batch, small_builder
from transformers import AutoModelForCausalLM

from mupcheck.hf_adapter import export
from mupcheck.parametrization import Parametrization


def trained(kind, scheme="mup"):
    """Three times the base width and a half more than the base depth: no factor is a round one."""
    build = small_builder(kind, fixed="head_count")
    mup = Parametrization(build, 32, scheme, base_depth=2)
    model, batch = mup.model(96, 3), random_batch(build)
    optimizer = mup.optimizer(model, "adamw", lr=0.01)
    for _ in range(2):
        model(**batch).loss.backward()
        optimizer.step()
    return mup, model.eval(), batch


@pytest.mark.parametrize(
    ("kind", "scheme"),
    [("llama", "mup"), ("gpt2", "ntk"), *((k, "completep") for k in ARCHITECTURES)],
)
def test_plain_from_pretrained_gives_the_same_logits(kind, scheme, tmp_path):
    _, model, batch = trained(kind, scheme)
    expected = model(**batch).logits
    export(model, tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    assert_close(loaded(**batch).logits, expected, rtol=0, atol=1e-5)
    assert loaded.num_parameters() == model.num_parameters()
    assert torch.equal(model(**batch).logits, expected)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_the_tuned_multipliers_are_exported_too(kind, tmp_path):
    build = small_builder(kind)
    tuned = {"embedding_multiplier": 6.0, "output_multiplier": 3.0, "attention_multiplier": 20.0}
    model, batch = Parametrization(build, 32, **tuned).model(64).eval(), random_batch(build)
    export(model, tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    assert_close(loaded(**batch).logits, model(**batch).logits, rtol=0, atol=1e-5)
    assert loaded.num_parameters() == model.num_parameters()


def test_a_checkpoint_that_is_not_exported_needs_attach(tmp_path):
    mup, model, batch = trained("llama")
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"mup\.attach\(from_pretrained"):
        AutoModelForCausalLM.from_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, transformers_weights=None)
    expected = model(**batch).logits
    assert not torch.allclose(loaded(**batch).logits, expected, atol=0.01)
    assert_close(mup.attach(loaded, 96, 3)(**batch).logits, expected)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_attach_takes_folded_multipliers_out_of_the_weights(kind, tmp_path):
    mup, model, batch = trained(kind, "completep")
    export(model, tmp_path)
    again = mup.attach(type(model).from_pretrained(tmp_path), 96, 3)
    assert_close(dict(again.named_parameters()), dict(model.named_parameters()))
    assert_close(again(**batch).logits, model(**batch).logits)


def test_untying_keeps_the_hidden_states_too(tmp_path):
    _, model, batch = trained("gpt2")
    export(torch.compile(model), tmp_path, untie=True)
    loaded = type(model).from_pretrained(tmp_path)
    assert_close(loaded(**batch).logits, model(**batch).logits)
    assert_close(*(own.transformer(batch["input_ids"])[0] for own in (loaded, model)))


def test_a_tied_embedding_with_a_multiplier_of_its_own_must_be_untied(tmp_path):
    _, model, batch = trained("gemma2")
    with pytest.raises(ValueError, match="Try untie=True"):
        export(model, tmp_path)
    export(model, tmp_path, untie=True)
    loaded = type(model).from_pretrained(tmp_path)
    assert_close(loaded(**batch).logits, model(**batch).logits, rtol=0, atol=1e-5)


def test_what_cannot_be_folded_is_refused_and_nothing_is_written(tmp_path):
    _, model, _ = trained("llama")
    model.model.norm.register_forward_hook(lambda module, args, output: output.tanh())
    with pytest.raises(
        ValueError, match=r"Cannot export: a plain model gives other logits.*attach"
    ):
        export(model, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_saved_model_is_never_overwritten_and_a_plain_one_is_refused(tmp_path):
    _, model, _ = trained("llama")
    model.save_pretrained(tmp_path)
    with pytest.raises(FileExistsError):
        export(model, tmp_path)
    with pytest.raises(ValueError, match="that a Parametrization built"):
        export(type(model)(model.config), tmp_path / "out")
