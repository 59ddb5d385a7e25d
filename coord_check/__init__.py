"""Train lazy models, record them, fit exponents, judge and store.

Names load on first use, so that judging or loading stored data never imports torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .._base.axes import Axis
    from .capture import watch
    from .checking import assert_mup, check
    from .comparison import Comparison, compare
    from .diagnosis.judging import judge
    from .engines import Engine, Run
    from .engines.parallel import DDPEngine, FSDPEngine
    from .engines.plain import TorchEngine
    from .fitting.fit import exponents
    from .mup_compat.coord_data import get_coord_data
    from .mup_compat.hooks import _record_coords as _record_coords
    from .report import Exemption, Finding, Report, Verdict, load
    from .schema.fixes import Fix
    from .storage.recordings import read_table

__all__ = [
    "Axis",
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
    "Axis": "._base.axes",
    "Comparison": "comparison",
    "DDPEngine": "engines.parallel",
    "Engine": "engines",
    "Exemption": "report",
    "FSDPEngine": "engines.parallel",
    "Finding": "report",
    "Fix": "schema.fixes",
    "Report": "report",
    "Run": "engines",
    "TorchEngine": "engines.plain",
    "Verdict": "report",
    "assert_mup": "checking",
    "check": "checking",
    "compare": "comparison",
    "exponents": "fitting.fit",
    "get_coord_data": "mup_compat.coord_data",
    "judge": "diagnosis.judging",
    "load": "report",
    "read_table": "storage.recordings",
    "watch": "capture.watching",
    "_record_coords": "mup_compat.hooks",
}


def _load(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:  # Or a type checker would accept any name.
    __getattr__ = _load
