"""Hessian-vector products, by differentiating the gradient once more."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..._base.random_state import seeded
from ..engines.batches import kept
from .subject import Parts, Subject, graph_holds, substream, summed

Vector = list[Tensor]
"""One tensor for each of the chosen parameters."""

_PLAIN_LAYERS = (
    "The Hessian needs a plain PyTorch version of that layer; "
    "in transformers, attn_implementation='sdpa' or 'eager'."
)


class Hessian:
    """The Hessian of the mean loss over some batches, as a function of a vector.

    Only one batch's graph exists at a time. A lone batch keeps its graph from product to product.
    """

    def __init__(self, subject: Subject, batches: Iterable[Parts]) -> None:
        self.subject = subject
        self._batches = [kept(part) for parts in batches for part in parts]
        self._lone = self._gradient(0) if len(self._batches) == 1 else None

    def __call__(self, vector: Vector) -> Vector:
        indices = range(len(self._batches))
        return summed(self._product(self._lone or self._gradient(i), vector) for i in indices)

    def random_vector(self, index: int) -> Vector:
        """Entries that are uniform between -1 and 1, and the same for the same index."""
        device, vector = self.subject.device, []
        generator = torch.Generator(device).manual_seed(substream(self.subject.seed, 1, index))
        for like in self.subject.parameters.values():
            values = torch.empty(like.shape, dtype=like.dtype, device=device)
            vector.append(values.uniform_(-1, 1, generator=generator).to(like.device))
        return vector

    def _gradient(self, index: int) -> Vector:
        # The same dropout in every product, or they would not belong to one matrix.
        with seeded(substream(self.subject.seed, 2, index), self.subject.device):
            loss = self.subject.loss(self._batches[index]) / len(self._batches)
        gradient = self.subject.differentiate(loss, twice=True)
        # autograd.grad would pass over a once-differentiable function, and give a wrong product.
        if graph_holds(gradient, "torch::autograd::Error"):
            raise ValueError(f"A custom function has no second derivative. {_PLAIN_LAYERS}")
        return gradient

    def _product(self, gradient: Vector, vector: Vector) -> Vector:
        pairs = [pair for pair in zip(gradient, vector, strict=True) if pair[0].requires_grad]
        if not pairs:  # The loss is linear in these parameters.
            return [torch.zeros_like(part) for part in vector]
        outputs, weights = zip(*pairs, strict=True)
        parameters = list(self.subject.parameters.values())
        try:
            product = torch.autograd.grad(
                outputs, parameters, weights, retain_graph=True, materialize_grads=True
            )
        except RuntimeError as error:
            if "is not implemented" not in str(error):
                raise
            raise ValueError(f"{error}. {_PLAIN_LAYERS}") from error
        return [part.detach() for part in product]


@contextmanager
def hessian_of(subject: Subject, batches: Iterable[Parts]) -> Iterator[Hessian]:
    """Inside the block, fused kernels with no second derivative give way to plain ones."""
    if any(parameter.is_complex() for parameter in subject.parameters.values()):
        raise ValueError("The Hessian probes take real parameters. Leave the complex ones out.")
    with ExitStack() as kernels:
        kernels.enter_context(sdpa_kernel(SDPBackend.MATH))
        if any(isinstance(module, nn.RNNBase) for module in subject.model.modules()):
            kernels.enter_context(torch.backends.cudnn.flags(enabled=False))
        yield Hessian(subject, batches)


def dot(left: Vector, right: Vector) -> float:
    return sum(float((a * b).sum()) for a, b in zip(left, right, strict=True))


def lrs_of(optimizers: Iterable[Any], parameters: Mapping[str, Tensor]) -> list[float]:
    """Each parameter's current learning rate, which is 0 for one that no optimizer holds."""
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    lrs = {id(p): group.get("lr") for group in groups for p in group["params"]}
    if not any(id(parameter) in lrs for parameter in parameters.values()):
        raise ValueError("The optimizer holds none of the chosen parameters of this model.")
    if None in lrs.values():
        raise ValueError("The optimizer chooses its own step sizes: it has no lr to scale by.")
    return [float(lrs.get(id(parameter), 0.0)) for parameter in parameters.values()]
