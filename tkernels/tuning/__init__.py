"""Which launch configuration a kernel gets. Configurations change speed, never results."""

from tkernels.tuning.lookup import Choice, choose
from tkernels.tuning.space import Config, Space

__all__ = ["Choice", "Config", "Space", "choose"]
