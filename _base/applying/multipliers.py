"""Forward multipliers, as hooks.

They are plain objects with no tensors and no closures, so they follow a model through
``deepcopy``, ``pickle``, ``torch.compile`` and sharding, and leave its weights as they are.
"""

from __future__ import annotations

from collections.abc import Callable, MutableMapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


@dataclass(frozen=True, kw_only=True)
class Multiplier:
    """One change to the forward pass of a plain model.

    Attributes:
        module: The name of the module.
        on: What ``value`` does there. It multiplies the module's "input" or "output", the "logits"
            of its attention, the "default_scale" of a fused attention that is given none, or the
            "queries" of an ``nn.MultiheadAttention``. Or it is the new
            value of an "attribute", or of the scale in the module's "sdpa" calls. Or it
            multiplies a "parameter" wherever the module's own code reads it.
        value: The number.
        attribute: The name of that attribute in the module, or of that parameter in the model.
    """

    module: str
    on: Literal[
        "input", "output", "attribute", "sdpa", "logits", "default_scale", "queries", "parameter"
    ]
    value: float
    attribute: str = ""

    def __post_init__(self) -> None:
        if self.on not in ("input", "output", "attribute", "parameter", *_FORWARDS):
            raise ValueError(f"A multiplier cannot be on {self.on!r}.")

    def attach(self, model: nn.Module) -> None:
        """Make the change in ``model``."""
        module: Any = model.get_submodule(self.module)
        if self.on == "attribute":
            if not isinstance(getattr(module, self.attribute, None), int | float):
                raise ValueError(f"{self.module} keeps no number in {self.attribute!r}.")
            setattr(module, self.attribute, self.value)
        elif self.on == "input":
            module.register_forward_pre_hook(ScaleInput(self.value), with_kwargs=True)
        elif self.on == "output":
            module.register_forward_hook(ScaleOutput(self.value))
        elif self.on == "parameter":
            path, _, key = self.attribute.rpartition(".")
            ScaledParameter(model.get_submodule(path), key, self.value).attach(module)
        else:
            module.forward = _FORWARDS[self.on](module, self.value, vars(module).get("forward"))
            if self.on == "queries":
                module.register_forward_pre_hook(keep_called)


TRACED: set[str] = set()


def note_traced(label: str) -> None:
    """Runs once, as torch.compile traces: the compiled code itself must have no side effect."""
    TRACED.add(label)


