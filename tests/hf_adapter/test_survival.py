"""A scaled transformers model on its way into a real run."""

import copy

import pytest
import torch
from torch.testing import assert_close

pytest.importorskip("transformers")

from hf_configs import random_batch, small_builder

from mupcheck.parametrization import Parametrization


def checkpointed(model):
    getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    return model


def compiled(model):
    return torch.compile(model, backend="eager", fullgraph=True)


@pytest.mark.parametrize("transform", [checkpointed, compiled])
def test_a_wrapped_copy_trains_the_same(transform):
    build = small_builder("llama", fixed="head_count", depth=1)
    mup, batch = Parametrization(build, 32), random_batch(build)
    model, logits = mup.model(128), []
    for own in (transform(copy.deepcopy(model)), model):
        optimizer = mup.optimizer(own, "sgd", lr=0.1)
        own(**batch).loss.backward()
        optimizer.step()
        logits.append(own(**batch).logits)
    assert_close(*logits)


@pytest.mark.parametrize("kind", ["llama", "qwen3", "gpt2"])
def test_a_model_built_on_the_meta_device_ends_up_like_any_other(kind):
    build = small_builder(kind, fixed="head_count")
    mup, batch = Parametrization(build, 32), random_batch(build)
    with torch.device("meta"):
        model = mup.model(128)
    model.to_empty(device="cpu").init_weights()
    mup.rescale_init(model)

    usual = mup.model(128)
    for (name, tensor), other in zip(model.named_parameters(), usual.parameters(), strict=True):
        assert tensor.norm().item() == pytest.approx(other.norm().item(), rel=0.1), name
    model.load_state_dict(usual.state_dict())
    assert_close(model.eval()(**batch).logits, usual.eval()(**batch).logits)
