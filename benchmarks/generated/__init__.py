"""Models, optimizers and loops composed from a seed, so that the truth is known by construction.

muP is written here by hand, in `scaling.py` and `optimizers.py`. Nothing uses the rules of
`mupcheck.parametrization`. To add a part, add an entry to `BLOCKS`, `OPTIMIZERS`, `LOOPS`,
`SCHEDULES` or `FAULTS`.
"""

from .case import Case
from .drawing import draw
from .scoring import Outcome, score

__all__ = ["Case", "Outcome", "draw", "score"]
