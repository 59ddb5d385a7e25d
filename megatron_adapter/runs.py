"""One model in training inside a DeepSpeed engine."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from .._base.isolation import replaced
from .._base.names import unwrapped
from .._base.ranks import mean_over_ranks
from .._base.sharding import read_master
from .._base.tensors import map_batch
from ..coord_check.engines import Run, Step
from ..coord_check.engines.base import Objective, Observer
from ..coord_check.engines.batches import split_batch
from ..coord_check.engines.optimizers import set_mode
from .optimizers import Optimization
from .pipelines import PipelineInputs, calls_through_stages
from .step import accumulate, loss_of


class EngineRun(Run):
    """What does not depend on who takes the step.

    Args:
        cleanup: Undoes the building of the engine.
        names: The user's spelling of names in the engine's module, where it differs.
    """

    def __init__(
        self, engine: Any, cleanup: ExitStack, names: Callable[[str], str | None] | None = None
    ) -> None:
        self.engine, self.model, self.cleanup, self._names = engine, engine.module, cleanup, names
        self.optimization = Optimization(engine)
        engine.train()
        set_mode(engine.basic_optimizer, training=True)

    def step(self, batch: Any, observe: Observer | None = None) -> Step:
        optimization, skips = self.optimization, []
        scale = optimization.loss_scale
        steps = optimization.observe_steps(observe, after=lambda _, skipped: skips.append(skipped))
        with steps, optimization.clipping():
            loss = self._train(batch)
        if optimization.clears_gradients:
            self.model.zero_grad()
        # ZeRO skips an overflow before this scaler hears of it, or leaves it to each shard.
        has_two_scalers = optimization.is_wrapped and optimization.autocast_scaler
        is_stuck = has_two_scalers and any(skips) != (optimization.loss_scale < scale)
        if is_stuck and (loss is None or loss.isfinite()):
            raise ValueError(
                "The gradients overflowed under torch_autocast in fp16, which ZeRO does not "
                "recover from as a whole. Use bfloat16 there, or the config's `fp16` section."
            )
        return Step(loss=loss, skipped=any(skips), gradient_norm=optimization.gradient_norm)

    @abstractmethod
    def _train(self, batch: Any) -> Tensor | None:
        """Take the step, and return its loss."""

    def name(self, name: str) -> str | None:
        spelling = self._names(name) if name and self._names else name
        return None if spelling is None else unwrapped(spelling)

    def master(self, parameter: Tensor) -> Tensor | None:
        return read_master(parameter) if parameter.element_size() < 4 else None

    def read(self, parameter: Tensor) -> Tensor:
        self._require_whole_model()
        return super().read(parameter)

    def write(self, parameter: Tensor, value: Tensor) -> None:
        self._require_whole_model()
        super().write(parameter, value)

    def _require_whole_model(self) -> None:
        if self.engine.pipeline_parallelism and self.engine.num_stages > 1:
            raise NotImplementedError("A rank of a pipeline holds only its own stage's weights.")
        if self.model_parallel_size > 1:
            raise NotImplementedError("Megatron-style layers hold only their rank's part.")

    @property
    def model_parallel_size(self) -> int:
        grid = getattr(self.engine, "grid", None)
        return grid.get_slice_parallel_world_size() if grid else self.engine.mp_world_size

    def renumber(self, ranks: list[dict[Any, Any]]) -> list[dict[Any, Any]]:
        if not self.engine.pipeline_parallelism:
            return ranks
        topology = self.model.topology()  # type: ignore[operator]
        return calls_through_stages(ranks, [topology.get_coord(r).pipe for r in range(len(ranks))])

    def state_dict(self) -> dict[str, Any]:
        schedule = self.engine.lr_scheduler
        return self.optimization.state_dict() | {"schedule": schedule and schedule.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.engine.lr_scheduler is not None:
            self.engine.lr_scheduler.load_state_dict(state["schedule"])
        self.optimization.load_state_dict(state)

    def close(self) -> None:
        self.cleanup.close()


class DeepSpeedRun(EngineRun):
    """Trains on global batches, by the objective."""

    def __init__(
        self,
        engine: Any,
        cleanup: ExitStack,
        objective: Objective,
        names: Callable[[str], str | None] | None = None,
    ) -> None:
        super().__init__(engine, cleanup, names)
        self.schedulers = [engine.lr_scheduler] if engine.lr_scheduler else []
        self._objective = objective
        self._inputs = PipelineInputs(engine, objective) if engine.pipeline_parallelism else None

    def _micro_batches(self, batch: Any) -> Iterator[Any]:
        count = self.engine.gradient_accumulation_steps()
        share = torch.distributed.get_rank(self.engine.data_parallel_group)
        parts = split_batch(batch, self.engine.dp_world_size * count)[share * count :][:count]
        own = map_batch(lambda tensor: tensor.to(self.engine.device, copy=True), parts)
        return iter(own if self._inputs is None else self._inputs.pairs(own))

    def _train(self, batch: Any) -> Tensor:
        if self._inputs:
            return self.engine.train_batch(self._micro_batches(batch)).detach()
        return accumulate(self.engine, self._micro_batches(batch), self._objective)

    def forward(self, batch: Any) -> Tensor | None:
        parts = self._micro_batches(batch)
        if self._inputs:
            with replaced(self.model, "eval", lambda: self.model):  # The mode is the caller's.
                return self.engine.eval_batch(parts).reshape(())
        with torch.no_grad():  # ZeRO-3 would otherwise wait for a backward pass.
            losses = [loss_of(self.engine, part, self._objective) for part in parts]
        return mean_over_ranks(torch.stack(losses).mean())


class NeoxRun(EngineRun):
    """Trains on this rank's micro-batches, by a step in gpt-neox's form."""

    def __init__(self, engine: Any, cleanup: ExitStack, train_step: Callable[..., Any]) -> None:
        super().__init__(engine, cleanup)
        self._train_step = train_step

    def _train(self, batch: Iterable[Any]) -> Tensor | None:
        engine, before = self.engine, self.engine.global_steps
        losses, _ = self._train_step(
            data_iterator=iter(batch),
            model=engine,
            optimizer=engine.optimizer,
            lr_scheduler=engine.lr_scheduler,
        )
        if engine.global_steps != before + 1:
            raise ValueError(
                f"train_step made {engine.global_steps - before} optimizer steps instead of one. "
                f"It must call model.step() after each of {engine.gradient_accumulation_steps()} "
                "micro-batches."
            )
        loss = losses.get("lm_loss")
        return None if loss is None else torch.as_tensor(loss).detach()

    def forward(self, batch: Any) -> Tensor | None:
        raise NotImplementedError("A step in gpt-neox's form cannot be run in part.")
