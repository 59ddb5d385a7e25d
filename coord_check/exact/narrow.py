"""The narrow run: all that a twin is built from, and compared with."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ..._base import ranks
from ..._base.names import is_within
from ..tolerances import SPARSE
from ..tracing.graph import Call, Node, Site
from ..tracing.interceptor import Interceptor
from ..tracing.operations import Operation
from .constants import ConstantRecorder, Constants
from .measuring import Graph, GraphBuilder
from .moments import moments
from .rehearsal import Head
from .twin_run import ObstacleError, StepRecord, TwinRun

_OF_ONE_RANK = ("drawn", "values", "stand_ins", "buffers", "constants")


class Narrow(TwinRun):
    """Records ``steps`` updates, or up to ``most_steps`` while a parameter has yet to move.

    Biases are set to zero first. Torch draws them smaller in wider models, which is harmless, but
    would part the two models.

    Attributes:
        drawn: The parameters as the model's own code made them.
        values: The parameters before each step, and after the last.
        real: The graph of the untouched model.
        generic: The graph with small random values where matrices start at zero, so that
            what lies behind those can be seen. ``stand_ins`` has these values.
        constants: Of the generic pass, and then of each step.
    """

    def __init__(self, steps: int, most_steps: int) -> None:
        super().__init__()
        self._fewest, self._most = steps, most_steps
        self.drawn: dict[str, Tensor] = {}
        self.values: list[dict[str, Tensor]] = []
        self.stand_ins: dict[str, Tensor] = {}
        self.buffers: dict[str, Tensor] = {}
        self.biases: set[str] = set()
        self.trainable: set[str] = set()
        self.real, self.generic = Graph(), Graph()
        self.constants: list[Constants] = []
        self.steps: list[StepRecord] = []
        self._waiting: dict[str, bool] = {}
        self._owners: list[int] = []
        """For each rank, the first that holds the same weights. Megatron's hold plain slices."""
        self._of_ranks: dict[int, dict[str, Any]] = {}

    def take_own_slices(self) -> None:
        """A script's ranks are all handed rank 0's run."""
        if self._of_ranks:
            vars(self).update(self._of_ranks.get(self._owners[ranks.rank_and_size()[0]], {}))

    def _read_all(self) -> dict[str, Tensor]:
        return {name: self.read(name).cpu() for name in self._live.parameters}

    def _prepare(self) -> None:
        live = self._live
        self.rehearse(builder := GraphBuilder(live.interceptor))
        self.real, self.drawn = builder.graph, self._read_all()
        self.buffers = {name: b.to("cpu", copy=True) for name, b in live.buffers().items()}
        self.trainable = {name for name, p in live.parameters.items() if p.requires_grad}
        generator = torch.Generator().manual_seed(0)
        for name, value in self.drawn.items():
            if value.ndim == 1 and ("bias" in name.split(".")[-1] or name in self.real.biases):
                self.biases.add(name)
            elif value.ndim > 1 and value.count_nonzero() < SPARSE * value.numel():
                size = moments(value).rms or 0.5 / max(value.shape) ** 0.5
                noise = torch.randn(value.shape, generator=generator, device="cpu").to(value) * size
                self.stand_ins[name] = value.where(value != 0, noise)
        zeros = {name: torch.zeros_like(self.drawn[name]) for name in sorted(self.biases)}
        self.values = [self.drawn | zeros]
        self._write_all(zeros)
        self._trace_generic()
        marks = live.training.gather([hash(moments(value)) for value in self.drawn.values()])
        self._owners = [marks.index(own) for own in marks]
        self.is_split = any(self._owners)

    def _write_all(self, values: dict[str, Tensor]) -> None:
        for name, value in values.items():
            self.write(name, value)

    def _trace_generic(self) -> None:
        self._write_all(self.stand_ins)
        self.rehearse(measured := _GenericPass(self._live.interceptor, self.real))
        self.generic, self.constants[:1] = measured.graph, [measured.recorder.constants]
        self._write_all({name: self.drawn[name] for name in self.stand_ins})

    def _note_later_call(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        training = self._live.training
        if self.steps or self.head or self._live.first_call.module is not training.model:
            return
        path = next(path for path, own in training.model.named_modules() if own is module)
        name = training.name(path) or ""
        has_run = any(is_within(site.module, name) for site in self.real.nodes)
        if not has_run and any(p.ndim > 1 for p in module.parameters()):
            self.head = Head.of(Call(module, name, 0), path, args, kwargs, self._output_shapes())

    def _output_shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: value.shape for name, value in self.real.outputs.items()}

    def _find_head(self, record: StepRecord) -> None:
        live = self._live
        if self.steps or live.first_call.module is not live.training.model:
            return
        for path, parameter in live.training.model.named_parameters():
            name = live.interceptor.names.of(parameter) or ""
            owner, _, key = path.rpartition(".")
            is_unseen = name in record.gradients and not live.interceptor.names.is_applied(name)
            if self.head is None and key == "weight" and is_unseen:
                self.head = Head.of_weight(owner, name, self.drawn[name], self._output_shapes())
        self.head = self.broadcast(self.head)
        if self.head:
            self._postpone(self._trace_with_head)

    def _trace_with_head(self) -> None:
        """The first step has shown that the forward pass goes on after the model's."""
        live = self._live
        buffers = {name: buffer.clone() for name, buffer in live.buffers().items()}
        live.load_buffers(self.buffers)
        self._write_all(self.drawn)
        self.rehearse(builder := GraphBuilder(live.interceptor))
        self.real = builder.graph
        self._write_all({name: self.values[0][name] for name in sorted(self.biases)})
        self._trace_generic()
        self._write_all(self.values[-1])
        live.load_buffers(buffers)

    def _reconcile(self) -> None:
        super()._reconcile()
        self.real.sizes = self.broadcast(self.real.sizes)
        if self._live.training.run is None:
            for owner in sorted(set(self._owners) - {0}):
                own = {key: vars(self)[key] for key in _OF_ONE_RANK}
                self._of_ranks[owner] = ranks.broadcast(own, owner)

    def _begin_step(self) -> None:
        if not self.done:
            self._recorder = ConstantRecorder(self.real)

    def _run(self, site: Site, operation: Operation) -> Any:
        self._recorder.record(site, operation)
        return operation.run()

    def _end_step(self, record: StepRecord) -> None:
        self.steps.append(record)
        self.constants.append(self._recorder.constants)
        self.values.append(self._read_all())
        del self._recorder
        for name in record.gradients.keys() & record.settings.keys():
            moved = record.gradients[name].any() and record.settings[name].get("lr") != 0
            self._waiting[name] = self._waiting.get(name, True) and not moved
        seen = set().union(*self._live.training.gather(set(record.gradients)))
        if unseen := [name for name, size in record.applied.items() if size and name not in seen]:
            raise ObstacleError(unseen[0], "its gradient was made where it could not be seen")
        if not all(value.isfinite().all() for value in self.values[-1].values()):
            raise ObstacleError("", "the narrow model diverged")
        needed = self._most if any(self._waiting.values()) else self._fewest
        self.done |= len(self.steps) >= needed


class _GenericPass(GraphBuilder):
    def __init__(self, interceptor: Interceptor, real: Graph) -> None:
        super().__init__(interceptor, measure=True)
        self.recorder = ConstantRecorder(real)

    def execute(self, node: Node, operation: Operation) -> Any:
        self.recorder.record(node.site, operation)
        return super().execute(node, operation)
