"""Move forward multipliers into the weights of a plain model, and out of them again.

Where an attention scale or a branch's multiplier belongs is found by trial: of the tensors that
could take it, those that give the module's output back do. The whole outputs are then compared.
"""

from __future__ import annotations

import copy
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._base.names import parent_of, unwrapped
from .._base.random_state import private_rng
from .._base.sharding import gathered, whole
from .heads import head_count, head_size
from .multipliers import Effect, find_scaled
from .names import named_tensors, starred
from .saving import is_note
from .trace import call, scaling_of, tensors_in, trace

# Of the largest output. Half precision rounds every folded weight anew.
_TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 5e-2}
_TOLERANCE = 1e-4
_RECORD = "mupcheck_folds"
# Several layers may write a branch's output together, as routed and shared experts do.
_LAST_LAYERS = re.compile(
    r"(^|\.)(o_proj|out_proj|c_proj|down_proj|dense|dense_4h_to_h|fc2|fc_out|wo)(\.|_bias$|$)"
)


class Fold(NamedTuple):
    """A factor on a parameter, or on the first ``rows`` of each ``period`` along its ``axis``."""

    name: str
    factor: float
    axis: int = 0
    rows: int = 0
    period: int = 0

    def apply(self, tensor: Tensor) -> None:
        if self.rows:
            tensor = tensor.movedim(self.axis, 0).unflatten(0, (-1, self.period))[:, : self.rows]
        tensor.mul_(self.factor)


def fold_multipliers(model: nn.Module, build: Callable[[], nn.Module], example: Any) -> nn.Module:
    """A plain model that computes what a scaled one does, with the multipliers in its weights.

    Args:
        model: A scaled model, perhaps compiled or in DDP. It is not changed.
        build: Makes the plain model, of the same size and on the same device. It may untie a head.
        example: An input on which the two are compared, in eval mode.

    Raises:
        ValueError: No weight can carry one of the multipliers.
    """
    if (found := find_scaled(model)) is None:
        raise ValueError("this is not a model that a Parametrization built")
    scaled, applied = found
    with private_rng(), torch.no_grad():
        inner = [effect for effect in applied.effects if effect.kind != "layer"]
        expected = _outputs(scaled, example, [effect.module for effect in inner])
        if not expected.whole.isfinite().all():
            raise ValueError("the model's logits are not finite")
        plain = _plain_copy(scaled, build)
        folds = _fold_layers(plain, applied.effects, example)
        folds += _fold_modules(plain, inner, example, expected)
        error = (_outputs(plain, example).whole - expected.whole).abs().max()
        if not error <= _tolerance(scaled, expected.dtype) * expected.whole.abs().max():
            kinds = " and ".join(dict.fromkeys(effect.kind for effect in applied.effects))
            raise ValueError(
                "a plain model gives other logits with the weights in place of the "
                f"{kinds or 'model'} multipliers"
            )
    setattr(_keeper(plain), _RECORD, [list(fold) for fold in folds])
    return plain


def folds_in(model: nn.Module) -> list[Fold]:
    return [Fold(*fields) for fields in vars(_keeper(model)).get(_RECORD, ())]


def forget_folds(model: nn.Module) -> None:
    vars(_keeper(model)).pop(_RECORD, None)


def unfold(model: nn.Module) -> None:
    """Take any folded multipliers out of the weights, which is exact up to rounding."""
    tensors = named_tensors(model)
    for fold in folds_in(model):
        with torch.no_grad(), gathered(tensors[fold.name]):
            fold._replace(factor=1 / fold.factor).apply(tensors[fold.name])
    forget_folds(model)


def _keeper(model: nn.Module) -> Any:
    """A transformers model keeps the record in its config, which is saved with the weights."""
    config = getattr(model, "config", None)
    return config if hasattr(config, "save_pretrained") else model


