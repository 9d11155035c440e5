"""Means of scores with their 95% confidence intervals, and the paired difference between two models' scores."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.special

Estimate = dict[str, Any]
"""`mean`, `low`, `high` and `count`: a stored format. With too few scores for one, a number is None."""

_Z = 1.959963984540054


def estimate(scores: Sequence[float | None]) -> Estimate:
    """Wilson's interval if all scores are 0 or 1, which holds also when none or all are right. Else Student's."""
    values = np.array([score for score in scores if score is not None])
    if not _is_binary(values):
        return _student(values)
    mean, weight = values.mean(), _Z**2 / len(values)
    reach = math.sqrt(weight * mean * (1 - mean) + weight**2 / 4)
    low, high = ((mean + weight / 2 + side * reach) / (1 + weight) for side in (-1, 1))
    return _between(values, max(low, 0), min(high, 1))


def paired_difference(scores: Sequence[float | None], others: Sequence[float | None]) -> Estimate:
    """Of `scores` less `others`, on the records that both have scored. What the records share cancels out.

    For scores of 0 or 1 it is Bonett and Price's (2012). Student's is too narrow when only a few records differ.
    """
    pairs = np.array([pair for pair in zip(scores, others, strict=True) if None not in pair]).reshape(-1, 2)
    differences = pairs[:, 0] - pairs[:, 1]
    if not _is_binary(pairs) or not differences.any():
        return _student(differences)
    count = len(differences) + 2
    gained, lost = ((np.sum(differences == side) + 1) / count for side in (1, -1))
    reach = _Z * math.sqrt((gained + lost - (gained - lost) ** 2) / count)
    return _between(differences, max(gained - lost - reach, -1), min(gained - lost + reach, 1))


def _is_binary(values: np.ndarray) -> bool:
    return bool(values.size and np.isin(values, (0, 1)).all())


def _student(values: np.ndarray) -> Estimate:
    if len(values) < 2:
        return {"mean": float(values[0]) if len(values) else None, "low": None, "high": None, "count": len(values)}
    reach = scipy.special.stdtrit(len(values) - 1, 0.975) * values.std(ddof=1) / math.sqrt(len(values))
    return _between(values, values.mean() - reach, values.mean() + reach)


def _between(values: np.ndarray, low: float, high: float) -> Estimate:
    mean = float(values.mean())
    return {"mean": mean, "low": min(float(low), mean), "high": max(float(high), mean), "count": len(values)}
