"""The samples of one watched run. Nothing here runs inside the real passes, and nothing raises.

A sample reads the weights, the gradients and the optimizer's settings around one update. Its
activations and effective updates come from a side pass, just before the step's first real one.
"""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

import psutil
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ..._base.names import unwrapped
from ..._base.ranks import gather, rank_and_size
from ..._base.sharding import full_size, is_sharded, master_reader, reshard
from ..._base.wrappers import is_a, is_deepspeed
from ..engines import PendingUpdate
from ..recording.plan import RecordingPlan
from ..recording.recorder import Recorder
from ..recording.rows import Key
from .calls import before_training_calls, made_since_last_call
from .limits import is_capturing
from .loop import Loop, are_zeros
from .run_folder import RunFolder, sketch
from .side_pass import SidePass
from .spectra import Spectra

_LOG = logging.getLogger("mupcheck")
_MAY_BE_ATTENTION = re.compile("mm|softmax|attention", re.IGNORECASE)
_HOST_COPIES = 5
"""The weights at init, their masters, the masters' change, and before the step and a side pass."""
_UNSEEN = (
    "the model was not seen to run in training mode, so only weights, gradients and settings are "
    "recorded. Call model.train(). If the model is called inside a compiled function or a CUDA "
    "graph, give watch an `example`."
)
_CAPTURED = (
    "a CUDA graph is being captured, and its replays cannot be seen. For activations, give watch "
    "an `example`. If the optimizer's step is in the graph too, nothing more is recorded."
)
_NO_MEMORY = (
    "the host has too little free memory for copies of the weights, so only gradients and "
    "settings are recorded."
)


