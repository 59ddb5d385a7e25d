"""Torch's own parallelism: DDP, FSDP2, and models that were split with DTensor."""

from __future__ import annotations

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.experimental import implicit_replication
from torch.nn.parallel import DistributedDataParallel

from ..._base.ranks import gather, mean_over_ranks
from ..._base.sharding import fsdp_units, master_reader, reshard, shard_of, whole
from ..._base.tensors import map_tensors
from .base import ModelFactory, Objective, Observer, OptimizerFactory, Run, Step
from .batches import split_batch
from .plain import TorchEngine, TorchRun, build_on, require_optimizer
from .ranks import RankedEngine

_LISTS = (nn.ModuleList, nn.ModuleDict)
_EXPERTS_WOULD_HANG = (
    "FSDP in torch {} hangs if an expert gets tokens on only some ranks. Upgrade torch, or use the "
    "engine 'ddp'."
)


class _ParallelEngine(RankedEngine):
    def __init__(
        self,
        device: str | torch.device | None = None,
        *,
        accumulation: int = 1,
        clip: float | None = None,
        precision: str = "fp32",
    ) -> None:
        self._local = TorchEngine(device, accumulation=accumulation, clip=clip, precision=precision)
        super().__init__(device)
        self._local.device = self.device

    def start(
        self, model: ModelFactory, optimizer: OptimizerFactory | None, objective: Objective
    ) -> Run:
        self.join()
        module = build_on(self.device, model)
        optimizer = require_optimizer(optimizer)
        wrapper: nn.Module
        if isinstance(module, DistributedDataParallel):
            wrapper, module = module, module.module
        elif any(isinstance(parameter, DTensor) for parameter in module.parameters()):
            wrapper = module  # The factory has laid it out, as the real run will.
        else:
            wrapper = self._distribute(module.to(self.device))
        return ParallelRun(self._local, module, wrapper.train(), optimizer(module), objective)

    @abstractmethod
    def _distribute(self, module: nn.Module) -> nn.Module:
        """Spread the model over the ranks, and return what is to be called."""


class DDPEngine(_ParallelEngine):
    """``DistributedDataParallel`` over every rank. The arguments are those of ``TorchEngine``.

    A model that its factory has already wrapped, sharded or split with DTensor is left as it is.
    """

    def _distribute(self, module: nn.Module) -> nn.Module:
        return DistributedDataParallel(module, find_unused_parameters=True)


class FSDPEngine(_ParallelEngine):
    """FSDP2 over every rank, block by block. The arguments are those of ``TorchEngine``.

    A model that its factory has already wrapped, sharded or split with DTensor is left as it is.
    """

    def _distribute(self, module: nn.Module) -> nn.Module:
        mesh = init_device_mesh(self.device.type, (self.world_size,))
        restore = _keep_infshapes(module)
        uses = Counter(p for _, p in module.named_parameters(remove_duplicate=False))
        blocks = [b for b in _blocks(module) if {uses[p] for p in b.parameters()} == {1}]
        for unit in (*blocks, module):
            sharded: Any = fully_shard(unit, mesh=mesh)
            if hasattr(sharded, "set_reduce_scatter_unused_params"):
                # An expert may get tokens on one rank only, and all must reduce the same tensors.
                sharded.set_reduce_scatter_unused_params(_has_experts(unit), recurse=False)
            elif self.world_size > 1 and _has_separate_experts(unit):
                raise NotImplementedError(_EXPERTS_WOULD_HANG.format(torch.__version__))
            if restore:
                unit.register_forward_pre_hook(restore)
        if restore:
            restore(module)
        return module


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost lists. Experts are not, since a rank may never call one."""
    for name, child in module.named_children():
        if "expert" in name.lower():
            continue
        is_member = isinstance(module, nn.ModuleList | nn.Sequential)
        if is_member and not isinstance(child, _LISTS):
            yield child
        else:
            yield from _blocks(child)


def _has_experts(module: nn.Module) -> bool:
    return any("expert" in name.lower() for name, _ in module.named_parameters())


def _has_separate_experts(module: nn.Module) -> bool:
    """Experts that are stacked in one tensor always have a gradient."""
    lists = (name for name, own in module.named_modules() if isinstance(own, _LISTS))
    return any("expert" in name.lower() for name in lists)


def _keep_infshapes(model: nn.Module) -> Callable[..., None] | None:
    """A function that puts mup's ``infshape`` on whichever tensors FSDP has swapped in."""
    shapes = {
        module: {key: p.infshape for key, p in own.items() if hasattr(p, "infshape")}
        for module in model.modules()
        if (own := dict(module.named_parameters(recurse=False)))
    }
    return partial(_restore_infshapes, shapes) if any(shapes.values()) else None


