"""A failure on one rank ends all ranks with its message."""

import os
import subprocess
from subprocess import PIPE

import engine_cases as cases
import pytest
import torch.distributed as dist
from ranks import Ranks, free_port

from mupcheck.coord_check import DDPEngine, FSDPEngine, check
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


def test_an_unknown_engine_is_refused():
    with pytest.raises(ValueError, match="ddp, deepspeed, fsdp, torch"):
        cases.record("zero")


SRUN = {"SLURM_PROCID": "1", "SLURM_NTASKS": "4", "SLURM_LOCALID": "1"}


@pytest.mark.parametrize(
    ("variables", "place"),
    [
        (SRUN, (1, 4)),
        (SRUN | {"SLURM_STEP_NUM_TASKS": "2", "ENVIRONMENT": "BATCH"}, (1, 2)),
        (SRUN | {"SLURM_PROCID": "0", "ENVIRONMENT": "BATCH"}, (0, 1)),
        (SRUN | {"RANK": "5", "WORLD_SIZE": "8"}, (5, 8)),
        (SRUN | {"OMPI_COMM_WORLD_RANK": "2", "OMPI_COMM_WORLD_SIZE": "3"}, (2, 3)),
        ({"PMI_RANK": "1", "PMI_SIZE": "2"}, (1, 2)),
    ],
)
def test_the_innermost_launcher_gives_the_rank(monkeypatch, variables, place):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    engine = DDPEngine("cpu")
    assert (engine.rank, engine.world_size) == place


@pytest.mark.parametrize(
    ("exported", "size"), [({}, 1), ({"LORA_RANK": 8}, 1), ({"RANK": 0, "WORLD_SIZE": 2}, 2)]
)
def test_the_shell_of_a_step_has_only_the_ranks_that_it_launches(monkeypatch, exported, size):
    with subprocess.Popen(["sh", "-s"], stdin=PIPE, stdout=PIPE, bufsize=0) as shell:
        shell.stdin.write(b"echo\n")
        shell.stdout.readline()  # Popen may return before the kernel shows its command line.
        step = SRUN | {"SLURM_PTY_PORT": 1, "SLURM_TASK_PID": shell.pid}
        for name, value in (step | exported).items():
            monkeypatch.setenv(name, str(value))
        assert DDPEngine("cpu").world_size == size


def test_tasks_that_cannot_meet_do_not_check_alone(monkeypatch):
    for name, value in (SRUN | {"MASTER_ADDR": ""}).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match="rank 1 of 4, but without MASTER_ADDR"):
        cases.record(DDPEngine("cpu"))


def twice_as_tasks_of_srun(port):
    rank = os.environ.pop("RANK")
    dist.destroy_process_group()
    os.environ.update(SLURM_PROCID=rank, SLURM_STEP_NUM_TASKS="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    engines = FSDPEngine(), FSDPEngine()
    rows = [cases.record(engine, "mlp") for engine in engines]
    return engines[1].world_size, dist.is_initialized(), rows[1]


@pytest.fixture(scope="module")
def tasks():
    """Two ranks with no group, as srun starts them, and what two checks gave there."""
    ranks = Ranks()  # This pair is of no use afterwards.
    try:
        yield ranks, ranks(twice_as_tasks_of_srun, free_port())
    finally:
        ranks.close()


def test_tasks_of_srun_check_together_and_part_again(tasks):
    for size, is_joined, rows in tasks[1]:
        assert (size, is_joined) == (2, False)
        assert cases.worst_error(rows, cases.plain_record("mlp")) < 1e-4


def test_a_rank_that_waits_in_a_collective_gets_the_message(tasks):
    waiting, failing = tasks[0](fail_in_the_middle_of_a_step)
    assert waiting[0] == "Rank 1 failed. KeyError: 'only here'"
    assert failing[0] == "'only here'"
    assert waiting[1] == failing[1] == f"The ranks are no longer connected. {waiting[0]}"
