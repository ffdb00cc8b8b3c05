"""The values that a run's numbers may take. Nothing here imports torch, so a command can check them early."""

import math
import operator
from numbers import Real

MAX_PROMPT_LENGTH = 2**16
MAX_STEPS = 10**12
LR_RANGE = (1e-37, 1e37)  # Adam's first step is ten times the rate, and must be a float32.

_MOST = {"prompt_length": MAX_PROMPT_LENGTH, "steps": MAX_STEPS}


def count(name: str, value: int) -> int:
    """As a plain `int`, which JSON can store and a NumPy integer is not."""
    most = _MOST.get(name, math.inf)
    if not (hasattr(value, "__index__") and 1 <= value <= most):
        bound = f" up to {most:,}" if name in _MOST else ""
        raise ValueError(f"{name} must be a positive whole number{bound}, not {value!r}.")
    return operator.index(value)


def learning_rate(value: float) -> float:
    if not (isinstance(value, Real) and LR_RANGE[0] <= float(value) <= LR_RANGE[1]):
        raise ValueError(f"lr must be a positive number from {LR_RANGE[0]:g} to {LR_RANGE[1]:g}, not {value!r}.")
    return float(value)


def seed(value: int) -> int:
    if not (hasattr(value, "__index__") and -(2**63) <= value < 2**64):
        raise ValueError(f"seed must be a whole number of at most 64 bits, not {value!r}.")
    return operator.index(value)
