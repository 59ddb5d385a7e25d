"""The spectral norm of each weight, and of the step that it takes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from ..._base.ranks import rank_and_size
from ..._base.sharding import is_sharded, read_parameter
from ..recording.rows import Key

_VECTORS, _ITERATIONS = 8, 8


def spectral_norm(tensor: Tensor) -> float:
    """The largest singular value, from below, by block power iteration.

    Axes after the first are flattened, and a vector has its Euclidean norm.
    """
    matrix = tensor.reshape(len(tensor), -1) if tensor.ndim > 1 else tensor.reshape(-1, 1)
    if not (largest := float(matrix.abs().max())) < float("inf") or not largest:
        return largest
    matrix = matrix / largest
    generator = torch.Generator().manual_seed(0)  # Training's own random numbers are left alone.
    basis = torch.randn(matrix.shape[1], _VECTORS, generator=generator, device="cpu").to(matrix)
    for _ in range(_ITERATIONS):
        basis = torch.linalg.qr(matrix.mH @ (matrix @ basis)).Q
    return largest * float(torch.linalg.matrix_norm(matrix @ basis, 2))


class Spectra:
    """Measures one step. Every rank must make one and call ``measure``, as reading is collective.

    The weights wait on the host meanwhile. The ranks share out those that are sharded.

    Args:
        guard: Encloses what a rank does alone, so that its failure leaves no other rank waiting.
    """

    def __init__(
        self, parameters: Mapping[str, Tensor], guard: Callable[[], AbstractContextManager[object]]
    ) -> None:
        rank, ranks = rank_and_size()
        self._parameters, self._guard = parameters, guard
        self._before: dict[str, Tensor] = {}
        for index, (name, parameter) in enumerate(parameters.items()):
            whole = read_parameter(parameter)
            if whole.numel() and rank == (index % ranks if is_sharded(parameter) else 0):
                with guard():
                    self._before[name] = whole.cpu()

    def measure(self) -> dict[Key, float]:
        norms = {}
        for name, parameter in self._parameters.items():
            after = read_parameter(parameter)
            if name in self._before:
                with self._guard(), torch.autocast(after.device.type, enabled=False):
                    before = self._before.pop(name).to(after.device)
                    norms[Key("spectral_norm", name)] = spectral_norm(before)
                    norms[Key("step_spectral_norm", name)] = spectral_norm(after - before)
        return norms
