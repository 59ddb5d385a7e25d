"""Training loops and schedules. Neither changes whether a model is in muP, but for those named."""

from dataclasses import dataclass
from functools import partial

import torch
from torch.optim import lr_scheduler

LATE_STEP = 20


@dataclass(frozen=True, kw_only=True)
class Loop:
    """The body of a user's own loop.

    Attributes:
        writes_from: The step from which it writes each group's `written_lr` over its own.
    """

    clip: float | None = None
    pieces: int = 1
    autocast: bool = False
    writes_from: int | None = None

    def __call__(self, model, held, batch):
        held = list(held) if isinstance(held, list | tuple) else [held]
        optimizers = [own for own in held if isinstance(own, torch.optim.Optimizer)]
        model.steps = getattr(model, "steps", 0) + 1
        if self.writes_from is not None and model.steps >= self.writes_from:
            for inner in (o for own in optimizers for o in getattr(own, "optimizers", [own])):
                for group in inner.param_groups:
                    group["lr"] = group["written_lr"]
        for x, targets in zip(*(part.chunk(self.pieces) for part in batch), strict=True):
            with torch.autocast("cpu", torch.bfloat16, enabled=self.autocast):
                is_fused = model.style.returns_loss
                loss = model(x, targets) if is_fused else model.loss(model(x), targets)
            (loss / self.pieces).backward()
        if self.clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), self.clip)
        for own in held:
            own.step()
        model.zero_grad()


LOOPS = {
    "mupcheck's": None,
    "plain": Loop(),
    "clipped": Loop(clip=1.0),
    "tightly clipped": Loop(clip=0.05),
    "accumulated": Loop(pieces=2),
    "autocast": Loop(autocast=True),
    "autocast, clipped": Loop(autocast=True, clip=1.0),
}


def _warm_up_and_cool_down(t):
    return min((t + 1) / 4, 1.0, max(0.1, (200 - t) / 50))


def _shared_floor(optimizer):
    floor = 0.3 * optimizer.param_groups[0]["written_lr"]
    return lr_scheduler.CosineAnnealingLR(optimizer, 60, eta_min=floor)


SCHEDULES = {
    "constant": None,
    "warm-up and cooldown": partial(lr_scheduler.LambdaLR, lr_lambda=_warm_up_and_cool_down),
    "from zero": partial(lr_scheduler.LambdaLR, lr_lambda=lambda t: min(t / 2, 1.0)),
    "cosine": partial(lr_scheduler.CosineAnnealingLR, T_max=60),
    "shared floor": _shared_floor,
}