def _restore_infshapes(shapes: dict[nn.Module, dict[str, Any]], unit: nn.Module, *_: Any) -> None:
    for module in unit.modules():
        for key, shape in shapes.get(module, {}).items():
            getattr(module, key).infshape = shape


class ParallelRun(TorchRun):
    def __init__(
        self,
        engine: TorchEngine,
        model: nn.Module,
        wrapper: nn.Module,
        built: Any,
        objective: Objective,
    ) -> None:
        super().__init__(engine, model, built, lambda _, batch: objective(wrapper, batch))
        self._units = fsdp_units(model)
        mesh = self._tensor_parallel_mesh()
        self._master = master_reader(model)
        # The ranks that split one model between them see the same examples.
        rank = torch.distributed.get_rank()
        leaders = gather(rank if mesh is None else int(mesh.mesh.min()))
        replicas = sorted(set(leaders))
        self._share, self._shares = replicas.index(leaders[rank]), len(replicas)
        if mesh is not None and self._shares > 1 and not self._units and wrapper is model:
            raise ValueError(
                f"The model is split over {len(leaders) // self._shares} of {len(leaders)} ranks, "
                "and nothing averages its copies' gradients. Apply fully_shard over the rest of "
                "the mesh in the factory, or start fewer ranks."
            )

    def _tensor_parallel_mesh(self) -> DeviceMesh | None:
        """What is still a DTensor or a slice once FSDP has gathered it is split over this mesh."""
        meshes = [] if isinstance(self.model, FSDPModule) else _own_meshes(self.model)
        for unit in self._units:
            sharded: list[Any] = list(unit.parameters())
            unit.unshard()
            meshes += _own_meshes(unit)
            for own, used in zip(sharded, unit.parameters(), strict=True):
                if own.shape != used.shape:
                    meshes.append(own.device_mesh[own.device_mesh.mesh_dim_names[-1]])
            unit.reshard()
        return next(iter(meshes), None)

    def micro_batches(self, batch: Any) -> list[Any]:
        count = self.engine.accumulation
        parts = split_batch(batch, self._shares * count)
        return [self.on_device(part) for part in parts[self._share * count :][:count]]

    def forward(self, batch: Any) -> Tensor | None:
        # With gradients on, DDP and FSDP would wait for a backward pass that never comes.
        with torch.no_grad():
            loss = super().forward(batch)
        reshard(self.model)
        return None if loss is None else mean_over_ranks(whole(loss))

    def step(self, batch: Any, observe: Observer | None = None) -> Step:
        step = super().step(batch, observe)
        return replace(step, loss=None if step.loss is None else mean_over_ranks(whole(step.loss)))

    def clip_gradients(self, limit: float) -> Tensor:
        # Torch's own function cannot mix meshes, nor DTensors with plain tensors.
        gradients = [p.grad for p in self.model.parameters() if p.grad is not None]
        norm = torch.stack([whole(gradient.norm()) for gradient in gradients]).norm()
        factor = (limit / (norm + 1e-6)).clamp(max=1.0)
        with implicit_replication():
            for gradient in gradients:
                gradient.mul_(factor)
        return norm

    def master(self, parameter: Tensor) -> Tensor | None:
        return self._master(parameter)

    def write(self, parameter: Tensor, value: Tensor) -> None:
        reshard(self.model)  # A gathered copy would outlive its shard's change.
        super().write(parameter, value)

    def state_dict(self) -> dict[str, Any]:
        # Plain tensors load without unpickling any class.
        return map_tensors(_shard, super().state_dict())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        weights, scaler, *rest = state["parts"]
        current = self.model.state_dict()
        weights = {name: _like(current[name], value) for name, value in weights.items()}
        for optimizer, saved in zip(self.optimizers, rest, strict=False):
            held = [p for group in optimizer.param_groups for p in group["params"]]
            for index, moments in saved["state"].items():
                saved["state"][index] = map_tensors(partial(_like, held[index]), moments)
        super().load_state_dict({"parts": [weights, scaler, *rest]})


def _own_meshes(unit: Any) -> list[DeviceMesh]:
    """The meshes of a module's DTensors, short of those in FSDP units further in."""
    own = [p.device_mesh for p in unit.parameters(recurse=False) if isinstance(p, DTensor)]
    inner = [child for child in unit.children() if not isinstance(child, FSDPModule)]
    return own + [mesh for child in inner for mesh in _own_meshes(child)]


def _shard(tensor: Tensor) -> Tensor:
    return shard_of(tensor).detach()


def _like(model: Tensor, shard: Tensor) -> Tensor:
    """A saved shard as part of a tensor that is laid out like ``model``."""
    if not isinstance(model, DTensor) or shard.shape != _shard(model).shape:
        return shard
    return DTensor.from_local(
        shard, model.device_mesh, model.placements, shape=model.shape, stride=model.stride()
    )
