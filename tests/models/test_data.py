from itertools import islice

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from mupcheck.models import images, text, vectors
from mupcheck.models.data import Examples, Tokens


@pytest.mark.parametrize("source", [text, vectors, images])
def test_a_batch_depends_on_its_step_split_and_seed_alone(source):
    state = torch.get_rng_state()
    in_order = list(islice(source().batches(4), 4))
    assert_close(next(source().batches(4, start=3)), in_order[3])
    assert torch.equal(state, torch.get_rng_state())

    reseeded = source()
    reseeded.seed = 1
    for other in (in_order[1], source().batch(0, 4, "validation"), reseeded.batch(0, 4)):
        assert not torch.equal(other[0], in_order[0][0])


def test_targets_are_the_next_tokens_and_the_last_tenth_is_held_out():
    data = Tokens(np.arange(100), context=4, vocabulary=100)
    for split, expected in [("train", range(90)), ("validation", range(90, 100))]:
        inputs, targets = data.batch(0, 2000, split)
        assert torch.equal(targets, inputs + 1)
        assert torch.cat([inputs, targets]).unique().tolist() == list(expected)


def test_examples_are_split_without_overlap():
    data = Examples([(row, -row) for row in range(50)])
    train, held_out = data.batch(0, 45)[0].tolist(), data.batch(0, 5, "validation")[0].tolist()
    assert sorted(train + held_out) == list(range(50))
    assert sorted(held_out) != list(range(45, 50))


def test_text_is_english():
    inputs, _ = text(context=2000).batch(0, 1)
    assert b" the " in bytes(inputs[0].tolist())


def test_too_little_data_is_refused():
    with pytest.raises(ValueError, match="9 train tokens"):
        Tokens(np.arange(10), context=9)
    with pytest.raises(ValueError, match="none for the validation split"):
        Examples([(0, 0)]).batch(0, 1, "validation")
    with pytest.raises(ValueError, match="not a generator"):
        Examples(row for row in range(3))
