"""However a loop spells its step, what is recorded is what the plainest spelling gives."""

import io
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from engine_cases import worst_error
from small_checks import Net, adam, batches, run
from torch.amp import GradScaler
from torch.optim.lr_scheduler import LambdaLR
from torch.optim.swa_utils import AveragedModel

from mupcheck.coord_check import TorchEngine, check
from mupcheck.coord_check.engines import observe_steps

SEEN = ["gradient", "lr", "update"]


def rows(optimizer=adam, step=None, data=None, **options):
    options = {"loss": None if step else F.cross_entropy, "steps": 3, "seeds": 1, **options}
    options["method"] = "statistical"
    options.setdefault("device", None if "engine" in options else "cpu")
    model, data = {64: partial(Net, 64)}, data or batches(1)
    frame = check(model, data, optimizer=optimizer, step=step, progress=False, **options).data
    return frame[frame.quantity.isin(SEEN) & ((frame.t < 3) | (frame.quantity == "update"))]


def backward(model, batch):
    loss = F.cross_entropy(model(batch[0]), batch[1])
    loss.backward()
    return loss


def plain(model, optimizer, batch):
    backward(model, batch)
    optimizer.step()
    model.zero_grad()


def with_closure(model, optimizers, batch):
    first, *others = optimizers if isinstance(optimizers, list) else [optimizers]
    first.step(closure=partial(backward, model, batch))
    for other in others:
        other.step()
    model.zero_grad()


def two(model):
    return [torch.optim.Adam([group]) for group in adam(model).param_groups]


def in_backward(model, returned=True):
    rest, own = two(model)
    model.hidden.weight.register_post_accumulate_grad_hook(lambda _: own.step() or own.zero_grad())
    return [own, rest] if returned else rest


class Wrapper(torch.optim.Optimizer):
    """Never calls torch's constructor, like most wrappers."""

    def __init__(self, model):
        self.inner = adam(model)
        self.param_groups = self.inner.param_groups

    def step(self, closure=None):
        return self.inner.step(closure)


class Subclass(torch.optim.Adam):
    def step(self, closure=None):
        return super().step(closure)


def accelerated(model):
    from accelerate import Accelerator

    return Accelerator(cpu=True).prepare(adam(model))


@pytest.mark.parametrize(
    ("optimizer", "step"),
    [
        (adam, with_closure),
        (two, with_closure),
        (in_backward, None),
        (partial(in_backward, returned=False), plain),
        (lambda model: Wrapper(model), plain),
        (lambda model: Wrapper(model), with_closure),
        (partial(adam, kind=Subclass), with_closure),
        (accelerated, plain),
    ],
)
def test_gradients_and_settings_are_seen(optimizer, step):
    assert worst_error(rows(optimizer, step), rows(), SEEN) < 1e-6


def scheduled(model, fused=False):
    optimizer = adam(model, fused=fused)
    return optimizer, LambdaLR(optimizer, lambda step: (1 + step) / 10)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("scale", [2.0**10, 2.0**24])
def test_a_loss_scale_and_its_overflows_leave_no_trace(fused, scale):
    def step(model, built, batch):
        optimizer, schedule, scaler = built
        with torch.autocast("cpu", torch.float16):
            loss = F.cross_entropy(model(batch[0]), batch[1])
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
        optimizer.zero_grad()

    def built(model):
        return *scheduled(model, fused), GradScaler("cpu", scale)

    assert worst_error(rows(built, step), rows(scheduled), SEEN) < 0.02


def test_a_backward_signal_that_holds_a_loss_scale_is_left_out():
    def quantities(is_scaled):
        def step(model, built, batch):
            scaler = GradScaler("cpu", enabled=is_scaled)
            scaler.scale(F.cross_entropy(model(batch[0]), batch[1])).backward()
            scaler.step(built)

        return set(run(widths=[8], seeds=1, steps=2, step=step, loss=None).data.quantity)

    assert quantities(False) - quantities(True) == {"layer_gradient"}


