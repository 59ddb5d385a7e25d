"""Optimizers that step each matrix in a tensor on its own.

torch's Muon takes only 2-D tensors, and most others flatten a stack of experts into one matrix.
Here a group's ``matrix_axes`` are the axes at which the rows and the columns begin: (0, 1) for a
linear layer or a convolution, and (1, 2) for stacked experts. A sharded tensor's update is worked
out whole on every rank.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from .._base.applying.groups import Group
from .._base.sharding import laid_out_as, whole
from .matrices import ONE_MATRIX, SHAPE_FACTORS, MatrixAxes, stack_shape

State = dict[str, Any]
Coefficients = tuple[float, float, float]

_QUINTIC = (3.4445, -4.775, 2.0315)
_TINY = 1e-30  # Keeps the zero update of an expert without tokens at zero.


class MatrixOptimizer(Optimizer):
    """Takes a step of ``lr x direction``, after decoupled weight decay."""

    def __init__(self, params: ParamsT, **defaults: Any) -> None:
        super().__init__(params, defaults)
        for group in self.param_groups:
            for key in ("lr", "weight_decay", "momentum", "eps"):
                if group.get(key, 0) < 0:
                    raise ValueError(f"{key} must be 0 or more, not {group[key]}.")

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    self.move(weight, self.direction(weight.grad, self.state[weight], group), group)
        return loss

    def direction(self, gradient: Tensor, state: State, group: Group) -> Tensor:
        """A stack of matrices."""
        raise NotImplementedError

    def move(self, weight: Tensor, direction: Tensor, group: Group) -> None:
        _, rows, columns = direction.shape
        lr, factor = float(group["lr"]), self.shape_factor(rows, columns, group)
        weight.mul_(1 - lr * group["weight_decay"])
        weight.add_(_like(weight, direction), alpha=-lr * factor)

    def shape_factor(self, rows: int, columns: int, group: Group) -> float:
        return SHAPE_FACTORS[group["adjust_lr_fn"]](rows, columns)


class Muon(MatrixOptimizer):
    """Momentum, orthogonalized. Its settings, and its step on a matrix, are those of torch's."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Coefficients = _QUINTIC,
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        matrix_axes: MatrixAxes = ONE_MATRIX,
    ) -> None:
        super().__init__(params, **_settings(locals()))

    def direction(self, gradient: Tensor, state: State, group: Group) -> Tensor:
        return _orthogonal_momentum(gradient, state, group)


class NorMuon(MatrixOptimizer):
    """Muon's step, with each row divided by its running size, at the same Frobenius norm."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        beta2: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Coefficients = _QUINTIC,
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        matrix_axes: MatrixAxes = ONE_MATRIX,
    ) -> None:
        super().__init__(params, **_settings(locals()))

    def direction(self, gradient: Tensor, state: State, group: Group) -> Tensor:
        step = _orthogonal_momentum(gradient, state, group).float()
        squares = step.square().mean(-1, keepdim=True)
        average = _average(state, "row_squares", squares, group["beta2"])
        return _at_norm(step / average.sqrt().clamp(min=group["eps"]), _norms(step))


class Dion(MatrixOptimizer):
    """One step of power iteration on the momentum, which keeps what the step leaves out."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-2,
        weight_decay: float = 0.01,
        momentum: float = 0.95,
        rank_fraction: float = 1.0,
        matrix_axes: MatrixAxes = ONE_MATRIX,
    ) -> None:
        if not 0 < rank_fraction <= 1:
            raise ValueError(f"rank_fraction must be above 0 and at most 1, not {rank_fraction}.")
        super().__init__(params, **_settings(locals()))

    def direction(self, gradient: Tensor, state: State, group: Group) -> Tensor:
        if not state:
            state["momentum_buffer"] = torch.zeros_like(gradient)
        buffer = state["momentum_buffer"].add_(gradient)
        matrices = _matrices(buffer, group).float()
        if "right" not in state:
            count, rows, columns = matrices.shape
            rank = math.ceil(group["rank_fraction"] * min(rows, columns))
            # The same on every rank, and no draw from the run's random numbers.
            start = torch.randn(
                count, columns, rank, generator=torch.Generator().manual_seed(0), device="cpu"
            )
            state["right"] = start.to(matrices)
        left = torch.linalg.qr(matrices @ state["right"].float()).Q
        right = matrices.mT @ left
        buffer.sub_(_like(buffer, left @ right.mT), alpha=1 - group["momentum"])
        sizes = right.norm(dim=-2, keepdim=True)
        right = right / sizes.clamp(min=_TINY)
        state["right"] = right.where(sizes > 0, state["right"])
        return left @ right.mT

    def shape_factor(self, rows: int, columns: int, group: Group) -> float:
        return SHAPE_FACTORS["spectral_unclamped"](rows, columns)


