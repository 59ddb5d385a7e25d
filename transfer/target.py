"""The large run's settings: worked out from the proxy's, stored in a file, and built from it."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .._base.storage.folders import staged
from .._base.storage.json_files import FORMAT_VERSION, read_document, write_document
from ..models import MODELS
from ..parametrization import SCHEMES, Parametrization, apply_settings
from ..parametrization.base_model import Size, factory_at
from .scaling_rules import DEFAULT_RULE, RULES, scale_settings
from .target_tables import as_html

FILE_NAME = "target.json"
_AXES = ("width", "depth", "experts", "top_k", "batch_size", "tokens", "parameters")
# Their step moves each weight by about the learning rate, whatever the gradient's size.
_UNIT_STEPS = ("adam", "adamw", "lion")
_OPTIONAL = ("init_std", "weight_decay", "eps", "betas", "depth")


def _is_size(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < math.inf


def _is_list(value: Any, fits: Callable[[Any], bool]) -> bool:
    return isinstance(value, list) and all(map(fits, value))


_FIELDS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    **dict.fromkeys(["init_std", "lr", "value"], ("above 0", lambda v: _is_size(v) and v > 0)),
    **dict.fromkeys(["width", "depth", "experts"], ("a whole number", lambda v: type(v) is int)),
    "weight_decay": ("0 or more", _is_size),
    "eps": ("0 or more", lambda v: _is_size(v) or _is_list(v, _is_size)),
    "betas": ("a list of numbers below 1", lambda v: _is_list(v, lambda b: _is_size(b) and b < 1)),
    "patterns": ("a list of names", lambda v: _is_list(v, lambda name: isinstance(name, str))),
}
"""What an edit by hand must leave in a field. torch checks none of a group's own settings."""


@dataclass(frozen=True, kw_only=True)
class Target:
    """All that the large run needs, in absolute numbers. Its fields are those of the file.

    Attributes:
        base: The proxy's ``width``, ``depth``, ``batch_size``, ``tokens``, ``steps`` and
            ``parameters``; and its ``experts`` and ``top_k``, if it has a base number of them.
        target: The same, for the large run.
        rules: The name of the rule along each axis, and which are ``empirical``.
        multipliers: The changes to the forward pass; see ``Parametrization.settings``.
        groups: Each group's ``patterns``, ``init_std`` and optimizer settings.
        warnings: Where the rules do not cover this target.
        model: What ``build_target`` needs to build it, where that is known.
        training: Settings of the proxy's run that stay as they are, such as its schedule.
        forecast: Its loss, as an entry of ``mupcheck forecast --json``, if there were runs for one.
    """

    base: dict[str, Any]
    target: dict[str, Any]
    rules: dict[str, Any]
    multipliers: list[dict[str, Any]]
    groups: list[dict[str, Any]]
    warnings: list[str] = field(default_factory=list)
    model: dict[str, Any] = field(default_factory=dict)
    training: dict[str, Any] = field(default_factory=dict)
    forecast: dict[str, Any] | None = None

    @property
    def extrapolation(self) -> dict[str, float]:
        """Each size of the target over the proxy's."""
        return {key: self.target[key] / self.base[key] for key in _AXES if self.base.get(key)}

    def to_dict(self) -> dict[str, Any]:
        """The contents of the file."""
        head = {"format_version": FORMAT_VERSION, "kind": "target"}
        return head | {"extrapolation": self.extrapolation} | asdict(self)

    def save(self, folder: str | PathLike[str]) -> Path:
        """Write ``target.json`` in a folder that is new, empty or mupcheck's. Returns the file."""
        with staged(folder) as stage:
            write_document(self.to_dict(), stage / FILE_NAME)
        return Path(folder, FILE_NAME)

    def _repr_html_(self) -> str:
        return as_html(self.to_dict())


