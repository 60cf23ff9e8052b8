"""Summaries of scores, each as (estimate, low, high) with a 95% interval."""

from functools import partial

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
    from scipy.stats import bootstrap, trim_mean

    x, iqm = np.asarray(scores, float), partial(trim_mean, proportiontocut=0.25)
    if len(x) < 2:
        return iqm(x), np.nan, np.nan
    result = bootstrap([x], iqm, method="percentile", random_state=np.random.default_rng(0))
    return iqm(x), *result.confidence_interval
