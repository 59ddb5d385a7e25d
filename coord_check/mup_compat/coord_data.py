"""``get_coord_data`` as the mup package has it, on this package's recorder."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._base.arguments import require_count
from ..._base.isolation import isolated
from ..._base.progress import with_progress
from ..engines.arguments import validate_models
from ..engines.base import Engine, ModelFactory, Objective, OptimizerFactory
from ..engines.batches import kept
from ..engines.objective import make_objective
from ..engines.optimizers import unpack_optimizers
from ..engines.plain import TorchEngine
from ..recording.plan import RecordingPlan
from ..recording.recording import Recording
from ..recording.statistics import Choices, resolve
from ..runs.driver import Driver
from ..runs.task import Task

_LOSSES = {"xent": F.cross_entropy, "mse": F.mse_loss, "nll": F.nll_loss, "l1": F.l1_loss}
_OPTIMIZERS = {"sgd": "SGD", "adam": "Adam", "adamw": "AdamW"}


@isolated()
def get_coord_data(
    models: Mapping[Any, ModelFactory],
    dataloader: Iterable[Any],
    optimizer: str | OptimizerFactory = "sgd",
    lr: float | None = None,
    mup: bool = True,
    filter_trainable_by_name: Callable[[str], bool] | None = None,
    *,
    nsteps: int = 3,
    dict_in_out: bool = False,
    flatten_input: bool = False,
    flatten_output: bool = False,
    output_name: str = "loss",
    lossfn: str | Callable[[Any, Any], Tensor] = "xent",
    filter_module_by_name: Callable[[str], bool] | None = None,
    fix_data: bool = True,
    cuda: bool | None = None,
    nseeds: int = 1,
    output_fdict: Choices | None = None,
    input_fdict: Choices | None = None,
    param_fdict: Choices | None = None,
    show_progress: bool = True,
    one_hot_target: bool = False,
) -> pd.DataFrame:
    """Train each model for a few steps and return the size of its activations.

    This takes the arguments of ``mup.coord_check.get_coord_data`` and returns its columns, followed
    by ``seed`` and ``call`` (which of a module's calls in a forward pass). For a verdict, use
    ``check``, which also measures updates.

    Unlike in mup, every width is seeded anew and gets the same batches, Adam and AdamW by name run
    fused, and the last step has no backward pass, since nothing would see its update.

    Args:
        models: Each width's factory, called with no arguments.
        dataloader: Batches of ``(input, target)``, or dicts with ``dict_in_out``.
        optimizer: ``"sgd"``, ``"adam"``, ``"adamw"``, or a function from a model to its optimizer.
        lr: By default 0.1 for SGD and 1e-3 otherwise.
        mup: Use mup's optimizers, which need ``mup.set_base_shapes``, rather than torch's.
        filter_trainable_by_name: Which parameters to train.
        nsteps: The number of forward passes recorded; ``t=1`` is before any update.
        dict_in_out: Call ``model(**batch)``, and take the loss from its output.
        flatten_input: Reshape inputs to ``(batch, -1)``.
        flatten_output: Reshape outputs to ``(-1, classes)``.
        output_name: The loss's key in a dict output. In a tuple the loss comes first.
        lossfn: ``"xent"``, ``"mse"``, ``"nll"``, ``"l1"`` or ``lossfn(output, target)``.
        filter_module_by_name: Which modules to record.
        fix_data: Repeat the first batch at every step.
        cuda: True for CUDA, False for the CPU; by default, the best device present.
        nseeds: Runs for each width.
        output_fdict: Statistics of outputs, as ``{column: name or callable}``; by default ``l1``.
        input_fdict: The same for inputs.
        param_fdict: The same for parameters.
        show_progress: Show a progress bar on standard error.
        one_hot_target: Turn class labels into one-hot vectors, for ``"mse"`` or ``"l1"``.
    """
    if dict_in_out and (flatten_input or flatten_output or one_hot_target or lossfn != "xent"):
        warnings.warn(
            "With dict_in_out the model computes its own loss, so lossfn, one_hot_target, "
            "flatten_input and flatten_output have no effect.",
            stacklevel=3,
        )
    if not dict_in_out and output_name != "loss":
        warnings.warn("output_name has no effect without dict_in_out.", stacklevel=3)
    validate_models(models)
    require_count("nsteps", nsteps, 1)
    require_count("nseeds", nseeds, 1)
    engine = TorchEngine(device_for(cuda))
    if engine.device.type != "cpu":  # Only the CPU's generator gives the weights that mup gets.
        models = {width: partial(_build_on_cpu, factory) for width, factory in models.items()}
    chosen = ChosenOptimizer(optimizer, lr, mup, filter_trainable_by_name, fused=True)
    loss = (dict_in_out, output_name, lossfn, flatten_input, flatten_output, one_hot_target)
    objective, batches = mup_objective(*loss), _batches(dataloader, nsteps, fix_data)
    fdicts = (output_fdict, input_fdict, param_fdict)
    frame = record_like_mup(
        engine,
        chosen,
        objective,
        models,
        batches,
        nseeds,
        fdicts,
        filter_module_by_name,
        show_progress,
    )
    return frame.assign(optimizer=chosen.name, lr=chosen.lr)


def _build_on_cpu(factory: ModelFactory) -> Any:
    with torch.device("cpu"):
        return factory()


def device_for(cuda: bool | None) -> str | None:
    if cuda and not torch.cuda.is_available():
        warnings.warn("cuda=True, but there is no CUDA device; using another.", stacklevel=4)
        return None
    return None if cuda is None else "cuda" if cuda else "cpu"


class ChosenOptimizer:
    """An optimizer factory from mup's arguments, which knows the ``name`` and ``lr`` that ran."""

    def __init__(
        self,
        optimizer: str | OptimizerFactory,
        lr: float | None,
        mup: bool,
        trainable: Callable[[str], bool] | None,
        *,
        fused: bool = False,
    ) -> None:
        self._optimizer, self._mup, self._trainable, self._fused = optimizer, mup, trainable, fused
        self.name, self.lr = str(optimizer), lr
        if callable(optimizer):
            if lr is not None or not mup:
                message = "`lr` and `mup` have no effect on an optimizer that you build yourself."
                warnings.warn(message, stacklevel=4)
        elif optimizer not in _OPTIMIZERS:
            raise ValueError(
                f"Unknown optimizer {optimizer!r}. Use 'sgd', 'adam', 'adamw', "
                "or a function that takes a model and returns its optimizer."
            )
        elif lr is None:
            self.lr = 0.1 if optimizer == "sgd" else 1e-3

    def __call__(self, model: nn.Module) -> Any:
        named = dict(model.named_parameters())
        chosen = {n: p for n, p in named.items() if not self._trainable or self._trainable(n)}
        if not chosen:
            raise ValueError("No parameter is left to train. Check filter_trainable_by_name.")
        if not callable(self._optimizer):
            return self._named(self._optimizer, chosen)
        for name in named.keys() - chosen.keys():
            named[name].requires_grad_(False)
        built = self._optimizer(model)
        first = unpack_optimizers(built)[0][0]
        self.name, self.lr = type(first).__name__.lower(), first.defaults.get("lr")
        return built

    def _named(self, name: str, parameters: dict[str, nn.Parameter]) -> torch.optim.Optimizer:
        options: dict[str, Any] = {"lr": self.lr}
        if self._fused and name != "sgd" and all(map(_can_fuse, parameters.values())):
            options["fused"] = True
        if not self._mup:
            return getattr(torch.optim, _OPTIMIZERS[name])(parameters.values(), **options)
        import mup

        for key, parameter in parameters.items():
            if not hasattr(parameter, "infshape"):
                raise ValueError(
                    f"mup=True needs base shapes, and {key} has none. Call mup.set_base_shapes in "
                    "the factory, pass mup=False, or pass your own `optimizer` function."
                )
        return getattr(mup, f"Mu{_OPTIMIZERS[name]}")(parameters.values(), **options)


def _can_fuse(parameter: Tensor) -> bool:
    plain = parameter.dtype in (torch.float32, torch.float64) and parameter.is_contiguous()
    return plain and parameter.device.type in ("cpu", "cuda")


def mup_objective(
    dict_in_out: bool,
    output_name: str,
    lossfn: str | Callable[[Any, Any], Tensor],
    flatten_input: bool,
    flatten_output: bool,
    one_hot_target: bool,
) -> Objective:
    if not callable(lossfn) and lossfn not in _LOSSES:
        raise ValueError(
            f"Unknown lossfn {lossfn!r}. Use a callable or one of: {', '.join(_LOSSES)}."
        )
    loss: Any = lossfn if callable(lossfn) else _LOSSES[lossfn]

    def prepared_loss(output: Any, target: Any) -> Tensor:
        if flatten_output:
            output = output.flatten(end_dim=-2)
        # mup 1.0.0 does this unasked for "mse", which could not take class labels otherwise.
        labels = lossfn == "mse" and not target.is_floating_point() and target.shape != output.shape
        if one_hot_target or labels:
            target = F.one_hot(target, output.shape[-1]).to(output.dtype)
        if flatten_output and isinstance(target, Tensor) and len(target) != len(output):
            target = target.flatten(end_dim=-2 if target.is_floating_point() else -1)
        return loss(output, target)

    def from_pair(model: Callable[..., Any], batch: Any) -> Tensor:
        if isinstance(batch, Mapping):
            raise TypeError("The batches are dicts. Pass dict_in_out=True.")
        x, target = batch
        return make_objective(prepared_loss)(model, (x.flatten(1) if flatten_input else x, target))

    return make_objective(None, output_name) if dict_in_out else from_pair


def _batches(dataloader: Iterable[Any], steps: int, fix_data: bool) -> list[Any]:
    batches = [kept(batch) for batch in itertools.islice(dataloader, 1 if fix_data else steps)]
    if not batches:
        raise ValueError("The dataloader has no batches. A generator may have been used up.")
    if not fix_data and len(batches) < steps:
        warnings.warn(f"The data ends after {len(batches)} of {steps} steps.", stacklevel=4)
    return batches * steps if fix_data else batches


def record_like_mup(
    engine: Engine,
    optimizer: OptimizerFactory | None,
    objective: Objective,
    models: Mapping[Any, ModelFactory],
    batches: Sequence[Any],
    seeds: int,
    fdicts: Sequence[Choices | None],
    keep: Callable[[str], bool] | None,
    progress: bool,
) -> pd.DataFrame:
    """Every run's rows, in mup's order. The columns ``optimizer`` and ``lr`` are left to fill."""
    outputs, inputs, parameters = map(
        resolve, (["l1"] if fdicts[0] is None else fdicts[0], *fdicts[1:])
    )
    plan = RecordingPlan(
        outputs=outputs, inputs=inputs, parameters=parameters, keep=keep, diagnose=False
    )
    driver = Driver(
        engine=engine, optimizer=optimizer, objective=objective, batch=batches.__getitem__
    )
    runs = list(itertools.product(range(seeds), models))
    show, rows = progress and engine.rank == 0, []
    with engine.session():
        for seed, width in with_progress(runs, lambda run: f"width {run[1]}", show):
            driver.train(
                models[width], Task(recording := Recording(plan, range(len(batches)), seed))
            )
            rows += [row | {"width": width, "seed": seed} for row in recording.rows]
    if not rows:
        raise ValueError("Nothing was recorded. Check filter_module_by_name and output_fdict.")
    frame = pd.DataFrame(rows).drop(columns="quantity")
    first, last = ["width", "module", "t"], ["optimizer", "lr", "seed", "call"]
    statistics = [column for column in frame if column not in first + last]
    return frame.reindex(columns=first + statistics + last)
