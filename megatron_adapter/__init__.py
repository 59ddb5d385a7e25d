"""The check under DeepSpeed and inside gpt-neox. DeepSpeed is imported only once an engine is made."""

from .drop_in import check, get_coord_data
from .engine import DeepSpeedEngine
from .step import train_step

__all__ = ["DeepSpeedEngine", "check", "get_coord_data", "train_step"]