def _plain_copy(scaled: nn.Module, build: Callable[[], nn.Module]) -> nn.Module:
    plain: Any = build().eval()
    if find_scaled(plain):
        raise ValueError("build must make a plain model, and this one has multipliers")
    if _keeper(plain) is _keeper(scaled):
        plain.config = copy.deepcopy(plain.config)
    state = {unwrapped(k): own for k, own in scaled.state_dict().items() if not is_note(k)}
    plain.load_state_dict({k: whole(own) for k, own in state.items()})
    return plain


class _Outputs(NamedTuple):
    """``modules`` holds (kind of effect, module) in the order in which they first finish."""

    whole: Tensor
    dtype: torch.dtype
    modules: dict[tuple[str, str], Tensor]


def _outputs(model: nn.Module, example: Any, names: Sequence[str] = ()) -> _Outputs:
    modules: dict[tuple[str, str], Tensor] = {}

    def keep(key: tuple[str, str], _module: nn.Module, _args: tuple, output: Any) -> None:
        modules.setdefault(key, tensors_in(output)[0].to(torch.float32, copy=True))

    with _evaluating(model), ExitStack() as hooks:
        for name in dict.fromkeys(names):
            # An attention module may be a branch too, whose multiplier is a hook between these.
            add = model.get_submodule(name).register_forward_hook
            hooks.enter_context(add(partial(keep, ("attention", name)), prepend=True))
            hooks.enter_context(add(partial(keep, ("residual", name))))
        output = call(model, example)
    whole = tensors_in(getattr(output, "logits", output))[0]
    return _Outputs(whole.float(), whole.dtype, modules)


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    """In eval mode and without autocast, which accelerate leaves wrapped around ``forward``."""
    device = next(model.parameters()).device.type
    with ExitStack() as undo, torch.autocast(device, enabled=False):
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
            if unwrapped := vars(module).get("_original_forward"):
                undo.callback(setattr, module, "forward", module.forward)
                module.forward = unwrapped
        model.eval()
        yield


def _tolerance(model: nn.Module, output: torch.dtype) -> float:
    weight = next(model.parameters())
    dtypes = {output, weight.dtype}
    # TF32 keeps the 10 bits of float16. Asking a product is surer than reading torch's switches.
    probe = torch.eye(64, device=weight.device) * (1 + 2**-12)
    with torch.autocast(weight.device.type, enabled=False):
        if not torch.equal(probe @ torch.eye(64, device=weight.device), probe):
            dtypes.add(torch.float16)
    return max(_TOLERANCES.get(dtype, _TOLERANCE) for dtype in dtypes)


def _fold_layers(plain: nn.Module, effects: Sequence[Effect], example: Any) -> list[Fold]:
    layers = {name: factor for kind, name, factor in effects if kind == "layer"}
    holders = defaultdict(list)
    for name, tensor in plain.named_parameters(remove_duplicate=False):
        if name.rpartition(".")[2] == "weight":
            holders[tensor].append(parent_of(name))
    if missing := layers.keys() - {name for names in holders.values() for name in names}:
        raise ValueError(f"{min(missing)} has no plain weight to take its multiplier")
    folds = []
    for names in holders.values():
        if layers.keys() & names:
            folds += _weight_folds(plain, {name: layers.get(name, 1.0) for name in names}, example)
    for fold in folds:
        fold.apply(plain.get_parameter(fold.name))
    return folds


def _weight_folds(model: nn.Module, factors: dict[str, float], example: Any) -> list[Fold]:
    """Into the weight. If it is tied, what the readout needs more goes into the norm before it."""
    tables = [name for name in factors if isinstance(model.get_submodule(name), nn.Embedding)]
    shared = max((factors[name] for name in tables or factors), key=lambda own: own != 1)
    folds = [Fold(f"{next(iter(factors))}.weight".lstrip("."), shared)]
    for name, factor in factors.items():
        if name not in tables and not math.isclose(factor, shared):
            if (feeder := _feeder(model, name, example)) is None:
                raise ValueError(
                    f"{name} is tied, and no layer before it can take its multiplier, so the "
                    "plain model needs an untied one"
                )
            tensors = model.get_submodule(feeder).named_parameters(feeder)
            folds += [Fold(key, factor / shared) for key, _ in tensors]
    return folds


