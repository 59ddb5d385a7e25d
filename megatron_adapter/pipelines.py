"""Cutting an ordinary model into pipeline stages, so that it still reads as one model."""

from __future__ import annotations

import warnings
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from deepspeed.pipe import PipelineModule, TiedLayerSpec
from deepspeed.runtime.utils import partition_balanced
from torch import Tensor, nn

from .._base.names import module_of
from .._base.tensors import widened
from ..coord_check.engines.base import Objective
from ..coord_check.recording.rows import Key
from ..coord_check.schema.quantities import CLASSES, OF_PARAMETERS
from .step import in_precision, scaled

Stage = nn.Sequential

# Every stage reports these once, however often it uses a parameter.
_ONCE = (*OF_PARAMETERS, *CLASSES)


class Pipeline:
    """This rank's stage of a model that every rank has built whole.

    Attributes:
        module: What DeepSpeed trains.
    """

    def __init__(self, model: nn.Module, count: int) -> None:
        stages = _stages(model, count)
        tied = _tied_parameters(stages)
        specs = [_spec(stage, tied) for stage in stages]
        named_like_the_model = type(type(model).__name__, (PipelineModule,), {})  # For the report.
        self.module = named_like_the_model(specs, num_stages=count, partition_method="uniform")
        own = stages[self.module.stage_id]
        for parameter in own.parameters():  # Only the copies are to stay out of the gradient norm.
            parameter.ds_pipe_replicated &= parameter in tied  # type: ignore[attr-defined]
        paths = {module: path for path, module in model.named_modules()}
        self._names = {path: paths.get(module) for path, module in self.module.named_modules()}

    def name(self, name: str) -> str | None:
        """The whole model's name for a module or parameter of the stage."""
        if name in self._names:
            return self._names[name]
        owner, _, key = name.rpartition(".")
        return self._names.get(owner) and f"{self._names[owner]}.{key}"

    def keep_own(self, optimizer: Any) -> None:
        """Take the other stages' parameters out of an optimizer that was built for the whole."""
        own = set(self.module.parameters())
        for index, group in enumerate(optimizer.param_groups):
            group["params"] = [parameter for parameter in group["params"] if parameter in own]
            group.pop("param_names", None)
            if not group["params"]:
                # ZeRO reduces one norm a group over the stages, and hangs if their numbers differ.
                filler = nn.Parameter(torch.zeros(torch.distributed.get_world_size()))
                filler.ds_pipe_replicated = False  # type: ignore[attr-defined]
                self.module.register_parameter(f"filler{index}", filler)
                group["params"] = [filler]


def _stages(model: nn.Module, count: int) -> list[Stage]:
    layers = _layers(model)
    trained = [i for i, layer in enumerate(layers) if _size(layer)]
    if len(trained) < count:
        raise ValueError(
            f"The model has {len(trained)} layers with parameters, too few for {count} stages."
        )
    # Cuts come just before a layer with parameters, so that every stage has some.
    starts = partition_balanced([_size(layers[i]) for i in trained], count)[1:-1]
    cuts = [0, *(trained[start] for start in starts), len(layers)]
    return [Stage(*layers[start:stop]) for start, stop in pairwise(cuts)]


def _size(layer: nn.Module) -> int:
    return sum(parameter.numel() for parameter in layer.parameters() if parameter.requires_grad)


def _layers(model: nn.Module) -> list[nn.Module]:
    if callable(method := getattr(model, "layers", None)) and not isinstance(method, nn.Module):
        layers = list(method())
    elif type(model).forward is nn.Sequential.forward:
        layers = list(model)  # type: ignore[call-overload]
    else:
        raise ValueError(
            f"A {type(model).__name__} cannot be cut into pipeline stages. Return an "
            "nn.Sequential, a PipelineModule, or a model whose method layers() lists what its "
            "forward applies."
        )
    inside = {module for layer in layers for module in layer.modules()}
    for path, module in model.named_modules():
        acts = module._forward_hooks or module._forward_pre_hooks or module._parameters
        if acts and module not in inside:
            raise ValueError(
                f"{path or 'The model itself'} has hooks or parameters outside the model's layers, "
                "which a pipeline would drop. Move them into a layer."
            )
    return layers


