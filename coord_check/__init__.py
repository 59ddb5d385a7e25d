"""Train lazy models, record them, fit exponents, judge and store.

Names load on first use, so that judging or loading stored data never imports torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .capture import watch
    from .checking import assert_mup, check
    from .comparison import Comparison, compare
    from .diagnosis.methods import judge
    from .engines import Engine, Run
    from .engines.parallel import DDPEngine, FSDPEngine
    from .engines.plain import TorchEngine
    from .fitting.fit import exponents
    from .mup_compat.coord_data import get_coord_data
    from .mup_compat.hooks import _record_coords as _record_coords
    from .report import Exemption, Finding, Fix, Report, Verdict, load
    from .storage.recordings import read_table

__all__ = [
    "Comparison",
    "DDPEngine",
    "Engine",
    "Exemption",
    "FSDPEngine",
    "Finding",
    "Fix",
    "Report",
    "Run",
    "TorchEngine",
    "Verdict",
    "assert_mup",
    "check",
    "compare",
    "exponents",
    "get_coord_data",
    "judge",
    "load",
    "read_table",
    "watch",
]

_HOMES = {
    "Comparison": "comparison",
    "DDPEngine": "engines.parallel",
    "Engine": "engines",
    "Exemption": "report",
    "FSDPEngine": "engines.parallel",
    "Finding": "report",
    "Fix": "report",
    "Report": "report",
    "Run": "engines",
    "TorchEngine": "engines.plain",
    "Verdict": "report",
    "assert_mup": "checking",
    "check": "checking",
    "compare": "comparison",
    "exponents": "fitting.fit",
    "get_coord_data": "mup_compat.coord_data",
    "judge": "diagnosis.methods",
    "load": "report",
    "read_table": "storage.recordings",
    "watch": "capture.watching",
    "_record_coords": "mup_compat.hooks",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return __all__
