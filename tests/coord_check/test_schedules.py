"""A pass covers the schedule: what changes after the steps that are measured."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from small_checks import Net, adam, kinds, run
from torch.optim import lr_scheduler

exact = partial(run, widths=(32, 128), method="exact")


def to_floor(floor_of):
    def scheduler(optimizer):
        def factor(peak, t):
            return 1 + (floor_of(peak) / peak - 1) * min(1, max(0, t - 5000) / 5000)

        peaks = [group["lr"] for group in optimizer.param_groups]
        return lr_scheduler.LambdaLR(optimizer, [partial(factor, peak) for peak in peaks])

    return scheduler


@pytest.mark.parametrize("method", ["exact", "statistical"])
@pytest.mark.parametrize(
    ("floor_of", "verdict", "found"),
    [
        (lambda peak: peak / 10, "pass", []),
        (lambda peak: 1e-6, "pass", ["rates-overwritten"]),
        (lambda peak: 2e-3, "fail", ["rates-overwritten"]),
    ],
)
def test_a_scheduler_is_run_to_its_end(method, floor_of, verdict, found):
    report = run(scheduler=to_floor(floor_of), method=method)
    assert (report.verdict, kinds(report.findings + report.warnings)) == (verdict, found)
    assert "followed to step 1,000,000" in str(report)


def loop(change):
    def step(model, optimizer, batch):
        optimizer.t = getattr(optimizer, "t", 0) + 1
        change(model, optimizer, optimizer.t)
        F.cross_entropy(model(batch[0]), batch[1]).backward()
        optimizer.step()
        optimizer.zero_grad()

    return {"step": step, "loss": None}


@pytest.mark.parametrize("keeps_ratios", [True, False])
def test_a_loop_is_followed_for_forty_steps(keeps_ratios):
    def cool_down(model, optimizer, t):
        for group in optimizer.param_groups if t == 35 else ():
            group["lr"] = group["lr"] / 2 if keeps_ratios else 5e-3

    report = exact(**loop(cool_down))
    assert [(f.kind, f.t) for f in report.findings] == (
        [] if keeps_ratios else [("rates-overwritten", 35)]
    )
    assert "followed to step 40" in str(report)


@pytest.mark.parametrize("method", ["exact", "auto"])
@pytest.mark.parametrize("power", [-1, 0])
def test_a_group_that_comes_later(method, power):
    def add_hidden(model, optimizer, t):
        if t == 20:
            optimizer.add_param_group(
                {"params": [model.hidden.weight], "lr": 0.01 * model.m**power}
            )

    def optimizer(model):
        return torch.optim.Adam([*model.stem.parameters(), model.head.weight], lr=0.01)

    report = run(optimizer=optimizer, method=method, **loop(add_hidden))
    assert report.verdict == ("pass" if power else "fail"), report
    assert [found.names for found in report.findings] == ([] if power else [("hidden.weight",)])


def test_factors_that_a_loop_puts_on_its_scheduler_are_no_fault():
    def optimizer(model):
        plain = adam(model, hidden=0)
        return plain, lr_scheduler.LambdaLR(plain, lambda t: 1 / (1 + t))

    def step(model, parts, batch):
        F.cross_entropy(model(batch[0]), batch[1]).backward()
        parts[0].param_groups[1]["lr"] /= model.m
        parts[0].step()
        parts[0].zero_grad()
        parts[1].step()

    report = exact(Net, optimizer=optimizer, step=step, loss=None)
    assert (report.verdict, report.warnings) == ("pass", [])


def test_a_loop_that_cannot_go_on_is_judged_as_far_as_it_went():
    def refuse(model, optimizer, t):
        if t > 10:
            raise ValueError("The schedule has ten steps.")

    report = exact(**loop(refuse))
    assert (report.verdict, report.reach) == ("pass", "Learning rates followed to step 10")