def target_settings(
    parametrization: Parametrization,
    width: int,
    optimizer: str = "adamw",
    *,
    lr: float,
    base_batch_size: int,
    base_steps: int,
    depth: int | None = None,
    experts: int | None = None,
    batch_size: int | None = None,
    tokens: int | None = None,
    sequence_length: int = 1,
    rule: str = DEFAULT_RULE,
    **options: Any,
) -> Target:
    """Carry the settings that were tuned on the proxy over to a larger run, without allocating it.

    Args:
        parametrization: With the proxy's width and depth as its base, and the tuned multipliers.
        width: The target's.
        optimizer: A name that ``Parametrization.optimizer`` takes.
        lr: The learning rate, as tuned on the proxy.
        base_batch_size: The examples in one step of the proxy's run.
        base_steps: The length of that run.
        depth: The target's; by default the proxy's.
        experts: The target's; by default the proxy's.
        batch_size: The target's; by default the proxy's.
        tokens: In the whole of the target's run; by default the proxy's.
        sequence_length: The tokens in one example, of both runs.
        rule: For batch size and tokens: a name in ``RULES``.
        options: The optimizer's other keywords, as on the proxy.
    """
    mup = parametrization
    counts = {"base_batch_size": base_batch_size, "base_steps": base_steps, "tokens": tokens}
    counts |= {"batch_size": batch_size, "sequence_length": sequence_length}
    for name, count in counts.items():
        if count is not None and not 1 <= count < math.inf:
            raise ValueError(f"{name} must be at least 1, not {count}.")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        settings = mup.settings(width, optimizer, depth, experts=experts, lr=lr, **options)
    said = dict.fromkeys(str(own.message) for own in caught if own.category is UserWarning)
    base_tokens = base_steps * base_batch_size * sequence_length
    base = settings["base"] | _run(base_batch_size, base_tokens, sequence_length)
    run = _run(batch_size or base_batch_size, tokens or base_tokens, sequence_length)
    target = settings["target"] | run
    ratios = {
        f"{name}_ratio": target[key] / base[key]
        for name, key in (("batch", "batch_size"), ("token", "tokens"), ("size", "parameters"))
    }
    groups = [scale_settings(group, rule, **ratios) for group in settings["groups"]]
    _require_trainable(groups, rule)
    rules = _rules(mup, rule)
    if "experts" in base:
        rules["experts"] = "none" if mup.scheme.expert_lr is None else rules["width"]
        rules["empirical"] += ["experts"] if _changes_sparsity(base, target) else []
    return Target(
        base=base,
        target=target,
        rules=rules,
        multipliers=settings["multipliers"],
        groups=groups,
        warnings=[*said, *_warnings(base, target, rules, optimizer, groups)],
    )


def build_target(
    file: str | PathLike[str], build: Callable[..., nn.Module] | None = None
) -> tuple[nn.Module, torch.optim.Optimizer]:
    """The target's model and optimizer, from the file that ``mupcheck transfer`` wrote.

    Args:
        file: A ``target.json``, or its folder.
        build: Your model's factory. The file names it, but code is never run on a file's word.
            mupcheck's own models and transformers architectures need none.
    """
    path = Path(file).expanduser()
    path = path / FILE_NAME if path.is_dir() else path
    document = read_document(path)
    if document.get("kind") != "target":
        raise ValueError(f"{path} is not a file that mupcheck transfer wrote.")
    _require_fields(document, path)
    model = _plain_model(document["model"], document["target"], build, path)
    return model, apply_settings(model, document, trained=False)


def _run(batch_size: int, tokens: int, sequence_length: int) -> dict[str, int]:
    if tokens < batch_size * sequence_length:
        raise ValueError(
            f"A run of {tokens:,} tokens is shorter than one batch, of {batch_size:,} examples of "
            f"{sequence_length:,}. Give the target more tokens, or a smaller batch."
        )
    steps = round(tokens / batch_size / sequence_length)
    return {"batch_size": batch_size, "tokens": tokens, "steps": steps}


def _require_trainable(groups: list[dict[str, Any]], rule: str) -> None:
    advice = (
        f"Lower it on the proxy, or, if the rule {rule} raised it, tune at a batch size and a "
        "number of tokens nearer the target's or take another rule."
    )
    for group in groups:
        name, lr = group["patterns"][0], group["lr"]
        shrinkage = lr * (group["weight_decay"] or 0)
        if shrinkage >= 1 and group["optimizer"] != "adam":  # Adam adds it to the gradient.
            raise ValueError(
                f"These settings cannot train: learning rate x weight decay is {shrinkage:.3g} for "
                f"{name}, so each step would erase the weights or flip their sign. {advice}"
            )
        if lr >= 1 and group["optimizer"] in _UNIT_STEPS and group["role"] == "hidden":
            raise ValueError(
                f"These settings cannot train: the learning rate of {name} is {lr:.3g}, and "
                f"{group['optimizer']} moves each weight by about that much in a step. {advice}"
            )


