"""Which launch configuration a kernel gets. Configurations change speed, never results."""

from tkernels.tuning.explanation import Explanation, explain
from tkernels.tuning.lookup import Choice, choose, configure
from tkernels.tuning.space import Config, Space
from tkernels.tuning.store import TuningWarning
from tkernels.tuning.tuner import tune

__all__ = [
    "Choice",
    "Config",
    "Explanation",
    "Space",
    "TuningWarning",
    "choose",
    "configure",
    "explain",
    "tune",
]