@dataclass(eq=False)
class ScaleInput:
    """Scaling a linear layer's input scales its weight and spares its bias.

    Attributes:
        label: If there is one, a call in training is noted: in ``was_called``, or in ``TRACED``.
        is_exported: It is part of a graph that runs without it, such as a traced pipeline stage.
    """

    factor: float
    label: str = ""
    was_called: bool = False
    is_exported: bool = False

    def __call__(self, module: nn.Module, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
        if torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling():
            self.is_exported = True
        if self.label and torch.is_grad_enabled():
            if torch.compiler.is_compiling():
                note_traced(self.label)
            else:
                self.was_called = True
        if args:
            return (args[0] * self.factor, *args[1:]), kwargs
        key = "input" if "input" in kwargs else next(iter(kwargs))
        return args, {**kwargs, key: kwargs[key] * self.factor}


@dataclass(frozen=True)
class ScaleOutput:
    """Scales a module's output, or the first of several."""

    factor: float

    def __call__(self, module: nn.Module, args: tuple, output: Any) -> Any:
        if isinstance(output, Tensor):
            return output * self.factor
        if type(output) in (tuple, list):
            return type(output)([output[0] * self.factor, *output[1:]])
        if isinstance(output, MutableMapping):
            first = next(iter(output))
            output[first] = output[first] * self.factor
            return output
        raise TypeError(
            f"Cannot scale the {type(output).__name__} that {type(module).__name__} returns. "
            "Name a module that returns a tensor or a tuple, such as its last layer."
        )


def _forward(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    """What the module's ``forward`` was before this wrapper took its place."""
    if wrapper.inner is not None:
        return wrapper.inner(*args, **kwargs)
    return type(wrapper.module).forward(wrapper.module, *args, **kwargs)


@dataclass(frozen=True)
class ScaledSdpa:
    """A module's ``forward``, with a given scale in its ``scaled_dot_product_attention`` calls."""

    module: nn.Module
    scale: float
    inner: Callable[..., Any] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with _SdpaScale(self.scale):
            return _forward(self, *args, **kwargs)


def is_flex(func: Any, args: tuple) -> bool:
    """Whether this is the operator behind ``flex_attention``. Its sixth argument is the scale."""
    return getattr(func, "__name__", "") == "flex_attention" and len(args) > 5


class _SdpaScale(TorchFunctionMode):
    def __init__(self, scale: float) -> None:
        super().__init__()
        self.scale = scale

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention:
            kwargs = {**kwargs, "scale": self.scale}
        elif is_flex(func, args):
            args = (*args[:5], self.scale, *args[6:])
        return func(*args, **kwargs)


@dataclass(frozen=True)
class ScaledLogits:
    """A module's ``forward``, with a factor on what goes into its softmax."""

    module: nn.Module
    factor: float
    inner: Callable[..., Any] | None = None
    only_by_default: bool = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with _LogitFactor(self.factor, self.only_by_default):
            return _forward(self, *args, **kwargs)


class _LogitFactor(TorchFunctionMode):
    def __init__(self, factor: float, only_by_default: bool) -> None:
        super().__init__()
        self.factor, self.only_by_default = factor, only_by_default

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_default = func is F.scaled_dot_product_attention and kwargs.get("scale") is None
        if self.only_by_default and not is_default:
            return func(*args, **kwargs)
        if func is F.scaled_dot_product_attention:
            query = args[0] if args else kwargs["query"]
            scale = kwargs.get("scale") or query.shape[-1] ** -0.5
            kwargs = {**kwargs, "scale": scale * self.factor}
        elif is_flex(func, args):
            args = (*args[:5], args[5] * self.factor, *args[6:])
        elif func in (F.softmax, torch.softmax, Tensor.softmax):
            # A masked row of the lowest finite number must not become one of infinities.
            lowest = torch.finfo(args[0].dtype).min
            args = ((args[0] * self.factor).clamp(min=lowest), *args[1:])
        return func(*args, **kwargs)


@dataclass(frozen=True)
class ScaledQueries:
    """The ``forward`` of an ``nn.MultiheadAttention``, which has no scale to set.

    Scaling the query rows of its projection is the same thing. For the length of the call, the
    scaled tensors stand in the instance's ``__dict__``, which Python reads before the parameters.
    """

    module: nn.MultiheadAttention
    factor: float
    inner: Callable[..., Any] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module, rows = self.module, self.module.embed_dim
        scaled = {
            name: torch.cat([tensor[:rows] * self.factor, tensor[rows:]])
            for name in ("in_proj_weight", "q_proj_weight", "in_proj_bias")
            if (tensor := getattr(module, name)) is not None
        }
        module.__dict__.update(scaled)
        try:
            return _forward(self, *args, **kwargs)
        finally:
            for name in scaled:
                module.__dict__.pop(name, None)


@dataclass(frozen=True, eq=False)
class ScaledParameter:
    """Scales one use of any parameter: of a raw one, or of a tied table as the readout.

    While the reading module runs, the scaled tensor stands in its owner's ``__dict__``.
    """

    owner: nn.Module
    key: str
    factor: float

    def attach(self, reader: nn.Module) -> None:
        reader.register_forward_pre_hook(_Phase(self, "show"))
        reader.register_forward_hook(_Phase(self, "hide"), prepend=True, always_call=True)
        if self.owner is not reader:  # The owner's own call is another use.
            self.owner.register_forward_pre_hook(_Phase(self, "suspend"), prepend=True)
            self.owner.register_forward_hook(_Phase(self, "resume"))

    def _show(self, *_: Any) -> None:
        vars(self.owner)[self.key] = getattr(self.owner, self.key) * self.factor

    def _hide(self, *_: Any) -> None:
        vars(self.owner).pop(self.key, None)

    def _suspend(self, *_: Any) -> None:
        if self.key in vars(self.owner):
            vars(self.owner)[f"_scaled_{self.key}"] = vars(self.owner).pop(self.key)

    def _resume(self, *_: Any) -> None:
        if f"_scaled_{self.key}" in vars(self.owner):
            vars(self.owner)[self.key] = vars(self.owner).pop(f"_scaled_{self.key}")


@dataclass(frozen=True, eq=False)
class _Phase:
    """One hook of a ``ScaledParameter``. ``torch.load`` would refuse a bound method."""

    scaled: ScaledParameter
    name: Literal["show", "hide", "suspend", "resume"]

    def __call__(self, *_: Any) -> None:
        own = self.scaled
        phases = {"show": own._show, "hide": own._hide, "suspend": own._suspend}
        phases.get(self.name, own._resume)()


_FORWARDS: dict[str, Any] = {
    "sdpa": ScaledSdpa,
    "logits": ScaledLogits,
    "default_scale": partial(ScaledLogits, only_by_default=True),
    "queries": ScaledQueries,
}


def keep_called(module: nn.Module, args: tuple) -> None:
    """A hook that does nothing: ``nn.TransformerEncoderLayer`` skips the ``forward`` of its
    children at inference, unless one of them has a hook."""


HOOKS: tuple[Any, ...] = (
    *(ScaleInput, ScaleOutput, ScaledSdpa, ScaledLogits, ScaledQueries, ScaledParameter),
    *(_Phase, keep_called),
)
"""All that the pickle of a model with multipliers may name."""
