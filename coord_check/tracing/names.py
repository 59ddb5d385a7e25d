"""The names of a model's parameters and of their uses, whichever engine holds them."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn

Rename = Callable[[str], str | None]
"""Gives the user's spelling of a name in the model, or None to leave it out."""


class Application(NamedTuple):
    """One use of a parameter. Repeats at one place, as in a loop over time or experts, are one.

    Attributes:
        name: As the running module spells it, so that a tied readout's is ``head.weight``.
        parameter: Its first name in the model.
        number: Which of the uses of that spelling it is.
    """

    name: str
    parameter: str
    module: str
    operation: str
    number: int


class ParameterNames:
    """
    Attributes:
        held: Each parameter by its first name, as the model holds it between steps.
        applications: Every use that has been seen, in order.
    """

    def __init__(self, model: nn.Module, rename: Rename) -> None:
        self._model, self._rename = model, rename
        self._known: dict[int, tuple[Tensor, str | None]] = {}
        self._slots: dict[nn.Module, dict[str, tuple[str, str]]] = defaultdict(dict)
        self._counts: Counter[str] = Counter()
        self._spellings: dict[str, dict[str, None]] = defaultdict(dict)
        self.applications: dict[tuple[str, str, str], Application] = {}
        for path, module in model.named_modules():
            for key, parameter in module.named_parameters(recurse=False):
                spelling = rename(f"{path}.{key}" if path else key)
                _, name = self._known.setdefault(id(parameter), (parameter, spelling))
                if name is not None and spelling is not None:
                    self._slots[module][key] = (name, spelling)
        self.held = {name: tensor for tensor, name in self._known.values() if name is not None}

    def of(self, tensor: Tensor) -> str | None:
        """FSDP puts other tensors in the parameters' places while their module runs."""
        if id(tensor) not in self._known and isinstance(tensor, nn.Parameter):
            for module in self._slots:
                self._known |= {id(p): (p, name) for name, p in self.owned_by(module).items()}
        return self._known.get(id(tensor), (tensor, None))[1]

    def owned_by(self, module: nn.Module) -> dict[str, Tensor]:
        slots = self._slots.get(module, {})
        # Indexing would make ZeRO-3 gather a parameter.
        held = {name: module._parameters.get(key) for key, (name, _) in slots.items()}
        return {name: parameter for name, parameter in held.items() if parameter is not None}

    def application(self, parameter: str, module: nn.Module, path: str, op: str) -> Application:
        name = dict(self._slots.get(module, {}).values()).get(parameter, parameter)
        if (name, path, op) not in self.applications:
            self.applications[name, path, op] = Application(
                name, parameter, path, op, self._counts[name]
            )
            self._counts[name] += 1
            self._spellings[parameter][name] = None
        return self.applications[name, path, op]

    def is_applied(self, parameter: str) -> bool:
        return parameter in self._spellings

    def spellings(self, parameter: str) -> list[str]:
        """The names under which the parameter's uses are reported."""
        return list(self._spellings.get(parameter, [parameter]))
