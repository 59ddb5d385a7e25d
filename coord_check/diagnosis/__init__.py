"""From a recorded frame to a verdict. Nothing here imports torch or knows how a model was built."""

from .verdict import judge, needs_more_seeds, needs_more_steps
from .waivers import validate_waivers

__all__ = ["judge", "needs_more_seeds", "needs_more_steps", "validate_waivers"]
