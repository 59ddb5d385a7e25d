"""Weights and targets that release c1c8e64 saved still load, and mean the same."""

import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from mupcheck.models import mlp
from mupcheck.parametrization import Parametrization
from mupcheck.transfer import build_target


@pytest.fixture
def stored(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("weights.zip"), tmp_path)
    return tmp_path


def test_a_state_dict_loads_before_attach_or_after(stored):
    saved, build = torch.load(stored / "checkpoint.pt"), partial(mlp.build, features=8, outputs=4)
    mup = Parametrization(build, 16)
    scaled, plain = mup.model(64), build(64)
    for model in (scaled, plain):
        model.load_state_dict(saved["state"])
    for model in (scaled, mup.attach(plain, 64)):
        assert_close(model(saved["inputs"]), saved["outputs"])


def test_a_pickled_model_keeps_its_multipliers(stored):
    saved = torch.load(stored / "pickled.pt", weights_only=False)
    assert_close(saved["model"](saved["inputs"]), saved["outputs"])


def test_a_target_is_built_with_the_numbers_in_its_file(stored):
    model, optimizer = build_target(stored / "target.json")
    hidden, head = torch.ones(512), model.head
    assert_close(head(hidden), 0.030423364584647283 * head.weight @ hidden + head.bias)
    assert head.weight.square().mean().sqrt().item() == pytest.approx(0.112155, rel=1e-4)
    assert optimizer.param_groups[0]["lr"] == 0.24784140366953764


def test_a_trainer_resumes_to_where_its_run_ended(stored):
    transformers = pytest.importorskip("transformers")
    from trainers import arguments

    from mupcheck.hf_adapter import MupTrainer, builder

    sizes = {"hidden_size": 8, "intermediate_size": 8, "vocab_size": 32, "num_hidden_layers": 1}
    mup = Parametrization(builder(transformers.LlamaConfig(**sizes, num_attention_heads=2)), 8)
    end = torch.load(stored / "trainer_at_step_4.pt")
    data = [{"input_ids": row, "labels": row} for row in end["rows"]]
    args = arguments(stored / "run", max_steps=4, learning_rate=1e-2)
    trainer = MupTrainer(mup.model(24), args, train_dataset=data, parametrization=mup)
    trainer.train(str(stored / "trainer"))
    assert_close(trainer.model.eval()(end["rows"][:2]).logits, end["logits"])