def _tied_parameters(stages: Sequence[Stage]) -> dict[Tensor, None]:
    holders: dict[Tensor, list[int]] = defaultdict(list)
    for index, stage in enumerate(stages):
        for parameter in stage.parameters():
            holders[parameter].append(index)
    tied = {parameter: tuple(own) for parameter, own in holders.items() if len(own) > 1}
    if len(set(tied.values())) > 1:
        raise ValueError(
            "Weights are tied between several different sets of stages. "
            "Return a PipelineModule with a TiedLayerSpec for each."
        )
    return dict.fromkeys(tied)


def _spec(stage: Stage, tied: dict[Tensor, None]) -> Any:
    names: dict[Tensor, str] = {parameter: name for name, parameter in stage.named_parameters()}
    if not any(parameter in names for parameter in tied):
        return stage
    spec = TiedLayerSpec("tied", Stage, tied_weight_attr=[names[parameter] for parameter in tied])
    spec.build = lambda log=False: stage
    return spec


class _Called(Exception):
    """Stops an objective at its call of the model, and carries the arguments."""


class PipelineInputs:
    """Splits an objective into the inputs and the loss function that a pipeline takes."""

    def __init__(self, engine: Any, objective: Objective) -> None:
        self._engine, self._objective = engine, objective
        self._batches: list[Any] = []
        self._has_own_loss = engine.module.loss_fn is not None
        if not self._has_own_loss:
            engine.module.loss_fn = self._loss

    def pairs(self, micro_batches: list[Any]) -> list[Any]:
        if self._engine.batch_fn is not None:
            return micro_batches
        if self._has_own_loss:
            if len(self._arguments(micro_batches[0])) < len(micro_batches[0]):
                warnings.warn("`loss` has no effect: the pipeline has its own.", stacklevel=2)
            return [(in_precision(self._engine, x), target) for x, target in micro_batches]
        # Only tensors travel as labels, so the label is the micro-batch's number.
        self._batches = micro_batches
        inputs = [in_precision(self._engine, self._arguments(batch)) for batch in micro_batches]
        return [(x[0] if len(x) == 1 else x, torch.tensor(i)) for i, x in enumerate(inputs)]

    def _arguments(self, batch: Any) -> tuple[Any, ...]:
        def stop(*args: Any, **kwargs: Any) -> None:
            raise _Called(*args, *kwargs.values())

        try:
            self._objective(stop, batch)
        except _Called as call:
            return call.args
        raise ValueError("The objective never calls the model.")

    def _loss(self, output: Any, number: Tensor) -> Tensor:
        output = widened(output) if isinstance(output, Tensor) else output
        loss = self._objective(lambda *_, **__: output, self._batches[int(number)])
        return scaled(self._engine, loss)


def _is_of_output(key: Key) -> bool:
    return key.quantity == "reaches_output" or not module_of(key.module)


def calls_through_stages(ranks: list[dict[Key, Any]], stages: list[int]) -> list[dict[Key, Any]]:
    """Number the calls of a module or parameter on from those that earlier stages made.

    A tied embedding is call 0 on the first stage and on the last. Pooled, the readout would vanish.
    """
    # What an early stage returns is not the model's output.
    ranks = [
        {key: row for key, row in rows.items() if stage == max(stages) or not _is_of_output(key)}
        for stage, rows in zip(stages, ranks, strict=True)
    ]
    calls: dict[int, Counter[str]] = defaultdict(Counter)
    for stage, rows in zip(stages, ranks, strict=True):
        for key in rows:
            if key.quantity not in _ONCE:
                calls[stage][key.module] = max(calls[stage][key.module], key.call + 1)

    def renumbered(key: Key, stage: int) -> Key:
        earlier = sum(calls[before][key.module] for before in range(stage))
        return key if key.quantity in _ONCE else key._replace(call=key.call + earlier)

    return [
        {renumbered(key, stage): pieces for key, pieces in rows.items()}
        for stage, rows in zip(stages, ranks, strict=True)
    ]