def _fold_modules(
    plain: nn.Module, effects: Sequence[Effect], example: Any, expected: _Outputs
) -> list[Fold]:
    """In the order of the forward pass, so that each module already gets the right input."""
    order = {key: index for index, key in enumerate(expected.modules)}
    chosen: dict[tuple, list[Fold]] = {}
    done = []
    for effect in sorted(effects, key=lambda own: order.get((own.kind, own.module), math.inf)):
        module = plain.get_submodule(effect.module)
        shapes = tuple((key, own.shape) for key, own in module.named_parameters())
        alike = (effect.kind, starred(effect.module), effect.factor, shapes)
        if alike not in chosen:
            if (effect.kind, effect.module) not in order:
                raise ValueError(f"{effect.module} does not run on the example; give another")
            error = partial(_error, plain, example, effect, expected)
            chosen[alike] = min(_candidates(module, effect), key=error)
        for fold in chosen[alike]:
            fold.apply(module.get_parameter(fold.name))
            done.append(fold._replace(name=f"{effect.module}.{fold.name}".lstrip(".")))
    return done


def _error(
    plain: nn.Module, example: Any, effect: Effect, expected: _Outputs, folds: list[Fold]
) -> float:
    """How far these folds leave the module's output from the scaled model's. They are undone."""
    module, key = plain.get_submodule(effect.module), (effect.kind, effect.module)
    with ExitStack() as undo:
        for fold in folds:
            tensor = module.get_parameter(fold.name)
            undo.callback(tensor.copy_, tensor.clone())
            fold.apply(tensor)
        found = _outputs(plain, example, [effect.module]).modules[key]
    return (found - expected.modules[key]).norm().nan_to_num(math.inf).item()


def _candidates(module: nn.Module, effect: Effect) -> list[list[Fold]]:
    """Each layer inside the module, each bare tensor, and the queries of a fused projection."""
    tensors = dict(module.named_parameters())
    layers = defaultdict(list)
    for name in tensors:
        layers[starred(re.sub(r"[._]?(weight|bias)$", "", name))].append(name)
    groups = list(layers.values())
    if effect.kind == "residual":
        groups += [list(tensors), [name for name in tensors if _LAST_LAYERS.search(name)]]
    found = [[Fold(name, effect.factor) for name in names] for names in groups]
    if effect.kind == "attention":
        for names in groups:
            found += _fused_queries(module, {name: tensors[name] for name in names}, effect.factor)
    return found or [[]]


def _fused_queries(
    attention: nn.Module, layer: dict[str, Tensor], factor: float
) -> Iterator[list[Fold]]:
    """They come first, or first within each head. A weight is (out, in), or Conv1D's (in, out)."""
    size, heads = head_size(attention) or 0, head_count(attention) or 0
    for axis in (0, -1):
        lengths = {tensor.shape[axis] if tensor.ndim else 0 for tensor in layer.values()}
        length = lengths.pop()
        layouts = [(length // 3, length), (heads * size, length), (size, 3 * size)]
        for rows, period in dict.fromkeys(layouts):
            if not lengths and 0 < rows < period <= length and length % period == 0:
                yield [Fold(name, factor, axis, rows, period) for name in layer]


def _feeder(model: nn.Module, name: str, example: Any) -> str | None:
    """The layer whose output is the input of layer ``name``."""
    made: dict[int, str] = {}
    for event in trace(model, example).events:
        module = model.get_submodule(event.module)
        if event.op == "leave" and len(event.outputs) == 1 and list(module.parameters(False)):
            made.setdefault(event.outputs[0].storage, event.module)
        elif event.op == "enter" and event.module == name:
            return made.get(event.inputs[0].storage)
        elif event.op == "index" and event.inputs[0].storage in made:  # Picking some positions.
            made[event.outputs[0].storage] = made[event.inputs[0].storage]
        elif (source := scaling_of(event)[0]) and source.storage in made:
            made[event.outputs[0].storage] = made[source.storage]  # A constant changes nothing.
    return None