def _rules(mup: Parametrization, rule: str) -> dict[str, Any]:
    name = next((name for name, own in SCHEMES.items() if own == mup.scheme), "custom")
    along_depth = mup.scheme.depth_alpha is not None
    return {
        "width": "mup" if along_depth and name != "custom" else name,
        "depth": name if along_depth else "none",
        "batch_size": rule,
        "tokens": rule,
        "weight_decay": mup.decay,
        "empirical": ["batch_size", "tokens"],
    }


def _changes_sparsity(base: Mapping[str, Any], target: Mapping[str, Any]) -> bool:
    if not base.get("top_k"):
        return False
    return target["top_k"] * base["experts"] != base["top_k"] * target["experts"]


def _warnings(
    base: Mapping[str, Any],
    target: Mapping[str, Any],
    rules: Mapping[str, Any],
    optimizer: str,
    groups: list[dict[str, Any]],
) -> list[str]:
    found, rule = [], rules["batch_size"]
    if rules["width"] not in ("mup", "custom"):
        found.append(f"{rules['width']} is not muP, so the proxy's best settings do not transfer.")
    if target["depth"] != base["depth"] and rules["depth"] == "none":
        found.append(
            "The depth changes, and no rule makes up for it. The scheme completep has one, and is "
            "the same as mup at the proxy's size, so the tuning holds."
        )
    if target.get("experts") != base.get("experts") and rules["experts"] == "none":
        found.append("The number of experts changes, and no rule makes up for it.")
    if _changes_sparsity(base, target):
        found.append(
            f"An expert sees {target['top_k']}/{target['experts']} of the tokens, and "
            f"{base['top_k']}/{base['experts']} in the proxy. The rule for that is empirical: test "
            "it with a sweep along experts."
        )
    is_moved = any(target[key] != base[key] for key in ("batch_size", "tokens"))
    is_meant = rule == "none" or optimizer in (("sgd",) if rule == "linear" else ("adam", "adamw"))
    if is_moved and not is_meant:
        found.append(f"The rule {rule} was not made for {optimizer}. Test it with a sweep.")
    is_by_decay = RULES[rule].weight_decay[1] and not RULES[rule].lr[1]
    has_decay = any(group["weight_decay"] for group in groups)
    if target["tokens"] != base["tokens"] and is_by_decay and not has_decay:
        found.append(f"The rule {rule} meets a longer run by weight decay, and there is none.")
    if steep := [own for own in groups if own["lr"] >= 1 and own["optimizer"] in _UNIT_STEPS]:
        worst = max(steep, key=lambda own: own["lr"])
        found.append(
            f"The learning rate of {worst['patterns'][0]} is {worst['lr']:.3g}, and "
            f"{worst['optimizer']} moves each weight by about that much in a step, which seldom "
            "trains. Test it on the proxy at the target's batch size."
        )
    return found


def _require_fields(document: Mapping[str, Any], path: Path) -> None:
    needed = {
        "groups": ("patterns", "optimizer", "init_std", "lr"),
        "multipliers": ("patterns", "on", "value", "kind", "factor"),
        "target": ("width", "depth", "parameters"),
        "model": (),
    }
    for section, keys in needed.items():
        value = document.get(section)
        for entry in value if isinstance(value, list) else [value]:
            if not isinstance(entry, dict) or not entry.keys() >= set(keys):
                raise ValueError(f"{path} is damaged: {section} must give {', '.join(keys)}.")
            for key in entry.keys() & _FIELDS.keys():
                wanted, fits = _FIELDS[key]
                if not (fits(entry[key]) or (entry[key] is None and key in _OPTIONAL)):
                    raise ValueError(f"{path}: {key} must be {wanted}, not {entry[key]!r}.")


def _plain_model(
    model: Mapping[str, Any],
    size: Mapping[str, Any],
    build: Callable[..., nn.Module] | None,
    path: Path,
) -> nn.Module:
    if build is None and "transformers" in model:
        import transformers

        kind = getattr(transformers, model["transformers"], None)
        if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
            raise ValueError(f"{path}: transformers has no model {model['transformers']}.")
        return kind(transformers.AutoConfig.for_model(**model["config"]))
    if (build := build or MODELS.get(model.get("name", ""))) is None:
        kind = f"{model['name']!r}, which is not ours" if "name" in model else "a model of your own"
        raise ValueError(
            f"{path} is for {kind}. Pass {model.get('factory', 'its factory')} "
            "as the second argument."
        )
    if "options" in model:
        return build(size["width"], **model["options"])
    return factory_at(build, Size(size["width"], size["depth"], size.get("experts")))()
