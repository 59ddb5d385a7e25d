"""The check under DeepSpeed and inside gpt-neox. Importing this does not import DeepSpeed."""

from .drop_in import check, get_coord_data
from .engine import DeepSpeedEngine
from .step import train_step

__all__ = ["DeepSpeedEngine", "check", "get_coord_data", "train_step"]
