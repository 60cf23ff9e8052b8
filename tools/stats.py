"""Summaries of scores, each as (estimate, low, high) with a 95% interval."""

import numpy as np
from numpy.typing import ArrayLike


def mean_interval(scores: ArrayLike) -> tuple[float, float, float]:
    """The mean, with Student's interval. One score has none."""
    from scipy.special import stdtrit

    x = np.asarray(scores, float)
    margin = stdtrit(len(x) - 1, 0.975) * x.std(ddof=1) / len(x) ** 0.5 if len(x) > 1 else np.nan
    return x.mean(), x.mean() - margin, x.mean() + margin


def iqm_interval(scores: ArrayLike) -> tuple[float, float, float]:
    """The mean of the middle half, with a percentile bootstrap interval. One score has none."""
    from scipy.stats import trim_mean

    x = np.asarray(scores, float)
    resampled = trim_mean(np.random.default_rng(0).choice(x, (10_000, len(x))), 0.25, axis=1)
    low, high = np.percentile(resampled, [2.5, 97.5]) if len(x) > 1 else (np.nan, np.nan)
    return trim_mean(x, 0.25), low, high
