"""Child tuning: only a part of the parameters' entries gets gradients."""

from __future__ import annotations

import bisect
import math
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..._base.tensors import widened
from ..engines.base import Objective
from ..engines.objective import Loss, make_objective
from ..engines.optimizers import unpack_optimizers
from .fisher import mean_squared_gradient
from .subject import (
    Parts,
    Patterns,
    borrowed,
    choose_parameters,
    require_positive,
    substream,
    whole,
)

T = TypeVar("T")

_KEY = "child_tuning"
_ATTRIBUTE = "_mupcheck_child"


def child_tuning(
    optimizer: T,
    model: nn.Module,
    data: Iterable[Any] | None = None,
    loss: Loss | None = None,
    *,
    reserve_p: float = 0.3,
    mode: str = "D",
    parameters: Patterns = "*",
    clip: float | None = None,
    per_example: bool = False,
) -> T:
    """Make an optimizer, or a list of optimizers and schedulers, mask gradients before each step.

    Returns what it was given. The masks become part of the optimizer's ``state_dict``. They are
    applied after any clipping. Under data parallelism, give every rank the same data and seed. If
    most entries have no gradient, as in a large embedding, everything is kept, with a warning. As a
    probe it takes the option ``batches``, by default 4, in place of ``data``.

    Args:
        data: Under mode "D" only. It, ``loss``, ``clip`` and ``per_example`` are as for
            ``fisher_diagonal``.
        reserve_p: The fraction of the chosen parameters' entries to keep.
        mode: "D" keeps the entries with the largest Fisher values, for good. "F" keeps random ones
            at each step, from torch's seed, and divides their gradients by ``reserve_p``.
        parameters: Patterns of the names to mask. The others train in full.
    """
    if mode == "D" and data is None:
        raise ValueError("Mode 'D' ranks the entries by their Fisher values. Pass `data`.")
    if mode == "F" and (data is not None or loss is not None):
        raise ValueError("Mode 'F' draws its masks at random. Leave out `data` and `loss`.")
    install(
        optimizer,
        model,
        make_objective(loss),
        () if data is None else whole(data),
        reserve_p=reserve_p,
        mode=mode,
        parameters=parameters,
        clip=clip,
        per_example=per_example,
    )
    return optimizer


def install(
    built: Any,
    model: nn.Module,
    objective: Objective,
    batches: Iterable[Parts],
    pool: Callable[[Tensor], Tensor] = lambda own: own,
    *,
    reserve_p: float = 0.3,
    mode: str = "D",
    parameters: Patterns = "*",
    clip: float | None = None,
    per_example: bool = False,
) -> None:
    """``pool`` averages Fisher values over data-parallel ranks, which must share their masks."""
    require_positive("reserve_p", reserve_p, most=1)
    if mode not in ("D", "F"):
        raise ValueError(f"`mode` must be 'D' (by Fisher value) or 'F' (at random), not {mode!r}.")
    if mode == "F" and (clip is not None or per_example):
        raise ValueError("Mode 'F' uses no Fisher values. Leave out `clip` and `per_example`.")
    shares = _shares(_optimizers(built), choose_parameters(model, parameters))
    masks: dict[str, Tensor] = {}
    if mode == "D":
        with borrowed(model, objective, [name for _, own in shares for name in own]) as subject:
            fisher = mean_squared_gradient(subject, batches, clip, per_example)
        masks = child_masks({name: pool(values) for name, values in fisher.items()}, reserve_p)
    for index, (optimizer, own) in enumerate(shares):
        fixed = {name: mask for name, mask in masks.items() if name in own}
        _Child(own, fixed, reserve_p, substream(torch.initial_seed(), index)).attach(optimizer)


def kept_fractions(optimizer: Any) -> dict[str, float]:
    """By parameter name, the fraction that child tuning keeps; under mode "F", at the last step."""
    children = [vars(own).get(_ATTRIBUTE) for own in _optimizers(optimizer)]
    return {name: float(kept) for child in children if child for name, kept in child.kept.items()}


def child_masks(fisher: Mapping[str, Tensor], reserve_p: float) -> dict[str, Tensor]:
    """True where a value is at or above the quantile ``1 - reserve_p`` of all values together.

    The quantile is NumPy's, and is found by counting, so that the tensors are never joined.
    """
    require_positive("reserve_p", reserve_p, most=1)
    tensors = [values.detach() for values in fisher.values() if values.numel()]
    if not tensors or not all(((values >= 0) & values.isfinite()).all() for values in tensors):
        raise ValueError("Fisher values must be finite and not negative. Is the loss finite?")
    position = (sum(values.numel() for values in tensors) - 1) * (1 - reserve_p)
    low, high = (_ranked(tensors, rank) for rank in (math.floor(position), math.ceil(position)))
    threshold = low + (high - low) * (position % 1)
    if threshold == 0 and reserve_p < 1:
        warnings.warn(
            f"Under {reserve_p:.0%} of the entries have any gradient, so the threshold is 0 and "
            "all are kept. Use more data, or leave embeddings out of `parameters`.",
            stacklevel=2,
        )
    # No value lies between the two, and a threshold there would be rounded to the tensors' type.
    return {
        name: widened(v) > low if threshold > low else widened(v) >= low
        for name, v in fisher.items()
    }