def test_an_overflow_in_one_optimizer_skips_all():
    def overflowing_once(model):
        factors = iter([torch.inf])
        model.hidden.weight.register_hook(lambda gradient: gradient * next(factors, 1))
        return two(model)

    half = rows(overflowing_once, engine=TorchEngine("cpu", precision="fp16"))
    assert worst_error(half, rows(), SEEN) < 0.02


@pytest.mark.parametrize(("hidden", "verdict"), [(-1, "pass"), (0, "fail")])
def test_a_loop_may_copy_and_save_its_model(hidden, verdict):
    def step(model, optimizer, batch):
        backward(model, batch)
        optimizer.step()
        optimizer.zero_grad()
        AveragedModel(model)(batch[0])
        torch.save(model, io.BytesIO())

    options = {"optimizer": partial(adam, hidden=hidden), "step": step, "loss": None}
    report = run(widths=(32, 64, 128), method="auto", **options)
    assert (report.verdict, report.method) == (verdict, "exact"), report


def test_the_observer_reports_each_step_and_leaves_nothing():
    model, scaler, events = Net(8), GradScaler("cpu"), []
    optimizer, original = Wrapper(model), GradScaler.step
    with observe_steps(
        [optimizer],
        lambda update: events.append(update.loss_scale),
        after=lambda stepped, skipped: events.append((stepped, skipped)),
        wanted=lambda: len(events) < 5,
    ):
        for factor in (torch.inf, 1, 1):
            model.zero_grad()
            scaler.scale(model(torch.ones(8)).sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
    optimizer.step()
    assert events == [(optimizer, True), *[2.0**15] * 4, *[(optimizer, False)] * 2]
    assert GradScaler.step is original
    assert "step" not in vars(optimizer)


def test_lightnings_dict_is_stepped_at_its_interval():
    def configure(model, interval):
        optimizer, schedule = scheduled(model)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, **interval}}

    assert (
        worst_error(rows(partial(configure, interval={"interval": "step"})), rows(scheduled)) == 0
    )
    with pytest.warns(UserWarning, match="once an epoch"):
        by_epoch = rows(partial(configure, interval={}))
    assert worst_error(by_epoch, rows(partial(adam, lr=1e-3)), SEEN) < 1e-5


def test_a_schedule_free_optimizer_is_put_into_training_mode():
    from schedulefree import AdamWScheduleFree

    def step(model, optimizer, batch):
        optimizer.train()
        plain(model, optimizer, batch)

    optimizer = partial(adam, kind=AdamWScheduleFree)
    assert worst_error(rows(optimizer), rows(optimizer, step), SEEN) == 0


@dataclass(frozen=True, slots=True)
class Batch:
    x: torch.Tensor
    y: torch.Tensor


def encoding(**tensors):
    from transformers import BatchEncoding

    return BatchEncoding(tensors)


@pytest.mark.parametrize("kind", [Batch, SimpleNamespace, encoding])
def test_a_batch_object_keeps_its_class_and_its_values(kind):
    ((x, y),) = batches(1)
    batch = kind(x=x / 2, y=y)

    def step(model, optimizer, given):
        assert type(given) is type(batch)
        plain(model, optimizer, (given.x.mul_(2), given.y))

    assert worst_error(rows(step=step, data=[batch]), rows(), SEEN) == 0
    assert torch.equal(batch.x, x / 2)


def test_a_batch_object_is_split_and_gives_its_target():
    class OnObjects(Net):
        def forward(self, batch):
            return super().forward(batch.x)

    engine, options = (
        TorchEngine("cpu", accumulation=2),
        {"steps": 2, "seeds": 1, "method": "statistical"},
    )
    data = [Batch(*batch) for batch in batches(1)]
    frame = check(
        {64: partial(OnObjects, 64)},
        data,
        optimizer=adam,
        loss=F.cross_entropy,
        engine=engine,
        progress=False,
        **options,
    ).data
    first = "quantity == 'gradient' and t == 1"
    assert worst_error(frame.query(first), rows().query(first)) < 1e-5
