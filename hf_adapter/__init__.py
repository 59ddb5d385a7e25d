"""Hugging Face models and ``Trainer``. Names load on first use, since transformers is optional."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .building.builders import builder
    from .callback import CoordCheckCallback
    from .exporting import export
    from .mup_trainer import MupTrainer
    from .trainer import check_trainer

_MODULES = {
    "CoordCheckCallback": ".callback",
    "MupTrainer": ".mup_trainer",
    "builder": ".building.builders",
    "check_trainer": ".trainer",
    "export": ".exporting",
}

__all__ = ["CoordCheckCallback", "MupTrainer", "builder", "check_trainer", "export"]


def _load(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if find_spec("transformers") is None:
        raise ModuleNotFoundError(
            f"{name} needs transformers: pip install transformers accelerate", name="transformers"
        )
    return getattr(import_module(_MODULES[name], __name__), name)


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:  # Or a type checker would accept any name.
    __getattr__ = _load