def _ranked(tensors: Sequence[Tensor], rank: int) -> float:
    """The value with ``rank`` others before it. Floats above zero sort as their bits do."""
    is_double = any(values.dtype == torch.float64 for values in tensors)
    real, integer = (torch.float64, torch.int64) if is_double else (torch.float32, torch.int32)

    def at_most(bits: int) -> int:
        return sum(
            int((values.to(real).view(integer) <= bits).count_nonzero()) for values in tensors
        )

    infinity = int(torch.tensor(math.inf, dtype=real).view(integer))
    bits = bisect.bisect_right(range(infinity), rank, key=at_most)
    return float(torch.tensor(bits, dtype=integer).view(real))


def _optimizers(built: Any) -> list[Any]:
    """Accelerate's wrapper keeps the optimizer that steps under ``optimizer``."""
    return [getattr(own, "optimizer", own) for own in unpack_optimizers(built)[0]]


def _shares(
    optimizers: Sequence[Any], chosen: Mapping[str, Tensor]
) -> list[tuple[Any, dict[str, Tensor]]]:
    """Each optimizer, with those of the chosen parameters that it holds."""
    shares = []
    for optimizer in optimizers:
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise TypeError(f"{type(optimizer).__name__} is no torch.optim.Optimizer.")
        if _ATTRIBUTE in vars(optimizer):
            raise ValueError("This optimizer does child tuning already. Ask for it in one place.")
        held = {id(p) for group in optimizer.param_groups for p in group["params"]}
        if own := {name: p for name, p in chosen.items() if id(p) in held}:
            shares.append((optimizer, own))
    if not shares:
        raise ValueError("The optimizer holds none of the chosen parameters of this model.")
    return shares


class _Child:
    """One optimizer's masks. Without fixed ones, it draws new ones at each step."""

    def __init__(
        self, parameters: dict[str, Tensor], masks: dict[str, Tensor], reserve_p: float, seed: int
    ) -> None:
        self._parameters, self._reserve_p = parameters, reserve_p
        self._restore({"masks": masks, "seed": seed, "steps": 0})

    def _restore(self, state: Mapping[str, Any]) -> None:
        self._seed, self._steps = state["seed"], state["steps"]
        self._masks = {n: m.to(self._parameters[n].device) for n, m in state["masks"].items()}
        self.kept = {name: _fraction(mask) for name, mask in self._masks.items()}

    def attach(self, optimizer: torch.optim.Optimizer) -> None:
        vars(optimizer)[_ATTRIBUTE] = self
        optimizer.register_step_pre_hook(self._before_step)
        optimizer.register_state_dict_post_hook(self._save)
        optimizer.register_load_state_dict_pre_hook(self._load)

    def _save(self, optimizer: Any, state: dict[str, Any]) -> None:
        state[_KEY] = {"masks": self._masks, "seed": self._seed, "steps": self._steps}

    def _load(self, optimizer: Any, state: dict[str, Any]) -> None:
        if _KEY not in state:  # From ordinary training, which child tuning now goes on from.
            return
        if state[_KEY]["masks"].keys() != self._masks.keys():
            raise ValueError("The saved child tuning has another `mode` or other `parameters`.")
        self._restore(state[_KEY])

    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        self._steps += 1
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            return self._mask()
        return (optimizer, partial(self._masked, closure)), {
            key: value for key, value in kwargs.items() if key != "closure"
        }

    def _masked(self, closure: Callable[[], Any]) -> Any:
        loss = closure()
        self._mask()
        return loss

    @torch.no_grad()
    def _mask(self) -> None:
        for index, (name, parameter) in enumerate(self._parameters.items()):
            if (gradient := parameter.grad) is None:
                continue
            mask = self._masks[name] if self._masks else self._draw(name, index)
            if gradient.is_sparse:
                parameter.grad = gradient = gradient.coalesce()
                gradient, mask = gradient.values(), mask[tuple(gradient.indices())]
            gradient.masked_fill_(~mask.to(gradient.device), 0)
            if not self._masks:
                gradient.div_(self._reserve_p)

    def _draw(self, name: str, index: int) -> Tensor:
        parameter = self._parameters[name]
        generator = torch.Generator(parameter.device)
        generator.manual_seed(substream(self._seed, self._steps, index))
        mask = torch.empty_like(parameter, dtype=torch.bool)
        self.kept[name] = _fraction(mask.bernoulli_(self._reserve_p, generator=generator))
        return mask


def _fraction(mask: Tensor) -> Tensor:
    return mask.count_nonzero() / mask.numel()