class Hyperball(MatrixOptimizer):
    """A step is ``lr`` times the matrix's Frobenius norm, which is then restored."""

    def move(self, weight: Tensor, direction: Tensor, group: Group) -> None:
        matrices = _matrices(weight, group)
        matrices = matrices.to(torch.promote_types(matrices.dtype, torch.float32))
        radii = _norms(matrices)
        moved = matrices - _at_norm(direction.to(matrices), float(group["lr"]) * radii)
        weight.copy_(_like(weight, _at_norm(moved, radii)))


class MuonH(Hyperball):
    """Muon's direction, at a fixed norm."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-2,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Coefficients = _QUINTIC,
        eps: float = 1e-7,
        ns_steps: int = 5,
        matrix_axes: MatrixAxes = ONE_MATRIX,
    ) -> None:
        super().__init__(params, **_settings(locals()))

    def direction(self, gradient: Tensor, state: State, group: Group) -> Tensor:
        return _orthogonal_momentum(gradient, state, group)


class AdamH(Hyperball):
    """Adam's direction, at a fixed norm."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-2,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        matrix_axes: MatrixAxes = ONE_MATRIX,
    ) -> None:
        if not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"Each of betas must be at least 0 and below 1, not {betas}.")
        super().__init__(params, **_settings(locals()))

    def direction(self, gradient: Tensor, state: State, group: Group) -> Tensor:
        first, second = group["betas"]
        state["step"] = state.get("step", 0) + 1
        mean = _average(state, "exp_avg", gradient, first)  # Its bias is a factor, which cancels.
        squares = _average(state, "exp_avg_sq", gradient.square(), second)
        size = (squares / (1 - second ** state["step"])).sqrt()
        return _matrices(mean / (size + group["eps"]), group)


def _settings(arguments: dict[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in arguments.items() if k not in ("self", "params", "__class__")}


def _average(state: State, key: str, value: Tensor, beta: float) -> Tensor:
    if key not in state:
        state[key] = torch.zeros_like(value)
    return state[key].lerp_(value.to(state[key].dtype), 1 - beta)


def _orthogonal_momentum(gradient: Tensor, state: State, group: Group) -> Tensor:
    average = _average(state, "momentum_buffer", gradient, group["momentum"])
    update = gradient.lerp(average, group["momentum"]) if group["nesterov"] else average
    matrices = _matrices(update, group)
    if matrices.shape[1] > matrices.shape[2]:
        return _newton_schulz(matrices.mT, group).mT
    return _newton_schulz(matrices, group)


def _newton_schulz(matrices: Tensor, group: Group) -> Tensor:
    """In bfloat16. Most CPUs are slow at that, so there the results are only rounded to it."""
    dtype = torch.float32 if matrices.is_cpu else torch.bfloat16

    def rounded(values: Tensor) -> Tensor:
        return values.bfloat16().to(dtype)

    a, b, c = group["ns_coefficients"]
    x = rounded(matrices)
    x = rounded(x / rounded(_norms(x)).clamp(min=group["eps"]))
    for _ in range(group["ns_steps"]):
        gram = rounded(x @ x.mT)
        polynomial = rounded(torch.baddbmm(gram, gram, gram, beta=b, alpha=c))
        x = rounded(torch.baddbmm(x, polynomial, x, beta=a))
    return x


def _norms(matrices: Tensor) -> Tensor:
    return torch.linalg.matrix_norm(matrices, keepdim=True)


def _at_norm(matrices: Tensor, norms: Tensor) -> Tensor:
    return matrices / _norms(matrices).clamp(min=_TINY) * norms


def _matrices(tensor: Tensor, group: Group) -> Tensor:
    axes: MatrixAxes = group.get("matrix_axes", ONE_MATRIX)  # torch's own state dict has none.
    if tensor.ndim <= axes[1]:
        raise ValueError(
            f"A tensor of shape {tuple(tensor.shape)} holds no matrix. If ZeRO or FSDP1 has "
            "flattened it, use DDP or FSDP2."
        )
    return whole(tensor).reshape(stack_shape(tensor.shape, axes))


def _like(tensor: Tensor, matrices: Tensor) -> Tensor:
    """In the tensor's shape, and sharded as it is."""
    return laid_out_as(tensor, matrices.reshape(tensor.shape))
