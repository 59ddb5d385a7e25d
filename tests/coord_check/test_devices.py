"""The paths that a GPU would take, on the device of second_device.py, against the CPU."""

import multiprocessing
import pickle

import engine_cases as cases
import pytest
import second_device
import torch
import torch.nn.functional as F
from small_checks import Net, adam, batches, run
from torch.testing import assert_close

from mupcheck.coord_check import TorchEngine, check, read_table, watch
from mupcheck.models.losses import cross_entropy

DEVICE = second_device.NAME


@pytest.fixture(scope="module")
def apart():
    """``apart(function)`` runs it in a process that has the device."""
    context = multiprocessing.get_context("fork")
    with context.Pool(1, second_device.install) as pool:
        yield lambda function, *args: pickle.loads(
            pool.apply_async(pickled, (function, *args)).get(240)
        )


def pickled(function, *args):
    """Or torch would hand over tensors in shared memory."""
    return pickle.dumps(function(*args))


def refusals():
    there, here = torch.ones(2, device=DEVICE), torch.ones(2)
    mistakes = [
        there.numpy,
        lambda: there + here,
        lambda: there.normal_(generator=torch.Generator()),
    ]
    for mistake in mistakes:
        with pytest.raises((RuntimeError, TypeError), match=r"CPU|cpu"):
            mistake()
    return (there + 1).cpu().tolist()


def test_the_device_refuses_what_a_gpu_does(apart):
    assert apart(refusals) == [2.0, 2.0]


def recorded_gpt():
    return cases.record(TorchEngine(DEVICE, clip=0.1))


def test_rows_are_those_of_the_cpu(apart):
    assert cases.worst_error(apart(recorded_gpt), cases.plain_record(clip=0.1)) < 1e-4


def exact_verdicts():
    """With the device as the default, which the twin's own draws must not depend on."""
    scheme, data = cases.scaled("gpt"), cases.batches("tokens")
    with torch.device(DEVICE):
        correct = check(
            scheme.models([16, 64]),
            data,
            optimizer=lambda model: scheme.optimizer(model, "adamw", lr=0.01),
            loss=cross_entropy,
            device=DEVICE,
            method="exact",
            steps=2,
        )
    faulty = run(unscaled, (32, 128), device=DEVICE, method="exact", steps=3)
    return correct.verdict, [(own.kind, own.is_tried) for own in faulty.findings]


def unscaled(width):
    model = Net(width)
    model.head.register_forward_pre_hook(lambda _, args: args[0] * model.m)
    return model


def test_the_twin(apart):
    assert apart(exact_verdicts) == ("pass", [("readout-multiplier-missing", True)])


def watched(device, folder):
    torch.manual_seed(0)
    model = Net(64).to(device)
    optimizer = adam(model)
    with watch(model, optimizer, folder, width=64):
        for x, labels in batches(3):
            F.cross_entropy(model(x.to(device)), labels.to(device)).backward()
            optimizer.step()
            optimizer.zero_grad()
    return read_table(folder), model.hidden.weight.detach().cpu()


def test_a_watched_run(apart, tmp_path):
    there, weight = apart(watched, DEVICE, tmp_path / "there")
    here, expected = watched("cpu", tmp_path / "here")
    assert cases.worst_error(there, here) < 1e-4
    assert_close(weight, expected)
