"""A failure on one rank ends all ranks with its message."""

import engine_cases as cases
import pytest
import torch.distributed as dist
from ranks import Ranks

from mupcheck.coord_check import DDPEngine, check
from mupcheck.models.losses import cross_entropy


def uneven_batch_then_gather():
    with pytest.raises(ValueError, match="multiple of 6"):
        cases.record(DDPEngine(accumulation=3))
    engine = DDPEngine()
    with engine.session():
        return engine.gather(engine.rank)


def test_bad_input_on_every_rank_leaves_the_ranks_connected(two_ranks):
    assert two_ranks(uneven_batch_then_gather) == [[0, 1], [0, 1]]


def fail_in_the_middle_of_a_step():
    def loss(output, target):
        if dist.get_rank() == 1:
            raise KeyError("only here")
        return cross_entropy(output, target)

    messages = []
    for _ in range(2):
        with pytest.raises((KeyError, ChildProcessError)) as error:
            check(
                cases.scaled("lean").models([16]),
                cases.data_for("mlp"),
                optimizer=cases.leaving_out(None, 0.01),
                loss=loss,
                engine="fsdp",
                progress=False,
            )
        messages.append(str(error.value))
    return messages


def test_a_rank_that_waits_in_a_collective_gets_the_message():
    ranks = Ranks()  # This pair is of no use afterwards.
    try:
        waiting, failing = ranks(fail_in_the_middle_of_a_step)
    finally:
        ranks.close()
    assert waiting[0] == "Rank 1 failed. KeyError: 'only here'"
    assert failing[0] == "'only here'"
    assert waiting[1] == failing[1] == f"The ranks are no longer connected. {waiting[0]}"


def test_an_unknown_engine_is_refused():
    with pytest.raises(ValueError, match="ddp, deepspeed, fsdp, torch"):
        cases.record("zero")