class WatchedRun:
    """Listens to a loop, and appends the samples that are due to the run's folder.

    Attributes:
        is_sampling: Whether the running step is being recorded.
    """

    def __init__(
        self,
        loop: Loop,
        plan: RecordingPlan,
        folder: RunFolder,
        is_due: Callable[[int], bool],
        steps_taken: int | None,
        example: Any,
    ) -> None:
        self.is_sampling = False
        self._loop, self._model, self._plan, self._folder = loop, loop.model, plan, folder
        self._is_due, self._steps_given, self._example = is_due, steps_taken, example
        self._t = 0
        """The running step. It is found once training begins: a checkpoint may yet be loaded."""
        self._recorder: Recorder | None = None
        self._has_room = self._hears_calls = True
        self._logged: set[str] = set()
        self._listening = ExitStack()
        self._reset()

    def _reset(self) -> None:
        self._has_begun = self._has_moved = self._is_skipped = self._has_failed = False
        self._spectra: Spectra | None = None
        self._called: list[nn.Module] = []
        self._postponed: list[tuple[nn.Module, tuple[Any, ...], dict[str, Any]]] = []
        self._was_heard = False

    @contextmanager
    def step(self) -> Iterator[None]:
        self._reset()
        self.is_sampling = not self._t or self._is_due(self._t)
        with self._listening:
            if self._is_captured():
                self.skip()
            elif self.is_sampling and self._example is not None:
                self._pass_example()
            elif self.is_sampling and self._hears_calls:
                self._listening.enter_context(before_training_calls(self._model, self._on_call))
            yield
        if self._is_skipped or not self._t:
            return
        if self.is_sampling and self._has_moved:
            self._finish()
        self._t += 1

    def observe(self, update: PendingUpdate, built_lr: float | None = None) -> None:
        if self._is_skipped or self._is_captured():
            return
        postponed, self._postponed = self._postponed, []
        for call in postponed:
            self._on_call(*call)
        with self.guard():
            if not self._t and are_zeros(p.grad for p in self._model.parameters()):
                self.skip()  # It only makes the optimizer's state, to load a checkpoint into.
            elif recorder := self._begun():
                self._has_moved = True
                recorder.observe(update, built_lr if self._t == 1 else None)

    def skip(self) -> None:
        self._is_skipped = True

    def _is_captured(self) -> bool:
        """Reading a value now would break the capture, and our kernels would be replayed."""
        if is_capturing():
            self._log(_CAPTURED)
        return is_capturing()

    @contextmanager
    def guard(self) -> Iterator[None]:
        """A failure inside costs the running sample, and nothing else."""
        try:
            yield
        except Exception as error:
            self._has_failed = True
            self._log(f"a sample was not recorded. {type(error).__name__}: {error}", error)

    def _log(self, message: str, error: Exception | None = None) -> None:
        """Not as a Python warning, which a run may turn into an error."""
        if message not in self._logged:
            self._logged.add(message)
            _LOG.warning("mupcheck.watch, at step %d (training goes on): %s", self._t, message)
            _LOG.debug("The traceback:", exc_info=error)

    @cached_property
    def _gather(self) -> Callable[[Any], list[Any]]:
        """Ranks that each hold the whole model exchange nothing: rank 0 records its own batch."""
        is_shared = (
            any(map(is_deepspeed, self._loop.optimizers))
            or any(map(is_sharded, self._model.parameters()))
            or any(is_a(part, "FSDPModule", "SyncBatchNorm") for part in self._model.modules())
        )
        return gather if is_shared else lambda own: [own]

    def _begun(self) -> Recorder | None:
        """The recorder, with the running step begun, or None if that is no sample."""
        if not self._t:
            self._start()
        if self.is_sampling and self._recorder and not self._has_begun:
            self._has_begun = True
            self._recorder.begin(at_init=self._t == 1)
            if self._has_room:
                reshard(self._model)
                if self._starts_at_init:
                    self._recorder.follow_masters(master_reader(self._model))
                self._spectra = Spectra(self._trained(), self.guard)
        return self._recorder if self.is_sampling else None

    def _start(self) -> None:
        given = self._steps_given
        self._t = 1 + (self._loop.steps_taken if given is None else given)
        self._starts_at_init, self.is_sampling = self._t == 1, self._is_due(self._t)
        reshard(self._model)
        self._has_room = all(self._gather(_fits_on_host(self._model)))
        if not self._has_room:
            self._log(_NO_MEMORY)
        self._recorder = Recorder(
            self._model,
            self._plan,
            in_pieces=True,
            initial="host" if self._starts_at_init and self._has_room else "nowhere",
            watching=True,
        )
        if rank_and_size()[0] == 0:
            weights = None if given is not None else sketch(self._trained().values())
            if problem := self._folder.begin(self._t - 1, weights):
                self._log(problem)

    def _trained(self) -> dict[str, Tensor]:
        named = self._model.named_parameters()
        return {unwrapped(name): p for name, p in named if p.requires_grad and not is_lazy(p)}

    def _pass_example(self) -> None:
        example = self._example
        if isinstance(example, Mapping):
            self._on_call(self._model, (), dict(example))
        else:
            self._on_call(self._model, example if isinstance(example, tuple) else (example,), {})
        with self.guard():
            reshard(self._model)

    def _on_call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Only a module's first call in a step is repeated, so only the first micro-batch."""
        self._was_heard = True
        if module in self._called or self._is_captured():
            return
        if any(map(is_lazy, module.parameters())):  # The real call draws its weights.
            self._postponed.append((module, args, kwargs))
            return
        self._called.append(module)
        with self.guard():
            if recorder := self._begun():
                self._side_pass(recorder, module, args, kwargs)
        if module is self._model or not self.is_sampling:
            self._listening.close()

    def _side_pass(
        self, recorder: Recorder, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        if not self._has_room:
            return
        side_pass = None
        with self.guard():
            between = made_since_last_call((args, kwargs)) if len(self._called) > 1 else ()
            if self._t == 1 and any(map(_MAY_BE_ATTENTION.search, between)):
                recorder.collector.add(Key("opaque", ""), 1.0)
            side_pass = SidePass(module, args, kwargs)
        if all(self._gather(not self._has_failed)) and side_pass:
            side_pass.run(recorder)
        if recorder.failure:
            raise recorder.failure

    def _finish(self) -> None:
        """Every rank takes part in each exchange, also one that has failed."""
        recorder = self._recorder
        if recorder is None:
            return
        with self.guard():
            for key, value in (self._spectra.measure() if self._spectra else {}).items():
                recorder.collector.add(key, value)
            if len(self._called) > 1:  # What a part returns need not be the model's output.
                recorder.collector.drop("reaches_output")
            recorder.collector.fetch()
        if not self._was_heard:
            self._hears_calls = False
            self._log(_UNSEEN)
        with self.guard():
            if all(self._gather(not self._has_failed)):
                rows = recorder.end(self._gather)
                if rank_and_size()[0] == 0:
                    self._folder.append(self._t, rows, sketch(self._trained().values()))


def _fits_on_host(model: nn.Module) -> bool:
    """Running out of the host's memory would end the job, with no exception to catch."""
    held = [p for p in (*model.parameters(), *model.buffers()) if not is_lazy(p)]
    entries = sum(map(full_size, held))
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE") or max(torch.cuda.device_count(), 1))
    return _HOST_COPIES * 4 * entries * ranks < psutil.virtual_memory().available
